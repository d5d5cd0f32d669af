# MOVED
from keras_janus.runtime.codecs import Picture  # noqa: F401

# MOVED
from keras_janus.cnn.loading import Recipe  # noqa: F401

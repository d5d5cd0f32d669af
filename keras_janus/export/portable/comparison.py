# MOVED
from keras_janus.export.portable_file import runner  # noqa: F401

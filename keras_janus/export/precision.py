# MOVED
from keras_janus.cnn.copying import in_float32  # noqa: F401

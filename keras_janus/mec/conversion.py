# MOVED
from keras_janus.cnn.copying import convert_to_mec  # noqa: F401

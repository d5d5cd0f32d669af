# MOVED
from keras_janus.runtime.backends import ONNX_VERSION as VERSION  # noqa: F401

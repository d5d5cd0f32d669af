# MOVED
from keras_janus.vit.layers import Tensor  # noqa: F401

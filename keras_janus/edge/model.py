# MOVED
from keras_janus.edge.device import Model  # noqa: F401

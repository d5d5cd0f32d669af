# MOVED
from keras_janus.training.storing import add_network  # noqa: F401

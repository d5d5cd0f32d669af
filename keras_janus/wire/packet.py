# MOVED
from keras_janus.runtime.packet import Packets  # noqa: F401

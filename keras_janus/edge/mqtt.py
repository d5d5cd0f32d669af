# MOVED
from keras_janus.edge.delivery import Broker  # noqa: F401

# MOVED
from keras_janus.edge.delivery import Webhook  # noqa: F401

# MOVED
from keras_janus.edge.delivery import (
    Outbox,  # noqa: F401
    Receiver,  # noqa: F401
)

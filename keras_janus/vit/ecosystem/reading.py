# MOVED
from keras_janus.vit.tracing import (
    Layer,  # noqa: F401
    named,  # noqa: F401
    to_numpy,  # noqa: F401
)

# MOVED
from keras_janus.vit.tracing import (
    Call,  # noqa: F401
    sublayers,  # noqa: F401
    trace,  # noqa: F401
)

# MOVED
from keras_janus.vit.layers import (
    FeedForward,  # noqa: F401
    SelfAttention,  # noqa: F401
)

# MOVED
from keras_janus.checkpoints.timm import (
    imagenet_labels,  # noqa: F401
    own_labels,  # noqa: F401
    read_preprocessing,  # noqa: F401
)

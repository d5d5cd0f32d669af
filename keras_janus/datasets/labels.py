# MOVED
from keras_janus.datasets.samples import (
    class_order,  # noqa: F401
    match_labels,  # noqa: F401
)

# MOVED
from keras_janus.datasets.selection import (
    copy_groups,  # noqa: F401
    photo_ids,  # noqa: F401
)

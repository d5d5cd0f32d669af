# MOVED
from keras_janus.datasets.samples import (
    Columns,  # noqa: F401
    Listing,  # noqa: F401
    Photo,  # noqa: F401
    origin_of,  # noqa: F401
)

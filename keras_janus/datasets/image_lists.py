# MOVED
from keras_janus.datasets.entries import Entry  # noqa: F401
from keras_janus.datasets.samples import (
    Sample,  # noqa: F401
    class_indices,  # noqa: F401
    labelled_entries,  # noqa: F401
    list_images,  # noqa: F401
    load_samples,  # noqa: F401
    read_samples,  # noqa: F401
    spread_evenly,  # noqa: F401
)

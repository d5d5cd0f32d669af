# MOVED
from keras_janus.datasets.tables import (
    is_missing,  # noqa: F401
    is_number,  # noqa: F401
    parse_number,  # noqa: F401
    shown_mark,  # noqa: F401
    split_unit,  # noqa: F401
)

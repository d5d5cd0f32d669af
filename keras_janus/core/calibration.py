# MOVED
from keras_janus.core.plan import (  # noqa: F401
    Calibration,
    below_measured,
    default_levels,
    level_for_cost,
    level_within,
)

# MOVED
from keras_janus.core.defaults import (  # noqa: F401
    OTHER_NETWORK,
    Family,
    family_of,
    usual_quality,
)

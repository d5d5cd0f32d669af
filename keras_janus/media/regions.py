# MOVED
from keras_janus.media.preprocessing import (
    WHOLE,  # noqa: F401
    Region,  # noqa: F401
    Regions,  # noqa: F401
    check_region,  # noqa: F401
    check_regions,  # noqa: F401
    crop,  # noqa: F401
    pixel_box,  # noqa: F401
    side_to_decode,  # noqa: F401
)

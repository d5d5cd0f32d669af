"""One model input, image or clip, as resized 8-bit pixels."""

import numpy as np

from keras_janus.media.images import MAX_PIXELS, ImageSource
from keras_janus.media.preprocessing import Preprocessing


def input_pixels(
    source: ImageSource,
    preprocessing: Preprocessing,
    image_shape: tuple[int, ...],
    max_pixels: int = MAX_PIXELS,
) -> np.ndarray:
    """Returns uint8 of shape `image_shape`."""
    return preprocessing.pixels(source, max_pixels).reshape(image_shape)

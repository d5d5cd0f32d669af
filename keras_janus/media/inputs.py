"""One model input, image or clip, as resized 8-bit pixels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_janus.media.image_files import MAX_PIXELS, ImageFileReader
from keras_janus.media.images import ENCODED, ImageSource, load_image, opened
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import VideoError, evenly, is_video, open_video, read_clips

# An image, or a clip: a video, an array of frames, or a list of images.
InputSource = ImageSource | Sequence[ImageSource]


def input_pixels(
    source: InputSource,
    preprocessing: Preprocessing,
    image_shape: tuple[int, ...],
    max_pixels: int = MAX_PIXELS,
) -> np.ndarray:
    """Returns uint8 of shape `image_shape`.

    With four axes that is a clip. A video gives its middle clip. An array or list of frames is
    thinned or repeated evenly to the model's count, and frames of the model's size are taken to be
    resized already. `max_pixels` limits each image or frame.
    """
    item: Any = source
    if len(image_shape) == 3:
        return preprocessing.pixels(item, max_pixels).reshape(image_shape)
    count = image_shape[0]
    if isinstance(item, ENCODED):
        (clip,) = read_clips(item, preprocessing, count, 1, max_pixels=max_pixels)
        return clip
    if not _is_frames(item) or len(item) == 0:
        raise VideoError(
            "A video model takes a video, a uint8 array of shape (frames, height, width, channels) "
            f"or a list of frames. Received: {type(item).__name__}"
            + (f" of shape {item.shape}" if isinstance(item, np.ndarray) else "")
            + (" with no frames" if _is_frames(item) else "")
        )
    if _is_ready(item, image_shape):
        return item
    chosen = evenly(count, len(item))
    frames = {i: _frame(item[i], preprocessing, image_shape[1:], max_pixels) for i in set(chosen)}
    return np.stack([frames[i] for i in chosen])


def decoding_bytes(
    data: bytes,
    preprocessing: Preprocessing,
    image_shape: tuple[int, ...],
    max_pixels: int = MAX_PIXELS,
) -> int:
    """At most how much memory `input_pixels` takes for the encoded `data`, told from its header.

    A header that `input_pixels` would refuse raises the same error here.
    """
    if len(image_shape) == 3:
        with opened(data) as file:
            return ImageFileReader(file, preprocessing.min_side, max_pixels).peak_bytes()
    with open_video(data, max_pixels) as video:
        return video.decoding_bytes()


def input_batch(
    sources: InputSource | Iterable[InputSource],
    preprocessing: Preprocessing,
    image_shape: tuple[int, ...],
) -> np.ndarray:
    """The model's float32 batch for one input or several."""
    items: Any = sources
    if len(image_shape) == 3:
        return preprocessing.batch(items)
    if isinstance(items, np.ndarray):
        items = items if items.ndim == 5 else [items]
    elif isinstance(items, ENCODED) or not isinstance(items, Iterable):
        items = [items]
    else:
        items = list(items)
        if items and not any(map(_is_clip, items)):  # The frames of one clip.
            items = [items]
    clips = [input_pixels(item, preprocessing, image_shape) for item in items]
    return preprocessing.normalize(np.array(clips, np.uint8).reshape(-1, *image_shape))


def _is_frames(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 4)


def _is_clip(item: Any) -> bool:
    return is_video(item) if isinstance(item, ENCODED) else _is_frames(item)


def _is_ready(item: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape == tuple(shape)


def _frame(
    frame: Any, preprocessing: Preprocessing, shape: tuple[int, ...], max_pixels: int
) -> np.ndarray:
    if _is_ready(frame, shape):
        return frame
    image = load_image(frame, max_pixels=max_pixels)
    if (image.height, image.width) != preprocessing.size:
        return preprocessing.pixels(image)
    return np.asarray(image.convert("L") if shape[-1] == 1 else image).reshape(shape)

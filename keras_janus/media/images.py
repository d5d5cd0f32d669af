"""The one image loader: whatever people save or cameras give, as upright 8-bit RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from keras_janus.media.colours import to_rgb
from keras_janus.media.image_files import MAX_PIXELS, ImageFileReader, is_heif, open_image

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

ENCODED = (str, os.PathLike, bytes, bytearray, memoryview)  # A file's path, or its bytes.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Where in `Image.info` Pillow looks for an orientation. Every crop and copy inherits these.
_ORIENTATION_KEYS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})


class ImageError(ValueError):
    """An input that is not a usable image."""


def load_image(
    source: ImageSource, *, min_side: int | None = None, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """Reads a path, encoded bytes, a PIL image or a uint8 array. Content decides the format.

    The result is upright and states no orientation, so loading it again, or a crop of it, or a
    file that it was saved to, does not turn it again. A PIL image that is given is not changed.

    With `min_side`, a large JPEG may be decoded at a reduced size of at least that many pixels
    a side, which is several times faster. `max_pixels` limits the size as decoded, and a
    progressive JPEG's full size.
    """
    if isinstance(source, np.ndarray):
        return to_rgb(_from_array(source), "the array")
    if isinstance(source, Image.Image):
        with _naming(getattr(source, "filename", "") or "the PIL image") as name:
            return _upright_rgb(source, name, borrowed=True)
    if isinstance(source, bytes | bytearray | memoryview):
        with _naming(f"the {len(source)} bytes given") as name:
            return _upright_rgb(
                ImageFileReader(io.BytesIO(source), min_side, max_pixels).decode(), name
            )
    if isinstance(source, str | os.PathLike):
        with _naming(os.fspath(source)) as name, Path(source).open("rb") as file:
            return _upright_rgb(ImageFileReader(file, min_side, max_pixels).decode(), name)
    raise ImageError(
        "An image must be a path, encoded bytes, a PIL image or a uint8 array. "
        f"Received: {type(source).__name__}"
    )


def image_decoding_bytes(
    data: bytes, min_side: int | None = None, max_pixels: int = MAX_PIXELS
) -> int:
    """At most how much memory it takes to load and resize `data`. Only the header is read."""
    with _naming(f"the {len(data)} bytes given"):
        return ImageFileReader(io.BytesIO(data), min_side, max_pixels).peak_bytes()


def looks_like_image(path: Path) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        with path.open("rb") as file:
            if is_heif(file.read(12)):
                return True
            open_image(file)
    except Exception:  # Pillow's readers raise many kinds of error on foreign data.
        return False
    return True


@contextmanager
def _naming(name: str) -> Iterator[str]:
    try:
        yield name
    except Exception as error:  # Damaged data surfaces as anything from SyntaxError to EOFError.
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"Cannot read {name}: {cause}") from error


def _upright_rgb(image: Image.Image, name: str, *, borrowed: bool = False) -> Image.Image:
    """A `borrowed` image is the caller's, and keeps its metadata."""
    # Pillow's `exif_transpose` also rewrites the other tags, and fails on a mistyped one.
    image.load()  # A TIFF or a HEIC turns itself here.
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # No orientation, or EXIF data past reading.
        turn = None
    upright = to_rgb(image, name)
    if turn is not None:
        upright = upright.transpose(turn)
    if stale := _ORIENTATION_KEYS.intersection(upright.info):
        if borrowed and upright is image:
            upright = image.copy()
        upright.info = {key: value for key, value in upright.info.items() if key not in stale}
    return upright


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (3, 4))
    if array.dtype != np.uint8 or not shaped or array.size == 0:
        raise ImageError(
            "An image array must be uint8, shaped (height, width) or (height, width, 1, 3 or 4). "
            f"Received: dtype={array.dtype}, shape={array.shape}"
        )
    if pixels.shape[2:] == (4,) and not pixels[..., 3].any():  # Padding, as in BGRX.
        pixels = pixels[..., :3]
    return Image.fromarray(np.ascontiguousarray(pixels))

"""The one image loader: whatever people save or cameras give, as upright 8-bit RGB."""

import functools
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
BACKGROUND = (255, 255, 255)

# Pillow's other readers, some of which start outside programs, never see a user's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Smaller JPEGs decode in full, which keeps them bit for bit equal to the training pipeline's.
_DRAFT_ABOVE_PIXELS = 2_000_000
_PILLOW_LIMIT_LOCK = threading.Lock()
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ValueError):
    """An input that is not a usable image."""


def load_image(
    source: ImageSource, *, min_side: int | None = None, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """Reads a path, encoded bytes, a PIL image or a uint8 array. Content decides the format.

    With `min_side`, a large JPEG may be decoded at a reduced size of at least that many pixels
    a side, which is several times faster. `max_pixels` limits the size as decoded.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if isinstance(source, Image.Image):
        with _naming(getattr(source, "filename", "") or "the PIL image"):
            return _to_rgb(_upright(source))
    if isinstance(source, bytes | bytearray | memoryview):
        with _naming(f"the {len(source)} bytes given"):
            return _decode(io.BytesIO(source), min_side, max_pixels)
    if isinstance(source, str | os.PathLike):
        with _naming(os.fspath(source)), Path(source).open("rb") as file:
            return _decode(file, min_side, max_pixels)
    raise ImageError(
        "An image must be a path, encoded bytes, a PIL image or a uint8 array. "
        f"Received: {type(source).__name__}"
    )


def image_decoding_bytes(
    data: bytes, min_side: int | None = None, max_pixels: int = MAX_PIXELS
) -> int:
    """At most how much memory `load_image` takes for `data`. Only the header is read."""
    with _naming(f"the {len(data)} bytes given"):
        image = _header(io.BytesIO(data), min_side, max_pixels)
    return 16 * image.width * image.height


def looks_like_image(path: Path) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        with path.open("rb") as file:
            if _is_heif(file.read(12)):
                return True
            _open(file)
    except Exception:  # Pillow's readers raise many kinds of error on foreign data.
        return False
    return True


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ImageError(f"Cannot read {name}: it is not an image in a known format") from error
    except Exception as error:  # Damaged data surfaces as anything from SyntaxError to EOFError.
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"Cannot read {name}: {cause}") from error


def _header(file: BinaryIO, min_side: int | None, max_pixels: int) -> Image.Image:
    start = file.read(12)
    if not start:
        raise ValueError("it is empty")
    if _is_heif(start) and not _register_heif():
        raise ValueError("HEIC needs the pillow-heif package (the `heic` extra)")
    image = _open(file)
    _check_size(image, MAX_PIXELS)
    if min_side and image.width * image.height > _DRAFT_ABOVE_PIXELS:
        image.draft(None, (min_side, min_side))
    _check_size(image, max_pixels)
    return image


def _decode(file: BinaryIO, min_side: int | None, max_pixels: int) -> Image.Image:
    image = _header(file, min_side, max_pixels)
    if image.width * image.height > (Image.MAX_IMAGE_PIXELS or max_pixels):
        with _without_pillow_limit():
            image.load()
    return _to_rgb(_upright(image))


def _upright(image: Image.Image) -> Image.Image:
    # Pillow's `exif_transpose` also rewrites the other tags, and fails on a mistyped one.
    image.load()  # A TIFF turns itself here.
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # No orientation, or EXIF data past reading.
        return image
    return image.transpose(turn)


def _check_size(image: Image.Image, limit: int) -> None:
    if image.width * image.height > limit:
        raise ValueError(
            f"its {image.width} x {image.height} pixels are past the limit of {limit:,}"
        )


def _open(file: BinaryIO) -> Image.Image:
    file.seek(0)
    with _without_pillow_limit():
        try:
            return Image.open(file, formats=("JPEG", "PNG"))
        except UnidentifiedImageError:
            Image.init()  # Loads every reader, which the two common formats need not wait for.
            return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


@contextmanager
def _without_pillow_limit() -> Iterator[None]:
    # Pillow's own limit is a global, and lies below a 200-megapixel phone photo.
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _is_heif(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (3, 4))
    if array.dtype != np.uint8 or not shaped or array.size == 0:
        raise ImageError(
            "An image array must be uint8, shaped (height, width) or (height, width, 1, 3 or 4). "
            f"Received: dtype={array.dtype}, shape={array.shape}"
        )
    return Image.fromarray(np.ascontiguousarray(pixels))


def _to_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
    values = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # These modes do not record their range.
        white = next((top for top in (1, 255) if values.max() <= top), 65535)
    return Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    try:
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # A broken profile leaves the plain conversion.

"""The one image loader: whatever people save or cameras give, as upright 8-bit RGB."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from keras_janus.media.image_files import MAX_PIXELS, ImageFileReader, is_heif, open_image

logger = logging.getLogger("keras_janus")

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview  # A file's path, or its bytes.
ImageSource = Encoded | Image.Image | np.ndarray

PATH = (str, os.PathLike)
ENCODED = (*PATH, bytes, bytearray, memoryview)
# A recording of one JPEG after another starts as a photo does, so only its name tells.
MJPEG_SUFFIXES = (".mjpeg", ".mjpg")
# Photos that we know by name and cannot decode, each with the reason to give.
UNREADABLE = dict.fromkeys(
    (
        *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".gpr", ".iiq", ".kdc"),
        *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl"),
        *(".sr2", ".srf", ".srw", ".x3f"),
    ),
    "it is a camera RAW file. Convert it to JPEG, as `darktable-cli` or a photo editor does",
) | {".jxl": "it is JPEG XL. Convert it to JPEG or PNG, as `djxl` does"}
_BACKGROUND = (255, 255, 255)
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
        return _to_rgb(_from_array(source), "the array")
    if isinstance(source, Image.Image):
        with naming_errors(name := getattr(source, "filename", "") or "the PIL image"):
            return _upright_rgb(source, name, borrowed=True)
    if isinstance(source, ENCODED):
        with opened(source) as file:
            reason = UNREADABLE.get(Path(name := name_of(source)).suffix.lower())
            if reason and not looks_like_image(Path(name)):
                raise ValueError(reason)
            return _upright_rgb(ImageFileReader(file, min_side, max_pixels).decode(), name)
    raise ImageError(
        "An image must be a path, encoded bytes, a PIL image or a uint8 array. "
        f"Received: {type(source).__name__}"
    )


def looks_like_image(path: Path) -> bool:
    """Whether the file starts as an image does, under any name but a Motion JPEG recording's."""
    if path.suffix.lower() in MJPEG_SUFFIXES:
        return False
    try:
        with path.open("rb") as file:
            if is_heif(file.read(12)):
                return True
            kind = open_image(file).format
    except Exception:  # Pillow's readers raise many kinds of error on foreign data.
        return False
    # Most RAW files are TIFFs, whose first picture is a thumbnail or the sensor's bare mosaic.
    return kind != "TIFF" or path.suffix.lower() not in UNREADABLE


@contextmanager
def naming_errors(name: str, kind: type[ImageError] = ImageError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damaged data surfaces as anything from SyntaxError to EOFError.
        raise kind(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def is_open_file(source: object) -> bool:
    # Not all files are `IOBase`, as `tempfile`'s. And `read` is no sign: a camera's gives a frame.
    return isinstance(source, io.IOBase) or hasattr(source, "readinto")


def name_of(source: Any) -> str:
    """What a message calls a path, encoded bytes or an open file."""
    if isinstance(source, ENCODED):
        return os.fspath(source) if isinstance(source, PATH) else f"the {len(source)} bytes given"
    name = getattr(source, "name", None)
    return f"file descriptor {name}" if isinstance(name, int) else str(name or "the open file")


@contextmanager
def opened(source: Any, kind: type[ImageError] = ImageError) -> Iterator[BinaryIO]:
    """Whatever goes wrong in reading it is raised as `kind`. A caller's file is left open."""
    given = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
    with (
        naming_errors(name_of(source), kind),
        Path(given).open("rb") if isinstance(given, PATH) else nullcontext(given) as file,
    ):
        yield file


def _upright_rgb(image: Image.Image, name: str, *, borrowed: bool = False) -> Image.Image:
    """A `borrowed` image is the caller's, and keeps its metadata."""
    # Pillow's `exif_transpose` also rewrites the other tags, and fails on a mistyped one.
    image.load()  # A TIFF or a HEIC turns itself here.
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # No orientation, or EXIF data past reading.
        turn = None
    upright = _to_rgb(image, name)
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


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    """Any of Pillow's modes as 8-bit RGB, on white."""
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image, name)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data and not _is_padding(image):
        colours = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, _BACKGROUND)
        image.paste(colours, mask=colours)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_padding(image: Image.Image) -> bool:
    """Whether the fourth byte is only the zero with which screens and cameras pad a pixel."""
    if image.mode != "RGBA" or image.getbbox():
        return False
    return image.format == "BMP" or (image.format is None and bool(image.getbbox(alpha_only=False)))


def _to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
    values = np.nan_to_num(np.array(image, np.float32), copy=False)
    if image.mode.startswith("I;16"):
        white = _sixteen_bit_white(image, int(values.max()), name)
    else:  # These modes do not record their range.
        white = next((top for top in (1, 255) if values.max() <= top), 65535)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values *= 255 / white
    return Image.fromarray(np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8))


def _sixteen_bit_white(image: Image.Image, brightest: int, name: str) -> int:
    """Cameras store 10, 12 or 14 bits in 16, and do not always say so."""
    tags = getattr(image, "tag_v2", {})
    bits = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))
    stated = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    # Some writers give the brightest pixel as the maximum, so only a whole number of bits counts.
    if stated >= max(brightest, 255) and stated & (stated + 1) == 0:
        return stated
    if bits < 16:
        return (1 << bits) - 1
    if brightest in (255, 1023, 4095, 16383):
        logger.warning("%s has 16 bits but stops at %d, which is read as white", name, brightest)
        return brightest
    if 0 < brightest < 4095:
        logger.warning(
            "%s has 16 bits but stops at %d, and so is nearly black. "
            "If its camera has fewer bits, scale it first",
            name,
            brightest,
        )
    return 65535


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    try:
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # A broken profile leaves the plain conversion.

"""Opening and decoding an image file with Pillow, within a limit of our own."""

import functools
import io
import random
import re
import struct
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

MAX_PIXELS = 250_000_000

# Pillow's other readers, some of which start outside programs, never see a user's file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Smaller JPEGs decode in full, which keeps them bit for bit equal to the training pipeline's.
_DRAFT_ABOVE_PIXELS = 2_000_000
# Bytes a pixel at the peak, for decoders that keep pictures of their own beside Pillow's.
_DECODER_BYTES = {"WEBP": 20, "AVIF": 24, "HEIF": 24, "TIFF": 14}

# JPEG's markers.
_END = b"\xff\xd9"
_SCAN = 0xDA
_FIRST_RESTART = 0xD0
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
_RESTART = re.compile(rb"\xff([\xd0-\xd7\xda])")
_NOISE = random.Random(0).randbytes(256).replace(b"\xff", b"")


class ImageFileReader:
    """Reads the header at once, and the pixels on `decode`."""

    def __init__(self, file: BinaryIO, min_side: int | None, max_pixels: int) -> None:
        self._file, self._min_side, self._max_pixels = file, min_side, max_pixels
        self._image = image = open_image(file)
        self._coefficient_bytes = _coefficient_bytes(image, file)
        # Decoding at a reduced size saves a progressive JPEG no memory.
        _check_size(image, min(max_pixels, MAX_PIXELS) if self._coefficient_bytes else MAX_PIXELS)
        self._full_width = image.width
        if min_side and image.width * image.height > _DRAFT_ABOVE_PIXELS:
            image.draft(None, (min_side, min_side))
        _check_size(image, max_pixels)

    def peak_bytes(self) -> int:
        """At most what decoding, turning, converting and resizing take, by measured peaks."""
        image, side = self._image, self._min_side or 0
        # Pillow holds four bytes a colour pixel, and each step makes one copy.
        plain = image.mode in ("RGB", "L") and not image.has_transparency_data
        each = max(9 if plain else 17, _DECODER_BYTES.get(image.format or "", 0))
        tags = getattr(image, "tag_v2", {})
        tile = tags.get(ExifTags.Base.TileWidth, 0) * tags.get(ExifTags.Base.TileLength, 0)
        lines = 128 * self._full_width + (64 + 4 * side) * image.height
        encoded = 3 * self._file.seek(0, io.SEEK_END)
        return (
            each * image.width * image.height
            + 8 * tile
            + self._coefficient_bytes
            + lines
            + encoded
            + 2**22
        )

    def decode(self) -> Image.Image:
        image = self._image
        layout = image.tile[0].args if image.format == "PNG" and image.tile else None
        if image.format == "TIFF":
            # Given its memory, this reader does not apply Pillow's limit.
            tags = getattr(image, "tag_v2", {})
            stored = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
            image.im = Image.new(image.mode, stored).im
        try:
            image.load()
        except OSError:
            if image.format != "JPEG" or not _lacks_only_its_end(self._data(), self._load):
                raise
            return self._load(self._data() + _END)
        if "transparency" in image.info:
            self._match_transparent_colour(layout)
        return image

    def _match_transparent_colour(self, layout: object) -> None:
        """Pillow brings a PNG's pixels to 8 bits, but not the colour that is transparent."""
        image, key = self._image, self._image.info["transparency"]
        top = {"L;2": 3, "L;4": 15}.get(str(layout), 0)
        if top and key <= top:
            image.info["transparency"] = key * (255 // top)
        elif layout == "RGB;16B":
            low = open_image(self._file)
            low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
            shown = np.zeros((image.height, image.width), bool)
            for channel, value in enumerate(key):
                shown |= np.asarray(image.getchannel(channel)) != value >> 8
                shown |= np.asarray(low.getchannel(channel)) != value & 255
            del image.info["transparency"]
            image.putalpha(Image.fromarray(shown))

    def _data(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def _load(self, data: bytes) -> Image.Image:
        image = ImageFileReader(io.BytesIO(data), self._min_side, self._max_pixels)._image
        image.load()
        return image


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """As `Image.open`, whose limit is one for all threads and below a 200-megapixel photo."""
    file.seek(0)
    start = file.read(16)
    if not start:
        raise ValueError("it is empty")
    lacks_heif = is_heif(start) and not _register_heif()
    Image.preinit()
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()  # Loads every reader, which the common formats need not wait for.
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader and accepts and accepts(start) is True:
            file.seek(0)
            try:
                return reader(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):  # How a reader declines.
                continue
    if lacks_heif:
        raise ValueError("HEIC needs the pillow-heif package (the `heic` extra)")
    raise ValueError("it is not an image in a known format")


def is_heif(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _check_size(image: Image.Image, limit: int) -> None:
    if image.width * image.height > limit:
        raise ValueError(
            f"its {image.width} x {image.height} pixels are past the limit of {limit:,}"
        )


def _coefficient_bytes(image: Image.Image, file: BinaryIO) -> int:
    """What a JPEG of several scans holds until the last, whatever size it is decoded at.

    It is 0 for one scan, and for other formats.
    """
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return 0
    file.seek(_first_scan(file) + 4)
    if file.read(1) == bytes([image.layers]) and not image.info.get("progressive"):
        return 0
    shares = [across * down for _, across, down, _ in image.layer]
    return 2 * (image.width + 32) * (image.height + 32) * sum(shares) // max(*shares, 1)


def _lacks_only_its_end(data: bytes, decode: Callable[[bytes], Image.Image]) -> bool:
    """Whether a JPEG's picture is all there, so that noise after it makes no difference."""
    start, finished = _first_scan(io.BytesIO(data)), 0
    for scan in _SCAN_HEADER.finditer(data, start):
        components = scan[1][0]
        at = scan.end() + 2 * components
        first, last, bits = data[at : at + 3].ljust(3, b"\xff")
        if bits & 15 == 0:  # No later scan refines these coefficients.
            finished += components * (last - first + 1)
    # Where a restart marker is due, a decoder skips whatever comes before it.
    previous = b"".join(_RESTART.findall(data, start))[-1:] or bytes([_SCAN])
    due = _FIRST_RESTART + (0 if previous[0] == _SCAN else (previous[0] + 1) % 8)
    data, noise = data.removesuffix(b"\xff"), _NOISE + bytes([0xFF, due]) + _NOISE
    try:
        plain, noisy = (decode(data + tail + _END).histogram() for tail in (b"", noise))
    except OSError:
        return False
    channels = len(plain) // 256
    return plain == noisy and finished >= 64 * channels


def _first_scan(file: BinaryIO) -> int:
    """Where the picture's first scan starts, past any thumbnail with scans of its own."""
    file.seek(2)
    previous = 0
    while byte := file.read(1):
        if previous == 0xFF and byte[0] == _SCAN:
            return file.tell() - 2
        has_length = previous == 0xFF and 0xC0 <= byte[0] < 0xFF and not 0xD0 <= byte[0] <= 0xD9
        if has_length:
            file.seek(max(int.from_bytes(file.read(2)) - 2, 0), io.SEEK_CUR)
        previous = byte[0]
    return file.tell()

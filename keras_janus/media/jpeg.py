"""What Pillow does not tell about a JPEG: how it is held in memory, and whether it is whole."""

import io
import random
import re
from collections.abc import Callable
from typing import BinaryIO

from PIL import Image, JpegImagePlugin

END = b"\xff\xd9"
_SCAN = 0xDA
_FIRST_RESTART = 0xD0
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
_RESTART = re.compile(rb"\xff([\xd0-\xd7\xda])")
_NOISE = random.Random(0).randbytes(256).replace(b"\xff", b"")


def coefficient_bytes(image: Image.Image, file: BinaryIO) -> int:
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


def lacks_only_its_end(data: bytes, decode: Callable[[bytes], Image.Image]) -> bool:
    """Whether the picture is all there, so that noise after it makes no difference."""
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
        plain, noisy = (decode(data + tail + END).histogram() for tail in (b"", noise))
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

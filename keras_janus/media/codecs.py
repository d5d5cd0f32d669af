"""The ways to code pixels and tokens for the wire.

An entry in `IMAGE_CODECS` or `TOKEN_CODECS` is all that the packet, the server, the profiler,
calibration and the planner need. A name has at most 12 bytes. A coder's `decode` reads untrusted
bytes: it bounds its output before making it, and raises a `WireError` for an unusable payload.
"""

import io
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import ncompress
import numpy as np
import zstandard
from PIL import Image, features

from keras_janus.core.errors import TooLargeError, WireError
from keras_janus.core.quality import EXACT, Quality
from keras_janus.media.image_files import open_image

Coder = TypeVar("Coder")

# Quantised tokens hold no repeats, so matching is all but off and only the Huffman stage works.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=1
)


def zstd_pack(sections: Sequence[bytes]) -> bytes:
    """One zstd frame in which each section gets Huffman tables of its own."""
    stream = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compressobj(
        sum(map(len, sections))
    )
    blocks = [
        stream.compress(s) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for s in sections
    ]
    return b"".join([*blocks, stream.flush()])


def zstd_unpack(data: bytes, limit: int) -> bytes:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= limit:
            raise _too_large(limit)
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except (zstandard.ZstdError, struct.error) as error:
        raise WireError(f"The packet's zstd payload is corrupt: {error}") from error


def lzw_unpack(data: bytes, limit: int) -> bytes:
    pipe = _BoundedPipe(data, limit)
    try:
        ncompress.decompress(pipe, pipe)
    except (ValueError, RuntimeError) as error:
        raise WireError(f"The packet's LZW payload is corrupt: {error}") from error
    if pipe.room < 0:
        raise _too_large(limit)
    return b"".join(pipe.output)


class _BoundedPipe:
    """Ends the input once the output is past its limit. Raising there would abort the process."""

    def __init__(self, data: bytes, limit: int) -> None:
        self._input = io.BytesIO(data)
        self.output: list[bytes] = []
        self.room = limit

    def read(self, size: int = -1) -> bytes:
        return self._input.read(size) if self.room >= 0 else b""

    def write(self, data: bytes) -> int:
        self.room -= len(data)
        if self.room >= 0:
            self.output.append(data)
        return len(data)


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"The payload decompresses past this plan's limit of {limit} bytes")


@dataclass(frozen=True)
class Picture:
    """Pixels in one of Pillow's formats, with the `options` of `Image.save`.

    A clip's frames stand one above the other.
    """

    format: str
    options: dict[str, Any] = field(default_factory=dict)

    def encode(self, pixels: np.ndarray) -> bytes:
        sheet, buffer = pixels.reshape(-1, *pixels.shape[-2:]), io.BytesIO()
        image = Image.fromarray(sheet[..., 0] if sheet.shape[-1] == 1 else sheet)
        image.save(buffer, self.format, **self.options)
        return buffer.getvalue()

    def decode(self, payload: bytes, shape: tuple[int, ...]) -> np.ndarray:
        size = shape[-2], math.prod(shape[:-2])
        try:
            with open_image(io.BytesIO(payload)) as sheet:
                if sheet.format != self.format:
                    raise ValueError(f"it is a {sheet.format} file")
                if sheet.size != size:
                    raise ValueError(f"it must be {size[0]} x {size[1]}. Received: {sheet.size}")
                return np.asarray(sheet.convert("RGB" if shape[-1] == 3 else "L")).reshape(shape)
        except Exception as error:  # Pillow's decoders fail in many ways.
            raise WireError(f"The packet's {self.format} is unusable: {error}") from error


class PackedPixels:
    """Pixels packed by LZW, as in the Janus paper."""

    def encode(self, pixels: np.ndarray) -> bytes:
        return ncompress.compress(pixels.tobytes())

    def decode(self, payload: bytes, shape: tuple[int, ...]) -> np.ndarray:
        return _as_array(lzw_unpack(payload, math.prod(shape)), "u1", shape)


@dataclass(frozen=True)
class FloatTokens:
    """Tokens as they are, or `packed` by LZW as in the Janus paper."""

    packed: bool

    def encode(self, tokens: np.ndarray, sizes: np.ndarray, special: int) -> bytes:
        raw = tokens.astype("<f4", copy=False).tobytes()
        return ncompress.compress(raw) if self.packed else raw

    def decode(self, payload: bytes, count: int, width: int) -> np.ndarray:
        raw = lzw_unpack(payload, 4 * count * width) if self.packed else payload
        return _as_array(raw, "<f4", (count, width))


def _as_array(raw: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if len(raw) != expected:
        raise WireError(f"The payload has {len(raw)} bytes where {expected} belong")
    return np.frombuffer(raw, dtype).reshape(shape).copy()


_MEDIAN_PER_DEVIATION = 0.6745
# The head reads the special tokens directly, so they are worth three more bits a value.
_SPECIAL_REFINEMENT = 8
_MAX_STEPS = 2**30


def robust_deviation(tokens: np.ndarray) -> np.ndarray:
    """Each row's deviation as its median magnitude implies it."""
    magnitudes = np.sort(np.abs(tokens), axis=1)
    deviation = magnitudes[:, tokens.shape[1] // 2] / _MEDIAN_PER_DEVIATION
    # The floor serves rows that are mostly zeros, and keeps the largest value within an int32.
    return np.maximum(deviation, magnitudes[:, -1] * 2.0**-16 + 1e-20)


@dataclass(frozen=True)
class Quantizer:
    """Lossy coding of tokens that survives their outliers.

    Each token is rounded to `step` times its own robust deviation, so that a few activations a
    thousand times the median do not flatten the rest. What overflows a byte goes in a side list.
    """

    step: float

    def encode(self, tokens: np.ndarray, sizes: np.ndarray, special: int) -> bytes:
        # An error in a token that stands for many patches is attended to that many times.
        emphasis = (sizes / sizes.mean()) ** 0.25
        emphasis[:special] = _SPECIAL_REFINEMENT
        steps = (self.step * robust_deviation(tokens) / emphasis).astype("<f4")
        levels = np.rint(tokens / steps[:, None]).clip(-_MAX_STEPS, _MAX_STEPS).astype(np.int32)
        symbols = levels.clip(-127, 127)
        where = np.flatnonzero(levels != symbols)
        excess = (levels.ravel()[where] - symbols.ravel()[where]).astype("<i4")
        side = struct.pack("<I", len(where)) + steps.tobytes()
        side += np.diff(where, prepend=0).astype("<u4").tobytes() + excess.tobytes()
        leading, patches = np.split(symbols.astype(np.int8), [special])
        rest = [patches.tobytes()] if len(patches) else []
        return zstd_pack([side, leading.tobytes(), *rest])

    def decode(self, payload: bytes, count: int, width: int) -> np.ndarray:
        data = zstd_unpack(payload, limit=4 + 4 * count + 9 * count * width)
        outliers = int.from_bytes(data[:4], "little")
        lengths = [4, 4 * count, 4 * outliers, 4 * outliers, count * width]
        if len(data) != sum(lengths):
            raise WireError(f"The payload has {len(data)} bytes where {sum(lengths)} belong")
        _, steps, gaps, excess, symbols = np.split(
            np.frombuffer(data, np.uint8), np.cumsum(lengths[:-1])
        )
        levels = symbols.view(np.int8).astype(np.float32)
        where = np.cumsum(gaps.view("<u4"), dtype=np.int64)
        if outliers and where[-1] >= levels.size:
            raise WireError("The payload places an outlier outside its tokens")
        levels[where] += excess.view("<i4")
        with np.errstate(all="ignore"):  # The caller refuses what is not finite.
            return levels.reshape(count, width) * steps.view("<f4")[:, None]


@dataclass(frozen=True)
class Codec(Generic[Coder]):
    """`usual` is ViT-B's quality on ImageNet. A codec without it is planned with only once
    calibration has measured it. One that is `fine` is also measured on unsure frames.
    """

    coder: Coder
    usual: Quality | None = None
    lossless: bool = False
    fine: bool = False
    longest_side: float = math.inf

    @property
    def prior(self) -> Quality:
        """What is assumed where it was not measured. Only a lossless codec is exact."""
        return EXACT if self.lossless else self.usual or Quality(0.95, 0.07)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return max(math.prod(shape[:-2]), shape[-2]) <= self.longest_side


ImageCodec = Codec[Picture | PackedPixels]
TokenCodec = Codec[FloatTokens | Quantizer]


def _jpeg(quality: int, usual: Quality) -> ImageCodec:
    options = {"quality": quality, "subsampling": 0 if quality > 90 else 2, "optimize": True}
    return Codec(Picture("JPEG", options), usual, fine=quality > 90, longest_side=65_500)


def _webp(quality: int, **options: Any) -> ImageCodec:
    # Slower methods save a few percent of the bytes, for twice the time.
    coder = Picture("WEBP", {"quality": quality, "method": 2, **options})
    return Codec(coder, None, "lossless" in options, quality >= 90, longest_side=16_383)


def _avif(quality: int) -> ImageCodec:
    # A ViT minds subsampled colour more than the eye does.
    options = {"quality": quality, "speed": 9, "subsampling": "4:4:4", "max_threads": 1}
    return Codec(Picture("AVIF", options), fine=quality >= 90, longest_side=32_768)


IMAGE_CODECS: dict[str, ImageCodec] = {
    "jpeg95": _jpeg(95, Quality(0.99, 0.0012)),
    "jpeg90": _jpeg(90, Quality(0.975, 0.014)),
    "jpeg75": _jpeg(75, Quality(0.97, 0.035)),
    "jpeg50": _jpeg(50, Quality(0.95, 0.068)),
    "lzw": Codec(PackedPixels(), lossless=True),
}
if features.check("webp"):
    IMAGE_CODECS |= {f"webp{quality}": _webp(quality) for quality in (90, 75, 50)}
    IMAGE_CODECS["webp-exact"] = _webp(20, lossless=True, method=0)
if features.check("avif"):
    IMAGE_CODECS |= {f"avif{quality}": _avif(quality) for quality in (90, 60)}

TOKEN_CODECS: dict[str, TokenCodec] = {
    "float32": Codec(FloatTokens(packed=False), lossless=True),
    "lzw": Codec(FloatTokens(packed=True), lossless=True),
    "quant": Codec(Quantizer(0.5), Quality(0.975, 0.005)),
}


def codec_at(point: int, name: str) -> ImageCodec | TokenCodec:
    return TOKEN_CODECS[name] if point else IMAGE_CODECS[name]

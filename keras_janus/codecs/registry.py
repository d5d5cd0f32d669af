"""The payload codecs, by name."""

import io
import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from keras_janus.codecs.compression import lzw_pack, lzw_unpack
from keras_janus.codecs.quantizer import Quantizer, Transform
from keras_janus.core.errors import WireError
from keras_janus.core.plan import DEFAULT_TOKEN_CODEC
from keras_janus.media.images import ImageError, load_image

JPEG_QUALITIES = {"jpeg95": 95, "jpeg90": 90, "jpeg75": 75, "jpeg50": 50}
# Steps, in robust deviations. These codecs need the tables that calibration fits.
FITTED_STEPS = {"pca-fine": 0.4, "pca-medium": 0.7, "pca-coarse": 1.2}
_DEFAULT_STEP = 0.5

IMAGE_CODECS = (*JPEG_QUALITIES, "lzw")
TOKEN_CODECS = ("float32", "lzw", DEFAULT_TOKEN_CODEC, *FITTED_STEPS)


def encode_pixels(codec: str, pixels: np.ndarray) -> bytes:
    """Codes a resized uint8 image, or a clip as its frames one above the other."""
    if codec == "lzw":
        return lzw_pack(pixels.tobytes())
    sheet = pixels.reshape(-1, *pixels.shape[-2:])
    buffer, quality = io.BytesIO(), JPEG_QUALITIES[codec]
    Image.fromarray(sheet[..., 0] if sheet.shape[-1] == 1 else sheet).save(
        buffer, "JPEG", quality=quality, subsampling=0 if quality > 90 else 2, optimize=True
    )
    return buffer.getvalue()


def decode_pixels(codec: str, payload: bytes, shape: tuple[int, ...]) -> np.ndarray:
    if codec == "lzw":
        return _as_array(lzw_unpack(payload, math.prod(shape)), "u1", shape)
    rows, columns = math.prod(shape[:-2]), shape[-2]
    try:
        sheet = load_image(payload, max_pixels=rows * columns)
    except ImageError as error:
        raise WireError(f"The packet's JPEG is unusable. {error}") from error
    if sheet.size != (columns, rows):
        raise WireError(f"The packet's JPEG must be {columns} x {rows}. Received: {sheet.size}")
    return np.asarray(sheet)[..., : shape[-1]].reshape(shape)


class TokenCodecs:
    """Codes the tokens of one model. `transforms` are its fitted tables, by split point."""

    def __init__(self, special: int, transforms: Mapping[int, Transform]) -> None:
        self._special, self._transforms = special, transforms

    def encode(self, codec: str, point: int, tokens: np.ndarray, sizes: np.ndarray) -> bytes:
        if codec in ("float32", "lzw"):
            raw = tokens.astype("<f4", copy=False).tobytes()
            return raw if codec == "float32" else lzw_pack(raw)
        return self._quantizer(codec, point).encode(tokens, sizes)

    def decode(self, codec: str, point: int, payload: bytes, shape: tuple[int, int]) -> np.ndarray:
        if codec in ("float32", "lzw"):
            raw = payload if codec == "float32" else lzw_unpack(payload, 4 * math.prod(shape))
            return _as_array(raw, "<f4", shape)
        return self._quantizer(codec, point).decode(payload, *shape)

    def _quantizer(self, codec: str, point: int) -> Quantizer:
        if codec == DEFAULT_TOKEN_CODEC:
            return Quantizer(_DEFAULT_STEP, self._special)
        if point not in self._transforms:
            raise WireError(f"The codec {codec!r} has no fitted tables for point {point}")
        return Quantizer(FITTED_STEPS[codec], self._special, self._transforms[point])


def _as_array(raw: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if len(raw) != expected:
        raise WireError(f"The payload has {len(raw)} bytes where {expected} belong")
    return np.frombuffer(raw, dtype).reshape(shape).copy()

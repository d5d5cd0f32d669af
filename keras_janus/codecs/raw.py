"""Values as they are, or packed by LZW as in the Janus paper."""

import math
from dataclasses import dataclass

import numpy as np

from keras_janus.codecs.compression import lzw_pack, lzw_unpack
from keras_janus.core.errors import WireError


class PackedPixels:
    def encode(self, pixels: np.ndarray) -> bytes:
        return lzw_pack(pixels.tobytes())

    def decode(self, payload: bytes, shape: tuple[int, ...]) -> np.ndarray:
        return _as_array(lzw_unpack(payload, math.prod(shape)), "u1", shape)


@dataclass(frozen=True)
class FloatTokens:
    packed: bool

    def encode(self, tokens: np.ndarray, sizes: np.ndarray) -> bytes:
        raw = tokens.astype("<f4", copy=False).tobytes()
        return lzw_pack(raw) if self.packed else raw

    def decode(self, payload: bytes, count: int, width: int) -> np.ndarray:
        raw = lzw_unpack(payload, 4 * count * width) if self.packed else payload
        return _as_array(raw, "<f4", (count, width))


def _as_array(raw: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if len(raw) != expected:
        raise WireError(f"The payload has {len(raw)} bytes where {expected} belong")
    return np.frombuffer(raw, dtype).reshape(shape).copy()

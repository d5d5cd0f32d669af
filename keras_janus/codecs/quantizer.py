"""Lossy coding of tokens that survives their outliers.

Each token has its own step, a multiple of its robust deviation, so that a few activations a
thousand times the median do not flatten the rest. Values that overflow a symbol go in a side list.
"""

import struct
from dataclasses import dataclass

import numpy as np

from keras_janus.codecs.compression import zstd_pack, zstd_unpack
from keras_janus.core.errors import WireError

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
    """Rounds tokens to `step` robust deviations."""

    step: float
    special: int

    def encode(self, tokens: np.ndarray, sizes: np.ndarray) -> bytes:
        # An error in a token that stands for many patches is attended to that many times.
        emphasis = (sizes / sizes.mean()) ** 0.25
        emphasis[: self.special] = _SPECIAL_REFINEMENT
        steps = (self.step * robust_deviation(tokens) / emphasis).astype("<f4")
        levels = np.rint(tokens / steps[:, None]).clip(-_MAX_STEPS, _MAX_STEPS).astype(np.int32)
        symbols = levels.clip(-127, 127)
        where = np.flatnonzero(levels != symbols)
        excess = (levels.ravel()[where] - symbols.ravel()[where]).astype("<i4")
        side = struct.pack("<I", len(where)) + steps.tobytes()
        side += np.diff(where, prepend=0).astype("<u4").tobytes() + excess.tobytes()
        special, patches = np.split(symbols.astype(np.int8), [self.special])
        rest = [patches.tobytes()] if len(patches) else []
        return zstd_pack([side, special.tobytes(), *rest])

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

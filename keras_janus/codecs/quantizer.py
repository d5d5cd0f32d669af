"""Lossy coding of tokens that survives their outliers.

Each token has its own step, a multiple of its robust deviation, so that a few activations a
thousand times the median do not flatten the rest. Values that overflow a symbol go in a side list.
"""

import struct
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from keras_janus.codecs.compression import zstd_pack, zstd_unpack
from keras_janus.core.errors import WireError

_MEDIAN_PER_DEVIATION = 0.6745
# The head reads the special tokens directly, so they are worth three more bits a value.
_SPECIAL_REFINEMENT = 8
_MAX_STEPS = 2**30
# Components narrower than this many steps are packed two to a byte, which lets Huffman coding
# spend under a bit on each.
_PAIRING_SPREAD = 2.0
_BAND = 128


@dataclass(frozen=True)
class Transform:
    """The tables fitted for one split point.

    The columns of `basis` are the tokens' principal axes, widest first. `spread` is the entropy
    model: each component's deviation, in units of its token's robust deviation.
    """

    mean: np.ndarray
    basis: np.ndarray
    spread: np.ndarray


@dataclass(frozen=True)
class Tables:
    """One calibration's transforms, by split point, and the hash of their file."""

    transforms: dict[int, Transform]
    sha256: str


def robust_deviation(tokens: np.ndarray) -> np.ndarray:
    """Each row's deviation as its median magnitude implies it."""
    magnitudes = np.sort(np.abs(tokens), axis=1)
    deviation = magnitudes[:, tokens.shape[1] // 2] / _MEDIAN_PER_DEVIATION
    # The floor serves rows that are mostly zeros, and keeps the largest value within an int32.
    return np.maximum(deviation, magnitudes[:, -1] * 2.0**-16 + 1e-20)


@dataclass(frozen=True)
class Quantizer:
    """Rounds tokens to `step` robust deviations, after `transform` if there is one."""

    step: float
    special: int
    transform: Transform | None = None

    def encode(self, tokens: np.ndarray, sizes: np.ndarray) -> bytes:
        count, width = tokens.shape
        if self.transform:
            tokens = tokens - self.transform.mean
        # An error in a token that stands for many patches is attended to that many times.
        emphasis = (sizes / sizes.mean()) ** 0.25
        emphasis[: self.special] = _SPECIAL_REFINEMENT
        steps = (self.step * robust_deviation(tokens) / emphasis).astype("<f4")
        if self.transform:
            tokens = tokens @ self.transform.basis
        levels = np.rint(tokens / steps[:, None]).clip(-_MAX_STEPS, _MAX_STEPS).astype(np.int32)
        special, wide = self.special, self._wide(width)
        symbols = levels.clip(-127, 127)
        narrow = symbols[special:, wide:]
        narrow.clip(-7, 7, out=narrow)
        where = np.flatnonzero(levels != symbols)
        excess = (levels.ravel()[where] - symbols.ravel()[where]).astype("<i4")
        symbols = symbols.astype(np.int8)
        nibbles = (symbols[special:, wide:] + 7).view(np.uint8)
        columns = np.hstack([symbols[special:, :wide].view(np.uint8), nibbles[:, ::2] << 4])
        columns[:, wide:] |= nibbles[:, 1::2]
        side = struct.pack("<I", len(where)) + steps.tobytes()
        side += np.diff(where, prepend=0).astype("<u4").tobytes() + excess.tobytes()
        bands = (
            [columns[:, a:b].tobytes() for a, b in self._bands(width)] if count > special else []
        )
        return zstd_pack([side, symbols[:special].tobytes(), *bands])

    def decode(self, payload: bytes, count: int, width: int) -> np.ndarray:
        special, wide = self.special, self._wide(width)
        data = zstd_unpack(payload, limit=4 + 4 * count + 9 * count * width)
        outliers = int.from_bytes(data[:4], "little")
        bands = self._bands(width)
        lengths = [4, 4 * count, 4 * outliers, 4 * outliers, special * width]
        lengths += [(count - special) * (b - a) for a, b in bands]
        if len(data) != sum(lengths):
            raise WireError(f"The payload has {len(data)} bytes where {sum(lengths)} belong")
        _, steps, gaps, excess, leading, *rest = np.split(
            np.frombuffer(data, np.uint8), np.cumsum(lengths[:-1])
        )
        columns = np.hstack(
            [part.reshape(count - special, b - a) for part, (a, b) in zip(rest, bands, strict=True)]
        )
        levels = np.empty((count, width), np.float32)
        levels[:special] = leading.view(np.int8).reshape(special, width)
        levels[special:, :wide] = columns[:, :wide].view(np.int8)
        levels[special:, wide::2] = (columns[:, wide:] >> 4).view(np.int8) - 7
        levels[special:, wide + 1 :: 2] = (columns[:, wide:] & 15).view(np.int8) - 7
        where = np.cumsum(gaps.view("<u4"), dtype=np.int64)
        if outliers and where[-1] >= levels.size:
            raise WireError("The payload places an outlier outside its tokens")
        levels.ravel()[where] += excess.view("<i4")
        with np.errstate(all="ignore"):  # The caller refuses what is not finite.
            levels *= steps.view("<f4")[:, None]
            if self.transform:
                return levels @ self.transform.basis.T + self.transform.mean
        return levels

    def _wide(self, width: int) -> int:
        """How many leading components need a whole byte. An even number is left."""
        if self.transform is None:
            return width
        narrow = int((self.transform.spread < _PAIRING_SPREAD * self.step).sum())
        return width - narrow // 2 * 2

    def _bands(self, width: int) -> list[tuple[int, int]]:
        """Ranges of byte columns that are alike enough to share Huffman tables."""
        if self.transform is None:
            return [(0, width)]
        wide = self._wide(width)
        end = (width + wide) // 2
        edges = sorted({*range(0, wide, _BAND), *range(wide, end, _BAND // 2), end})
        return list(pairwise(edges))

"""What pruning, a smaller model and lossy coding cost in accuracy."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from keras_janus.core.schedule import Schedule

EXACT = "exact"
_ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Quality:
    """Closeness to the model as it was exported, with no further pruning and no codec.

    `agreement` is the share of images with the same answer, or an embedding's mean cosine. `loss`
    is the mean divergence; plans are ranked by it, as it is steadier on a few hundred images.
    Both come from `images` images, or are estimates where that is 0. The true agreement is at
    least `lower`, with 95% confidence.
    """

    agreement: float = 1.0
    loss: float = 0.0
    images: int = 0
    lower: float | None = None

    @property
    def at_least(self) -> float:
        return self.agreement if self.lower is None else self.lower

    @property
    def known(self) -> bool:
        """Whether it was measured, or is the exported model's own."""
        return self.images > 0 or self == Quality()

    def then(self, other: "Quality") -> "Quality":
        """The quality after both degradations, taken as independent."""
        if Quality() in (self, other):
            return other if self == Quality() else self
        both = self.agreement * other.agreement, self.loss + other.loss
        return Quality(*both, min(self.images, other.images), self.at_least * other.at_least)

    @classmethod
    def of(cls, agreements: np.ndarray, losses: np.ndarray, cosines: bool = False) -> "Quality":
        """Sums up each image's agreement and divergence."""
        mean, count = float(np.mean(agreements)), len(agreements)
        lower = share_interval(mean, count)[0]
        if cosines:
            lower = mean - _ONE_SIDED_95 * float(np.std(agreements)) / math.sqrt(max(count - 1, 1))
        return cls(mean, float(np.mean(losses)), count, lower)


def share_interval(share: float, count: int, z: float = _ONE_SIDED_95) -> tuple[float, float]:
    """Wilson's bounds on a share seen among `count` cases. By default each holds 95% of times."""
    pull = z * z / count
    half = math.sqrt(max(pull * share * (1 - share), 0.0) + pull * pull / 4)
    centre = share + pull / 2
    return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)


@dataclass(frozen=True)
class Threshold:
    """What comes of a second opinion on the `share` of frames whose margin is under `margin`.

    `agreement` is that of all frames, by the codec in which those went to the exported model, or
    under `EXACT` without loss.
    """

    margin: float
    share: float
    agreement: dict[str, float]


@dataclass(frozen=True)
class Level:
    """One way to run the model: `schedule` on the model itself, or on a `variant` of it.

    `cost` is a share of the unpruned model's work. `top1` is the accuracy where labels were given.
    """

    schedule: Schedule
    quality: Quality
    cost: float
    variant: str | None = None
    top1: float | None = None
    thresholds: tuple[Threshold, ...] = ()


@dataclass(frozen=True)
class CodecRecord:
    """How a codec does at one point. `size` is bytes a token, or bytes at point 0."""

    point: int
    codec: str
    quality: Quality
    size: float | None = None


@dataclass(frozen=True)
class Accuracy:
    """All that the planner knows of accuracy: the levels, costliest first, and the codecs.

    `trained_on` has the `fingerprint` of each image that distillation took for training.
    """

    levels: tuple[Level, ...]
    codecs: tuple[CodecRecord, ...]
    trained_on: frozenset[int] = frozenset()


def fingerprint(pixels: np.ndarray) -> int:
    """Tells an image by the model's 8-bit input, so that a copy or a new name does not hide it."""
    return zlib.crc32(pixels.tobytes())

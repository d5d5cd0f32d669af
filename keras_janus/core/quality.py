"""What pruning, a smaller model and lossy coding cost in accuracy."""

import math
from dataclasses import dataclass

import numpy as np

from keras_janus.core.task import Task

_ONE_SIDED_95, _TWO_SIDED_95 = 1.645, 1.96


@dataclass(frozen=True)
class Quality:
    """Closeness to the model as it was exported, with no further pruning and no codec.

    `agreement` is the share of images with the same answer, or an embedding's mean cosine. `loss`
    is the mean divergence; plans are ranked by it, as it is steadier on a few hundred images.
    The true agreement is at least `lower`, with 95% confidence.

    The figures were measured on `images` images. With none they are a default estimate, as they
    are when `borrowed` from a measurement of something similar.
    """

    agreement: float
    loss: float
    images: int = 0
    lower: float | None = None
    borrowed: bool = False

    @property
    def at_least(self) -> float:
        return self.agreement if self.lower is None else self.lower

    @property
    def known(self) -> bool:
        """Whether it may be reported: it was measured, or is the exported model's own."""
        return (self.images > 0 and not self.borrowed) or self == EXACT

    def then(self, other: "Quality") -> "Quality":
        """The quality after both degradations, taken as independent."""
        if EXACT in (self, other):
            return other if self == EXACT else self
        return Quality(
            self.agreement * other.agreement,
            self.loss + other.loss,
            min(self.images, other.images),
            self.at_least * other.at_least,
            self.borrowed or other.borrowed,
        )

    @classmethod
    def of(cls, agreements: np.ndarray, losses: np.ndarray, task: Task) -> "Quality":
        """Sums up each image's agreement and loss."""
        lower = interval(agreements, task, _ONE_SIDED_95)[0]
        return cls(float(np.mean(agreements)), float(np.mean(losses)), len(agreements), lower)


EXACT = Quality(1.0, 0.0)


def interval(values: np.ndarray, task: Task, z: float = _TWO_SIDED_95) -> tuple[float, float]:
    """Bounds on the mean of hits and misses, or of an embedding's cosines."""
    mean = float(np.mean(values))
    if task.has_classes:
        return share_interval(mean, len(values), z)
    half = z * float(np.std(values)) / math.sqrt(max(len(values) - 1, 1))
    return max(mean - half, -1.0), min(mean + half, 1.0)


def share_interval(share: float, count: int, z: float = _ONE_SIDED_95) -> tuple[float, float]:
    """Wilson's bounds on a share seen among `count` cases. By default each holds 95% of times."""
    pull = z * z / count
    half = math.sqrt(max(pull * share * (1 - share), 0.0) + pull * pull / 4)
    centre = share + pull / 2
    return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)

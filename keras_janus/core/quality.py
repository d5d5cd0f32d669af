"""What pruning and lossy coding cost in accuracy."""

from collections.abc import Container
from dataclasses import dataclass

from keras_janus.core.schedule import Schedule


@dataclass(frozen=True)
class Quality:
    """Closeness to the model as it was exported, with no further pruning and no codec.

    `agreement` is the share of images with the same top class. `loss` is the mean KL divergence
    of the class probabilities; plans are ranked by it, as it is steadier on a few hundred images.
    """

    agreement: float = 1.0
    loss: float = 0.0

    def then(self, other: "Quality") -> "Quality":
        """The quality after both degradations, taken as independent."""
        return Quality(self.agreement * other.agreement, self.loss + other.loss)


@dataclass(frozen=True)
class Rung:
    """One schedule of a ladder."""

    schedule: Schedule
    quality: Quality


@dataclass(frozen=True)
class CodecRecord:
    """How a codec does at one point. `size` is bytes a token, or bytes at point 0."""

    point: int
    codec: str
    quality: Quality
    size: float | None = None


@dataclass(frozen=True)
class Accuracy:
    """All that the scheduler knows of accuracy: a ladder of schedules, best first, and codecs."""

    ladder: tuple[Rung, ...]
    codecs: tuple[CodecRecord, ...]

    def without(self, codecs: Container[str]) -> "Accuracy":
        return Accuracy(self.ladder, tuple(r for r in self.codecs if r.codec not in codecs))

"""One network's answer to a frame, by the photos of its own classes and by the lessons."""

from dataclasses import dataclass

import numpy as np

from keras_janus.core.class_features import unit
from keras_janus.core.task import SIGMOID, Task
from keras_janus.teaching.prototypes import Prototypes

# The shares of known photos for which a limit on the distance is kept.
SHARES = np.linspace(0.5, 1, 51)
DEFAULT_KNOWN_SHARE = 0.95
ENOUGH_PHOTOS = 4
_CLOSE_CALL = 1.0  # In logits. A cascade's threshold may be from before the lessons.
_LEAST_LIMIT = 1e-6  # Copies of one photo lie at no distance, and calibration divides by this.


@dataclass(frozen=True)
class Discriminant(Prototypes):
    """Group c is the photos of the model's own class c. The lessons of each class follow.

    `known` has the limit for each of `SHARES`, or is empty. `bands` has, for each class, the most
    by which its lessons' score has misled. For each photo, `truths` is its class, `guesses` the one
    that it gets when left out, or -1, and `contradicts` whether it is then typical of another.
    """

    centre: np.ndarray
    gain: np.ndarray
    known: np.ndarray
    bands: np.ndarray
    truths: np.ndarray
    guesses: np.ndarray
    contradicts: np.ndarray

    def answer(
        self, features: np.ndarray, own: np.ndarray | None, task: Task
    ) -> tuple[np.ndarray, float | None, bool]:
        """The logits, the distance if the answer's class has photos, and whether it is in a band.

        The network's `own` logits stand, but for classes whose lessons are nearer than its photos.
        """
        row = unit(features).astype(np.float32) - self.centre
        scores, count = self.scores(row), 0 if own is None else len(own)
        distance = float(self.distances(row, scores.argmax()))
        best = np.full(count + len(self.bands), -np.inf, np.float32)
        np.maximum.at(best, self.groups, scores)
        taught = best[count:]
        if own is None:
            return self.gain * (taught - taught.max()), distance, self._in_a_band(taught, taught)
        leads, top = self.gain * (taught - best[:count].max()), own.max()
        if np.isinf(best[own.argmax()]) and distance > self.limit(DEFAULT_KNOWN_SHARE):
            leads = -np.abs(leads)  # Nothing is near, and the network's class has no photos.
        anchors = np.where(leads > 0, max(top, 0), min(top, 0)) if task is SIGMOID else top
        logits, by_class = anchors + leads, taught.copy()
        logits[:count] = np.maximum(logits[:count], own)
        by_class[:count] = np.maximum(taught[:count], best[:count])
        has_photos = np.isfinite(by_class[logits.argmax()])
        return logits, distance if has_photos else None, self._in_a_band(taught, by_class)

    def limit(self, known_share: float, factors: tuple[float, ...] = ()) -> float:
        """The distance beyond which a frame is unknown."""
        if known_share == 1 or not self.known.size:
            return np.inf
        return float(np.interp(known_share, SHARES, self.known * (factors or 1)))

    def _in_a_band(self, taught: np.ndarray, by_class: np.ndarray) -> bool:
        """Whether some class's lessons lead the best other class, or trail it, by too little."""
        if len(by_class) < 2 or np.isinf(taught).all():
            return False
        second, first = np.partition(by_class, -2)[-2:]
        others = np.where(by_class == first, second, first)
        return bool(
            (np.abs(taught - others) < np.maximum(self.bands, _CLOSE_CALL / self.gain)).any()
        )


def limits_of(distances: np.ndarray) -> np.ndarray:
    """For each of `SHARES`, from these distances of known photos. Empty if they are too few."""
    if (count := len(distances)) < ENOUGH_PHOTOS:
        return np.empty(0)
    # A further photo falls under the k-th of n with a chance of k / (n + 1). Beyond the last, the
    # tail is taken to be exponential.
    beyond = np.log((1 / (count + 1) / (1 - SHARES).clip(1e-3)).clip(1))
    limits = np.quantile(distances, SHARES, method="weibull") + beyond * distances.std()
    return limits.clip(_LEAST_LIMIT)

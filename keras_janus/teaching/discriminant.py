"""A linear discriminant: means of features, under the one covariance that all classes share."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from keras_janus.core.photo_record import unit
from keras_janus.core.task import SIGMOID, Task

# The shares of known photos for which a threshold on the distance is kept.
SHARES = np.linspace(0.5, 1, 51)
DEFAULT_KNOWN_SHARE = 0.95
ENOUGH_PHOTOS = 4
_CLOSE_CALL = 1.0  # In logits. A cascade's threshold may be from before the lessons.
_LEAST_THRESHOLD = 1e-6  # Copies of one photo lie at no distance, and calibration divides by this.
# The mean of n photos is off by 1/n of a photo's squared distance, which its score gets back.
# A single photo gets only this share, or it would take too many frames from its neighbours.
_MOST_REACH = 0.7
_ALONE_COUNTS_AS = 5  # One that stands for itself, and not for a class, reaches less far.
# Light, pose and background vary in directions that tell no classes apart. In the distance that
# decides "unknown", those count this much.
_OTHER_DIRECTIONS = 0.04
# Other photos lie 1 + 1/n times as far from the mean of n as from the true one. From a single photo
# they lie farther yet, since its own accidents pass for a direction that tells classes apart.
SINGLE_SPREAD = 3
ROWS_AT_ONCE = 256  # Every lesson may be a prototype, so no table is all lessons by all.


@dataclass(frozen=True)
class Prototypes:
    """Each is the mean of some photos of a group. All rows are centred, and in float32.

    A score is minus half the squared Mahalanobis distance, but for a term that all share.
    """

    groups: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    projection: np.ndarray
    floor: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, groups: np.ndarray, inverse: Any, ridge: float) -> "Prototypes":
        """`inverse` is that of a `covariance`, with its `ridge`."""
        found, counts, means = group_means(rows, groups)
        kernel = means @ inverse
        between, towards = means - means.mean(axis=0), kernel - kernel.mean(axis=0)
        # The span of the means, once whitened. Two that hardly differ add hardly a direction.
        lower = np.linalg.cholesky((towards @ between.T).astype(np.float64) + np.eye(len(means)))
        width = rows.shape[1]
        directions = min(len(means) - 1, width) + _OTHER_DIRECTIONS * width
        projection = (np.linalg.inv(lower) / directions**0.5).astype(np.float32) @ towards
        floor = np.array(_OTHER_DIRECTIONS / (2 * ridge) / directions)
        bias = -np.vecdot(kernel, means) / 2
        return Prototypes(found, counts, means, kernel, bias, projection, floor)

    def plus(self, rows: np.ndarray, groups: np.ndarray, inverse: Any) -> Self:
        """With a prototype at each of these photos, for those that are much like it."""
        counts = np.full(len(rows), _ALONE_COUNTS_AS)
        more = {"groups": groups, "counts": counts, "means": rows, "kernel": rows @ inverse}
        return replace(self, **{k: np.concatenate([getattr(self, k), x]) for k, x in more.items()})

    def reaching(self, noise: float) -> Self:
        """With a bias that makes up for few photos. `noise` is a photo's squared distance.

        None reaches as far as another group's prototype, so each wins at its own place.
        """
        own, room = np.vecdot(self.kernel, self.means), []
        for start in range(0, len(own), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            squares = own[part, None] + own - 2 * self.kernel[part] @ self.means.T
            others = self.groups[part, None] != self.groups
            room.append(squares.min(axis=1, where=others, initial=np.inf).clip(0))
        return replace(
            self, bias=np.minimum(reach(self.counts, noise), np.hstack(room) / 4) - own / 2
        )

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return _products(rows, self.kernel) + self.bias

    def distances(self, rows: np.ndarray, places: np.ndarray | np.intp) -> np.ndarray:
        """From each row to the prototype at its place, chiefly along what tells classes apart."""
        offsets = rows - self.means[places]
        along = _products(offsets, self.projection)
        squares = np.vecdot(along, along) + self.floor * np.vecdot(offsets, offsets)
        counts = self.counts[places]
        return squares / np.where(counts == 1, SINGLE_SPREAD, 1 + 1 / counts)


@dataclass(frozen=True)
class Discriminant(Prototypes):
    """Group c is the photos of the model's own class c. The lessons of each class follow.

    Attributes:
        known: The threshold of "unknown" for each of `SHARES`, or empty.
        bands: For each class, the widest margin by which its lessons lost one of their own photos
            or won another class's. A smaller lead than this is not trusted.
        truths: Each photo's class.
        guesses: The class that each photo gets when it is left out, or -1.
        contradicts: Whether each photo, left out, is typical of another class.
    """

    centre: np.ndarray
    inverse_temperature: np.ndarray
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
            logits = self.inverse_temperature * (taught - taught.max())
            return logits, distance, self._in_a_band(taught, taught)
        leads, top = self.inverse_temperature * (taught - best[:count].max()), own.max()
        if np.isinf(best[own.argmax()]) and distance > self.threshold(DEFAULT_KNOWN_SHARE):
            leads = -np.abs(leads)  # Nothing is near, and the network's class has no photos.
        anchors = np.where(leads > 0, max(top, 0), min(top, 0)) if task is SIGMOID else top
        logits, by_class = anchors + leads, taught.copy()
        logits[:count] = np.maximum(logits[:count], own)
        by_class[:count] = np.maximum(taught[:count], best[:count])
        has_photos = np.isfinite(by_class[logits.argmax()])
        return logits, distance if has_photos else None, self._in_a_band(taught, by_class)

    def expects(self, features: np.ndarray, index: int, own_classes: int) -> bool:
        """Whether a photo is nearest to the class of this index, and is not unknown."""
        row = unit(features).astype(np.float32) - self.centre
        nearest = self.scores(row).argmax()
        in_class = self.groups[nearest] in (index, own_classes + index)
        return bool(
            in_class and self.distances(row, nearest) <= self.threshold(DEFAULT_KNOWN_SHARE)
        )

    def threshold(self, known_share: float, factors: tuple[float, ...] = ()) -> float:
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
        bands = np.maximum(self.bands, _CLOSE_CALL / self.inverse_temperature)
        return bool((np.abs(taught - others) < bands).any())


@dataclass(frozen=True)
class Figures:
    """What cross-validation found of the model, and of the frozen network before it.

    Attributes:
        large_inverse_temperature: The model's, or 0 if it could not be told.
        top: The best logit of each of the network's answers. With a sigmoid, the model's usual one.
        cascades: A row for each, the cheapest first: its threshold, its share of second passes,
            its agreement with the model, and its top-1 on the lessons or NaN.
        target: The agreement that the default cascade must reach.
        loss: The network's mean divergence from the model.
        judged, tests: The numbers of photos behind the agreement, and behind top-1.
    """

    large_inverse_temperature: np.ndarray
    small_inverse_temperature: np.ndarray
    large_thresholds: np.ndarray
    small_thresholds: np.ndarray
    top: np.ndarray
    cascades: np.ndarray
    target: np.ndarray
    loss: np.ndarray
    judged: np.ndarray
    tests: np.ndarray


@dataclass(frozen=True)
class SmallDiscriminant(Discriminant, Figures):
    """That of a frozen network, which has no classes of its own. Group c is class c.

    Each centred feature is multiplied by its `scale`.
    """

    scale: np.ndarray

    def answer(
        self, features: np.ndarray, own: np.ndarray | None, task: Task
    ) -> tuple[np.ndarray, float | None, bool]:
        row = (unit(features).astype(np.float32) - self.centre) * self.scale
        scores = self.scores(row)
        best = np.full(len(self.bands), scores.min())
        np.maximum.at(best, self.groups, scores)
        logits = self.inverse_temperature * (best - best.max()) + self.top
        return logits.astype(np.float32), float(self.distances(row, scores.argmax())), False


def thresholds_of(distances: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """For each of `SHARES`, from these distances of known photos. Empty if they are too few."""
    if (count := len(distances)) < ENOUGH_PHOTOS:
        return np.empty(0)
    # A further photo falls under the k-th of n with a chance of k / (n + 1). Beyond the last, the
    # tail is taken to be exponential.
    beyond = np.log((1 / (count + 1) / (1 - SHARES).clip(1e-3)).clip(1))
    order = np.argsort(distances)
    shares = np.ones(count) if weights is None else weights[order] * count / weights.sum()
    ranks = (shares.cumsum() + (1 - shares) / 2) / (count + 1)
    thresholds = np.interp(SHARES, ranks, distances[order]) + beyond * distances.std()
    return thresholds.clip(_LEAST_THRESHOLD)


def reach(counts: np.ndarray, noise: float) -> np.ndarray:
    return (np.minimum(1 / counts, _MOST_REACH) * noise / 2).astype(np.float32)


def group_means(rows: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The groups in order, and the count and the mean of each."""
    found, counts = np.unique(groups, return_counts=True)
    members = np.split(np.argsort(groups, kind="stable"), counts.cumsum()[:-1])
    return found, counts, np.array([rows[each].mean(axis=0) for each in members])


def covariance(rows: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, float]:
    """That within the groups, plus a ridge of its mean variance, and that ridge."""
    found, _, means = group_means(rows, groups)
    residuals = rows - means[np.searchsorted(found, groups)]
    within = (residuals.T @ residuals).astype(np.float64) / (freedom := len(rows) - len(found) + 1)
    # The spread of all photos counts as one more, since each class may have a single one.
    variance = within.diagonal().mean() + float(rows.var(axis=0).mean()) / freedom
    ridge = variance + 1e-7 / len(within)  # The least is float16's rounding.
    within[np.diag_indices_from(within)] += ridge
    return within, ridge


def _products(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    # For one frame, a matrix product would wake BLAS's threads, to spin against the runtime's.
    return np.vecdot(others, rows) if rows.ndim == 1 else rows @ others.T

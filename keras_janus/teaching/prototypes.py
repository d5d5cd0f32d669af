"""Means of features, under the one covariance that all classes share."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

# The mean of n photos is off by 1/n of a photo's squared distance, which its score gets back.
# A single photo gets only this share, or it would take too many frames from its neighbours.
_MOST_REACH = 0.7
_ALONE_COUNTS_AS = 5  # One that stands for itself, and not for a class, reaches less far.
# Light, pose and background vary in directions that tell no classes apart. In the distance that
# decides "unknown", those count this much.
_OTHER_DIRECTIONS = 0.04
# Other photos lie 1 + 1/n times as far from the mean of n as from the true one. From a single photo
# they lie farther yet, since its own accidents pass for a direction that tells classes apart.
_SINGLE_SPREAD = 3
_ROWS_AT_ONCE = 2048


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
    def of(rows: np.ndarray, groups: np.ndarray, inverse: np.ndarray, ridge: float) -> "Prototypes":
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

    def plus(self, rows: np.ndarray, groups: np.ndarray, inverse: np.ndarray) -> Self:
        """With a prototype at each of these photos, for those that are much like it."""
        counts = np.full(len(rows), _ALONE_COUNTS_AS)
        more = {"groups": groups, "counts": counts, "means": rows, "kernel": rows @ inverse}
        return replace(self, **{k: np.concatenate([getattr(self, k), x]) for k, x in more.items()})

    def reaching(self, noise: float) -> Self:
        """With a bias that makes up for few photos. `noise` is a photo's squared distance.

        None reaches as far as another group's prototype, so each wins at its own place.
        """
        own, room = np.vecdot(self.kernel, self.means), []
        for start in range(0, len(own), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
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
        return squares / np.where(counts == 1, _SINGLE_SPREAD, 1 + 1 / counts)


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

"""How photos fare under prototypes that were fitted without them."""

from typing import NamedTuple

import numpy as np

from keras_janus.teaching.prototypes import Prototypes, covariance, reach

_FOLDS, _RIVALS, _MOST_SCALED = 8, 12, 1000


class Trials(NamedTuple):
    """For each photo: the best other group or -1, its own group's lead, and a distance.

    The lead is minus infinity if the group has no other photo. The distance is to the winner.
    """

    rivals: np.ndarray
    leads: np.ndarray
    distances: np.ndarray


def trials(found: Prototypes, rows: np.ndarray, groups: np.ndarray, scores: np.ndarray) -> Trials:
    """Of `rows`, whose `scores` these are."""
    own = found.groups == groups[:, None]
    others = np.where(own, -np.inf, scores)
    best = scores.max(axis=1, where=own, initial=-np.inf)
    rivals = np.where(np.isfinite(others.max(axis=1)), found.groups[others.argmax(axis=1)], -1)
    leads = np.subtract(best, others.max(axis=1), out=best.copy(), where=np.isfinite(best))
    return Trials(rivals, leads, found.distances(rows, scores.argmax(axis=1)))


def in_folds(rows: np.ndarray, groups: np.ndarray) -> tuple[Trials, float, float]:
    """Also gives a photo's mean squared distance from its group's true mean, and `_gain`.

    Neighbours in a group are left out together, since they are often from one sitting.
    """
    result = Trials(np.full(len(rows), -1), *np.full((2, len(rows)), [[-np.inf], [np.inf]]))
    folds, squares = _folds(groups), list[float]()
    gaps = [np.empty((0, _RIVALS))]
    for fold in np.unique(folds) if folds.any() else ():
        out, within = folds == fold, covariance(rows[folds != fold], groups[folds != fold])
        inverse = np.linalg.inv(within[0]).astype(np.float32)
        found = Prototypes.of(rows[~out], groups[~out], inverse, within[1])
        tried = out & np.isin(groups, found.groups)
        places = np.searchsorted(found.groups, groups[tried])
        offsets = rows[tried] - found.means[places]
        squares += (np.vecdot(offsets @ inverse, offsets) / (1 + 1 / found.counts[places])).tolist()
        found = found.reaching(float(np.mean(squares or 0)))
        scores = found.scores(rows[out])
        gaps.append(_gaps(scores[tried[out]], places))
        outcome = trials(found, rows[out], groups[out], scores)
        for column, values in zip(result, outcome, strict=True):
            column[out] = values
    return result, float(np.mean(squares or 0)), _gain(np.concatenate(gaps))


def from_their_means(
    found: Prototypes, rows: np.ndarray, groups: np.ndarray, solved: np.ndarray, noise: float
) -> Trials:
    """For photos that are in the means but not in the covariance, which has `solved` them."""
    scores, places = found.scores(rows), np.searchsorted(found.groups, groups)
    counts, rest = found.counts[places], (found.counts[places] - 1).clip(1)
    squares = np.vecdot(solved - found.kernel[places], rows - found.means[places])
    without = (np.vecdot(solved, rows) - squares * (counts / rest) ** 2) / 2 + reach(rest, noise)
    scores[np.arange(len(rows)), places] = np.where(counts > 1, without, -np.inf)
    return trials(found, rows, groups, scores)


def _gaps(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How far the best other scores are above that at each row's place, the best first."""
    gaps = scores - scores[np.arange(len(scores)), places, None]
    gaps[np.arange(len(scores)), places] = -np.inf
    padded = np.pad(gaps, ((0, 0), (_RIVALS, 0)), constant_values=-np.inf)
    return np.sort(padded, axis=1)[:, : -_RIVALS - 1 : -1]


def _gain(gaps: np.ndarray) -> float:
    """The logits for a unit of score that give the least cross-entropy, or 0 if none can be told.

    As in Platt's scaling, a few photos are taken to be the rival's, so that the gain stays finite.
    """
    gaps = gaps[np.isfinite(gaps[:, 0])]
    if not gaps[:, 0].any():
        return 0.0
    gains = np.geomspace(0.3, 100, 40) / np.abs(gaps[:, 0]).mean()
    logits = gains[:, None, None] * gaps[:: len(gaps) // _MOST_SCALED + 1]
    losses = np.logaddexp.reduce(logits, axis=2, initial=0) - logits[..., 0] / (4 * len(gaps) + 80)
    return float(gains[losses.mean(axis=1).argmin()])


def _folds(groups: np.ndarray) -> np.ndarray:
    """Each group is cut into runs. Small ones start at different folds, so that folds are even."""
    folds = np.zeros(len(groups), int)
    for turn, group in enumerate(np.unique(groups)):
        members = np.flatnonzero(groups == group)
        folds[members] = (np.arange(len(members)) * _FOLDS // len(members) + turn) % _FOLDS
    return folds

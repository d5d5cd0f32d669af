"""Fitting a discriminant, quickly enough that a device can do so after each lesson."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    ENOUGH_PHOTOS,
    ROWS_AT_ONCE,
    SHARES,
    Discriminant,
    Prototypes,
    covariance,
    reach,
    thresholds_of,
)

_GROWTH = 20  # The slow part is redone when the photos have grown by one in so many.
_ENOUGH_HELD_OUT = 20
_FOLDS, _RIVALS, _MOST_SCALED = 8, 12, 1000
# Photos of another day lie farther than those that are left out, and the more so the more photos a
# class has, since those then have near twins. The factors for so many photos:
_OTHER_SESSIONS = (8, 32), (1.1, 1.3)
# In logits: what a lesson's class must lead by for that very photo, and what leaves no doubt.
_LEAST_LEAD, _CLEAR_LEAD = 0.5, 3.0
_THIN_BAND = 0.25  # Times the noise, for a class with too few photos to show its mistakes.


@dataclass(frozen=True)
class Examples:
    """Features at length 1, and their classes. The first `own_rows` are of the model's own classes.

    The others are lessons. `held_out` marks own rows that the network was not trained on.
    `corrections` are the places of rows that are too unusual to set a threshold of "unknown".
    """

    rows: np.ndarray
    classes: np.ndarray
    held_out: np.ndarray
    own_rows: int
    own_classes: int
    num_classes: int
    corrections: tuple[int, ...] = ()

    @property
    def groups(self) -> np.ndarray:
        return self.classes + self.own_classes * (np.arange(len(self.rows)) >= self.own_rows)

    def class_of(self, groups: np.ndarray) -> np.ndarray:
        return groups - self.own_classes * (groups >= self.own_classes)


class LeftOut(NamedTuple):
    """For each photo: the best other group or -1, its own group's lead, and a distance.

    The lead is minus infinity if the group has no other photo. The distance is to the winner.
    """

    rivals: np.ndarray
    leads: np.ndarray
    distances: np.ndarray


@dataclass(frozen=True)
class Basis:
    """The slow part of a fit: the first photos' inverse covariance, and how they fare `LeftOut`.

    `noise` is a photo's mean squared distance from its group's true mean.
    """

    digest: np.ndarray
    centre: np.ndarray
    inverse: np.ndarray
    ridge: np.ndarray
    noise: np.ndarray
    inverse_temperature: np.ndarray
    rivals: np.ndarray
    leads: np.ndarray
    distances: np.ndarray


def basis_of(examples: Examples, former: Basis | None = None) -> Basis:
    """The same with `former` as without, only sooner."""
    count = max(examples.own_rows, 1)
    while (more := count + max(count // _GROWTH, 1)) <= len(examples.rows):
        count = more
    stored = np.ascontiguousarray(examples.rows[:count])
    groups = examples.groups[:count].astype(np.int64)
    digest = np.array("".join(hashlib.sha256(x.data).hexdigest()[:16] for x in (stored, groups)))
    if former and former.digest == digest:
        return former
    rows = stored.astype(np.float32)
    rows -= (centre := rows.mean(axis=0))
    within, ridge = covariance(rows, groups)
    inverse = np.linalg.inv(within).astype(np.float32)
    left_out, noise, inverse_temperature = _cross_validate(rows, groups)
    return Basis(
        digest,
        centre,
        inverse,
        np.array(ridge),
        np.array(noise),
        np.array(inverse_temperature),
        *left_out,
    )


def fit(examples: Examples, basis: Basis) -> Discriminant:
    rows, groups, noise = examples.rows.astype(np.float32), examples.groups, float(basis.noise)
    rows -= basis.centre
    means = Prototypes.of(rows, groups, basis.inverse, float(basis.ridge)).reaching(noise)
    thresholds = _thresholds(examples, basis)
    usual = np.interp(DEFAULT_KNOWN_SHARE, SHARES, thresholds) if thresholds.size else np.inf

    # How each photo fares when it is left out, and when it is not.
    later = slice(len(basis.leads), None)
    rest = _out_of_their_means(
        means, rows[later], groups[later], rows[later] @ basis.inverse, noise
    )
    first = basis.rivals, basis.leads, basis.distances
    left_out = LeftOut(*map(np.concatenate, zip(first, rest, strict=True)))
    leads = _leads(means.scores(rows), np.searchsorted(means.groups, groups))
    inverse_temperature = _inverse_temperature(basis, leads)

    # A doubtful photo may have lost to a class that came after the basis.
    doubtful = (inverse_temperature * leads < _LEAST_LEAD) | (left_out.distances > usual)
    now = _compared(means, rows[doubtful], groups[doubtful], means.scores(rows[doubtful]))
    lost = now.leads < left_out.leads[doubtful].clip(max=0)
    for column, values in zip(left_out, now, strict=True):
        column[np.flatnonzero(doubtful)[lost]] = values[lost]

    # Each lesson must get its own label, and must not be unknown.
    weak, lessons = np.zeros(len(rows), bool), slice(examples.own_rows, None)
    weak[doubtful] = (inverse_temperature * now.leads < _LEAST_LEAD) | (now.distances > usual)
    prototypes = with_weak_lessons(
        means, rows[lessons], groups[lessons], weak[lessons], basis.inverse, noise
    )

    guesses = np.where(left_out.leads > 0, examples.classes, examples.class_of(left_out.rivals))
    typical = left_out.distances < (usual if thresholds.size else 0)
    clearly_lost = inverse_temperature * left_out.leads < -_CLEAR_LEAD
    return Discriminant(
        **vars(prototypes),
        centre=basis.centre,
        inverse_temperature=np.array(inverse_temperature, np.float32),
        known=thresholds,
        bands=_bands(examples, left_out, noise),
        truths=examples.classes,
        guesses=guesses,
        contradicts=typical & clearly_lost & (guesses != examples.classes),
    )


def _leads(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of each row's score at its place over the best other. It overwrites `scores`."""
    own = np.arange(len(scores)), places
    leads, scores[own] = scores[own], -np.inf
    return leads - scores.max(axis=1)


def with_weak_lessons(
    found: Prototypes,
    rows: np.ndarray,
    groups: np.ndarray,
    weak: np.ndarray,
    inverse: Any,
    noise: float,
) -> Prototypes:
    """Each `weak` lesson becomes a prototype itself, and so does any that those then take."""
    held = found.counts[np.searchsorted(found.groups, groups)] == 1
    while (weak := weak & ~held).any():
        found = found.plus(rows[weak], groups[weak], inverse).reaching(noise)
        held |= weak
        others = np.flatnonzero(~held)
        for part in np.array_split(others, len(others) // ROWS_AT_ONCE + 1):
            weak[part] = found.groups[found.scores(rows[part]).argmax(axis=1)] != groups[part]
    return found


def _thresholds(examples: Examples, basis: Basis) -> np.ndarray:
    """Photos that a network was trained on lie too close, so held-out ones are preferred."""
    count = len(basis.leads)
    tried = (basis.leads > -np.inf) & ~np.isin(np.arange(count), examples.corrections)
    if (fresh := tried & examples.held_out[:count]).sum() >= _ENOUGH_HELD_OUT:
        tried = fresh
    photos_a_class = len(examples.rows) / len(np.unique(examples.groups))
    return known_thresholds(basis.distances[tried], examples.classes[:count][tried], photos_a_class)


def known_thresholds(distances: np.ndarray, classes: np.ndarray, photos: float) -> np.ndarray:
    """From photos that were left out, where a class has so many `photos`. Classes weigh alike."""
    weights = 1 / np.bincount(classes)[classes]
    return np.interp(photos, *_OTHER_SESSIONS) * thresholds_of(distances, weights)


def _inverse_temperature(basis: Basis, leads: np.ndarray) -> float:
    """Where no photo could be left out, a lesson's usual lead is taken to be a clear one."""
    leads = leads[np.isfinite(leads) & (leads > 0)]
    guess = 2 * _CLEAR_LEAD / np.median(leads) if leads.size else 1
    return float(basis.inverse_temperature or guess)


def _bands(examples: Examples, left_out: LeftOut, noise: float) -> np.ndarray:
    """For each class, by how much its lessons lost their own photos, or won another class's."""
    groups, first = examples.groups, examples.own_classes
    counts = np.bincount(groups, minlength=first + examples.num_classes)
    bands = _THIN_BAND * noise * ((counts > 0) & (counts < ENOUGH_PHOTOS))
    wrong = np.isfinite(left_out.leads) & (left_out.leads < 0)
    wrong &= examples.class_of(left_out.rivals) != examples.classes
    for involved in (groups, left_out.rivals):
        np.maximum.at(bands, involved[wrong], -left_out.leads[wrong])
    return bands[first:]


def _compared(
    found: Prototypes, rows: np.ndarray, groups: np.ndarray, scores: np.ndarray
) -> LeftOut:
    """Of `rows`, whose `scores` these are."""
    own = found.groups == groups[:, None]
    others = np.where(own, -np.inf, scores)
    best = scores.max(axis=1, where=own, initial=-np.inf)
    rivals = np.where(np.isfinite(others.max(axis=1)), found.groups[others.argmax(axis=1)], -1)
    leads = np.subtract(best, others.max(axis=1), out=best.copy(), where=np.isfinite(best))
    return LeftOut(rivals, leads, found.distances(rows, scores.argmax(axis=1)))


def _cross_validate(rows: np.ndarray, groups: np.ndarray) -> tuple[LeftOut, float, float]:
    """Also gives the `noise` and the `inverse_temperature` of a `Basis`.

    Neighbours in a group are left out together, since they are often from one capture session.
    """
    result = LeftOut(np.full(len(rows), -1), *np.full((2, len(rows)), [[-np.inf], [np.inf]]))
    folds, squares = folds_of(groups, _FOLDS), list[float]()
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
        outcome = _compared(found, rows[out], groups[out], scores)
        for column, values in zip(result, outcome, strict=True):
            column[out] = values
    return result, float(np.mean(squares or 0)), _least_loss(np.concatenate(gaps))


def _out_of_their_means(
    found: Prototypes, rows: np.ndarray, groups: np.ndarray, solved: np.ndarray, noise: float
) -> LeftOut:
    """For photos that are in the means but not in the covariance, which has `solved` them."""
    scores, places = found.scores(rows), np.searchsorted(found.groups, groups)
    counts, rest = found.counts[places], (found.counts[places] - 1).clip(1)
    squares = np.vecdot(solved - found.kernel[places], rows - found.means[places])
    without = (np.vecdot(solved, rows) - squares * (counts / rest) ** 2) / 2 + reach(rest, noise)
    scores[np.arange(len(rows)), places] = np.where(counts > 1, without, -np.inf)
    return _compared(found, rows, groups, scores)


def best_inverse_temperature(scores: np.ndarray, classes: np.ndarray) -> float:
    """For `scores` of photos that were left out, whose true `classes` these are. 0 if unknown."""
    return _least_loss(_gaps(scores, classes))


def _gaps(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How far the best other scores are above that at each row's place, the best first."""
    gaps = scores - scores[np.arange(len(scores)), places, None]
    gaps[np.arange(len(scores)), places] = -np.inf
    padded = np.pad(gaps, ((0, 0), (_RIVALS, 0)), constant_values=-np.inf)
    return np.sort(padded, axis=1)[:, : -_RIVALS - 1 : -1]


def _least_loss(gaps: np.ndarray) -> float:
    """The logits for a unit of score that give the least cross-entropy, or 0 if none can be told.

    As in Platt's scaling, a few photos are taken to be the rival's, so that it stays finite.
    """
    gaps = gaps[np.isfinite(gaps[:, 0])]
    if not gaps[:, 0].any():
        return 0.0
    candidates = np.geomspace(0.3, 100, 40) / np.abs(gaps[:, 0]).mean()
    logits = candidates[:, None, None] * gaps[:: len(gaps) // _MOST_SCALED + 1]
    losses = np.logaddexp.reduce(logits, axis=2, initial=0) - logits[..., 0] / (4 * len(gaps) + 80)
    return float(candidates[losses.mean(axis=1).argmin()])


def folds_of(groups: np.ndarray, count: int) -> np.ndarray:
    """Each group is cut into runs. Small ones start at different folds, so that folds are even."""
    folds = np.zeros(len(groups), int)
    for turn, group in enumerate(np.unique(groups)):
        members = np.flatnonzero(groups == group)
        folds[members] = (np.arange(len(members)) * count // len(members) + turn) % count
    return folds

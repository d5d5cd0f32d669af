"""Fitting a discriminant, quickly enough that a device can do so after each lesson."""

import hashlib
from dataclasses import dataclass

import numpy as np

from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    ENOUGH_PHOTOS,
    SHARES,
    Discriminant,
    limits_of,
)
from keras_janus.teaching.leaving_out import Trials, from_their_means, in_folds, trials
from keras_janus.teaching.prototypes import Prototypes, covariance

_GROWTH = 20  # The slow part is redone when the photos have grown by one in so many.
_ENOUGH_HELD_OUT = 20
# Photos of another day lie farther than those that are left out, and the more so the more photos a
# class has, since those then have near twins. The factors for so many photos:
_OTHER_SITTINGS = (8, 32), (1.1, 1.3)
# In logits: what a lesson's class must lead by for that very photo, and what leaves no doubt.
_LEAST_LEAD, _CLEAR_LEAD = 0.5, 3.0
_THIN_BAND = 0.25  # Times the noise, for a class with too few photos to show its mistakes.


@dataclass(frozen=True)
class Examples:
    """Features at length 1, and their classes. The first `own_rows` are of the model's own classes.

    The others are lessons. `held_out` marks own rows that the network was not trained on.
    """

    rows: np.ndarray
    classes: np.ndarray
    held_out: np.ndarray
    own_rows: int
    own_classes: int
    num_classes: int

    @property
    def groups(self) -> np.ndarray:
        return self.classes + self.own_classes * (np.arange(len(self.rows)) >= self.own_rows)

    def class_of(self, groups: np.ndarray) -> np.ndarray:
        return groups - self.own_classes * (groups >= self.own_classes)


@dataclass(frozen=True)
class Basis:
    """The slow part of a fit: the inverse covariance of the first photos, and their `Trials`."""

    digest: np.ndarray
    centre: np.ndarray
    inverse: np.ndarray
    ridge: np.ndarray
    noise: np.ndarray
    gain: np.ndarray
    rivals: np.ndarray
    leads: np.ndarray
    distances: np.ndarray


def basis_of(examples: Examples, former: Basis | None = None) -> Basis:
    """The same with `former` as without, only sooner."""
    count = max(examples.own_rows, 1)
    while (more := count + max(count // _GROWTH, 1)) <= len(examples.rows):
        count = more
    stored, groups = (
        np.ascontiguousarray(examples.rows[:count]),
        examples.groups[:count].astype(np.int64),
    )
    digest = np.array("".join(hashlib.sha256(x.data).hexdigest()[:16] for x in (stored, groups)))
    if former and former.digest == digest:
        return former
    rows = stored.astype(np.float32)
    rows -= (centre := rows.mean(axis=0))
    (within, ridge), (found, noise, gain) = covariance(rows, groups), in_folds(rows, groups)
    inverse = np.linalg.inv(within).astype(np.float32)
    return Basis(digest, centre, inverse, np.array(ridge), np.array(noise), np.array(gain), *found)


def fit(examples: Examples, basis: Basis) -> Discriminant:
    rows, groups, noise = examples.rows.astype(np.float32), examples.groups, float(basis.noise)
    rows -= basis.centre
    found = Prototypes.of(rows, groups, basis.inverse, float(basis.ridge))
    found, later = found.reaching(noise), slice(len(basis.leads), None)
    rest = from_their_means(found, rows[later], groups[later], rows[later] @ basis.inverse, noise)
    first = basis.rivals, basis.leads, basis.distances
    left_out = Trials(*map(np.concatenate, zip(first, rest, strict=True)))
    known, products = _limits(examples, basis), rows @ found.kernel.T
    limit = np.interp(DEFAULT_KNOWN_SHARE, SHARES, known) if known.size else np.inf
    leads = _leads(products + found.bias, np.searchsorted(found.groups, groups))
    gain = _gain(basis, leads)
    odd = np.flatnonzero((gain * leads < _LEAST_LEAD) | (left_out.distances > limit))
    now = trials(found, rows[odd], groups[odd], products[odd] + found.bias)
    taken = now.leads < left_out.leads[odd].clip(max=0)  # By a class that came after the basis.
    for column, values in zip(left_out, now, strict=True):
        column[odd[taken]] = values[taken]
    weak, own = np.zeros(len(rows), bool), examples.own_rows
    weak[odd] = (gain * now.leads < _LEAST_LEAD) | (now.distances > limit)
    found = _holding(found, rows[own:], groups[own:], products[own:], weak[own:], basis)
    guesses = np.where(left_out.leads > 0, examples.classes, examples.class_of(left_out.rivals))
    typical = left_out.distances < (limit if known.size else 0)
    clear = gain * left_out.leads < -_CLEAR_LEAD
    return Discriminant(
        **vars(found),
        centre=basis.centre,
        gain=np.array(gain, np.float32),
        known=known,
        bands=_bands(examples, left_out, noise),
        truths=examples.classes,
        guesses=guesses,
        contradicts=typical & clear & (guesses != examples.classes),
    )


def _leads(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of each row's score at its place over the best other. It overwrites `scores`."""
    own = np.arange(len(scores)), places
    leads, scores[own] = scores[own], -np.inf
    return leads - scores.max(axis=1)


def _holding(
    found: Prototypes,
    rows: np.ndarray,
    groups: np.ndarray,
    products: np.ndarray,
    weak: np.ndarray,
    basis: Basis,
) -> Prototypes:
    """Each `weak` lesson becomes a prototype itself, and so does any that those then take."""
    held = found.counts[np.searchsorted(found.groups, groups)] == 1
    while (weak := weak & ~held).any():
        found = found.plus(rows[weak], groups[weak], basis.inverse).reaching(float(basis.noise))
        products = np.hstack([products, rows @ found.kernel[products.shape[1] :].T])
        held, weak = held | weak, found.groups[(products + found.bias).argmax(axis=1)] != groups
    return found


def _limits(examples: Examples, basis: Basis) -> np.ndarray:
    """Photos that a network was trained on lie too close, so held-out ones are preferred."""
    tried = basis.leads > -np.inf
    if (fresh := tried & examples.held_out[: len(tried)]).sum() >= _ENOUGH_HELD_OUT:
        tried = fresh
    photos = len(examples.rows) / len(np.unique(examples.groups))
    return np.interp(photos, *_OTHER_SITTINGS) * limits_of(basis.distances[tried])


def _gain(basis: Basis, leads: np.ndarray) -> float:
    """Where no photo could be left out, a lesson's usual lead is taken to be a clear one."""
    leads = leads[np.isfinite(leads) & (leads > 0)]
    return float(basis.gain or (2 * _CLEAR_LEAD / np.median(leads) if leads.size else 1))


def _bands(examples: Examples, left_out: Trials, noise: float) -> np.ndarray:
    """For each class, by how much its lessons lost their own photos, or won another class's."""
    groups, first = examples.groups, examples.own_classes
    counts = np.bincount(groups, minlength=first + examples.num_classes)
    bands = _THIN_BAND * noise * ((counts > 0) & (counts < ENOUGH_PHOTOS))
    wrong = np.isfinite(left_out.leads) & (left_out.leads < 0)
    wrong &= examples.class_of(left_out.rivals) != examples.classes
    for involved in (groups, left_out.rivals):
        np.maximum.at(bands, involved[wrong], -left_out.leads[wrong])
    return bands[first:]

"""Labelling photos from a few labelled ones, by the features of two networks."""

import math
from typing import NamedTuple

import numpy as np

from keras_janus.teaching.discriminant import Prototypes, group_means

_MOST_IN_COVARIANCE = 1200  # The time of a fit grows with the square of this.
_SMALL_VOTE = 0.5  # Beside the model's, in the first labelling.
_ROUNDS, _RIDGE = 10, 0.5
_AT_ONCE = 800  # Unlabelled photos that correct each other. The time grows with the cube of this.
_LABEL_WORTH = 3  # A labelled photo counts as this many unlabelled ones.
# At 0 a frequent class draws in the photos of rare ones. At 1 all classes are made equally large,
# which breaks up the one that most of a camera's photos show.
_BALANCE = 0.25


class Precision:
    """The inverse of the covariance within classes, plus a ridge of its mean variance.

    There are fewer photos than features, so it is applied through the photos (Woodbury's identity).
    """

    __array_ufunc__ = None  # So that NumPy leaves `rows @ self` to this class.

    def __init__(self, rows: np.ndarray, labels: np.ndarray) -> None:
        found, _, means = group_means(rows, labels)
        taken = np.unique(np.linspace(0, len(rows) - 1, _MOST_IN_COVARIANCE).astype(int))
        self._residuals = rows[taken] - means[np.searchsorted(found, labels[taken])]
        freedom = (len(rows) - len(found) + 1) * len(taken) / len(rows)
        products = self._residuals @ self._residuals.T
        variance = (products.trace() + rows.var(axis=0).sum()) / freedom
        self.ridge = float(variance + 1e-7) / rows.shape[1]
        products[np.diag_indices_from(products)] += self.ridge * freedom
        self._inner = np.linalg.inv(products)

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return (rows - rows @ self._residuals.T @ self._inner @ self._residuals) / self.ridge


class Fit(NamedTuple):
    """A linear discriminant with one prototype a class."""

    prototypes: Prototypes
    precision: Precision

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray) -> "Fit":
        precision = Precision(rows, labels)
        return cls(Prototypes.of(rows, labels, precision, precision.ridge), precision)

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return self.prototypes.groups[self.prototypes.scores(rows).argmax(axis=1)]

    def answers(self, rows: np.ndarray, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Scores, in which a class without photos has the lowest, and distances."""
        scores = self.prototypes.scores(rows)
        dense = np.repeat(scores.min(axis=1, keepdims=True), num_classes, axis=1)
        dense[:, self.prototypes.groups] = scores
        return dense, self.prototypes.distances(rows, scores.argmax(axis=1))


def fit_to_all(
    large: np.ndarray, small: np.ndarray, labels: np.ndarray, labelled: np.ndarray
) -> tuple[Fit, np.ndarray]:
    """The model's fit to all the photos, and their labels by it. Only `labelled` ones' are read.

    Both networks label the others first, from the labelled photos. They make other mistakes, and
    where colour or texture tells the classes apart, the small one may even be the better.
    """
    fit = Fit.of(large[labelled], labels[labelled])
    if labelled.all():
        return fit, labels
    known, others = np.flatnonzero(labelled), np.flatnonzero(~labelled)
    advice = Fit.of(small[known], labels[known]).prototypes.scores(small[others])
    scores = _standard(fit.prototypes.scores(large[others])) + _SMALL_VOTE * _standard(advice)

    classes, guesses = fit.prototypes.groups, labels.copy()
    truths, parts = np.searchsorted(classes, labels[known]), math.ceil(len(others) / _AT_ONCE)
    for start in range(parts):
        part, first = others[start::parts], scores[start::parts]
        if len(part) > len(known):  # Or they have little to tell each other.
            both = np.concatenate([known, part])
            weights = left_out_weights(large[both]) + left_out_weights(small[both])
            first = _corrected(first, truths, weights[len(known) :])
        guesses[part] = classes[first.argmax(axis=1)]

    fit = Fit.of(large, guesses)
    return fit, np.where(labelled, labels, fit.labels(large))


def left_out_weights(rows: np.ndarray) -> np.ndarray:
    """Times any targets, what a ridge regression on all the other rows predicts for each."""
    centred = rows - rows.mean(axis=0)
    products = centred @ centred.T
    spread = products.trace() + 1e-7
    products += spread / len(rows)  # An intercept.
    products[np.diag_indices_from(products)] += _RIDGE * spread / rows.shape[1]
    inverse = np.linalg.inv(products)
    return np.eye(len(rows), dtype=np.float32) - inverse / inverse.diagonal()[:, None]


def _corrected(first: np.ndarray, truths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The `first` scores of unlabelled photos, after each has heard from all the other photos.

    A photo has no say in its own label. With more features than photos, a fit that had seen a wrong
    label would only repeat it.
    """
    prior = _LABEL_WORTH * len(truths) / len(first) * _standard(first)
    one_hot, scores = np.eye(first.shape[1], dtype=np.float32), first
    for _ in range(_ROUNDS):
        targets = one_hot[np.concatenate([truths, scores.argmax(axis=1)])]
        scores = prior + _standard(weights @ (targets / targets.sum(axis=0) ** _BALANCE))
    return scores


def _standard(scores: np.ndarray) -> np.ndarray:
    centred = scores - scores.mean(axis=1, keepdims=True)
    return centred / (centred.std() + 1e-30)

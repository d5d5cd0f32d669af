"""The last operators of a portable file, which turn a network's raw outputs into its answer.

With lessons, they compute what `Discriminant.answer` does. Every value here is one row, and a
condition is a 0 or a 1, since mobile accelerators have no booleans and no indexing.
"""

from dataclasses import dataclass

import numpy as np

from keras_janus.core.task import OutputKind
from keras_janus.export.graph import Function, Value, argument, concatenate, dense
from keras_janus.export.portable_graph import negative, repeated, unit_rows
from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    SINGLE_SPREAD,
    Discriminant,
    SmallDiscriminant,
)


@dataclass(frozen=True)
class TaughtHead:
    """One network's discriminant, and the `kind` of the scores that it gives.

    `own_classes` is the number of the model's own classes, whose logits stand beside the lessons.
    It is 0 for an embedding model and for a frozen network. A frame is unknown beyond `threshold`,
    if there is one.
    """

    discriminant: Discriminant
    kind: OutputKind
    own_classes: int
    threshold: float | None

    @property
    def precision(self) -> str | None:
        """That of its tables, whatever the network's. Scores are small differences of large sums,
        so it is never int8. A frozen network has thousands of features, and each correction adds
        two rows of them, which in float32 would soon outweigh the network.
        """
        return "float16" if isinstance(self.discriminant, SmallDiscriminant) else None


def answer_function(kind: OutputKind, num_outputs: int, head: TaughtHead | None) -> Function:
    """From those of a network's `logits` and `features` that it needs, to the file's outputs."""
    logits = argument(1, num_outputs)
    if head is None:
        answer = {"embedding": logits} if kind == "embedding" else {"scores": logits.apply(kind)}
        return Function({"logits": logits}, answer)
    if kind == "embedding":  # Its logits are its features.
        return Function({"logits": logits}, taught_outputs(head, logits, None))
    features = argument(1, len(head.discriminant.centre))
    own = {"logits": logits} if head.own_classes else {}
    return Function(
        {"features": features, **own}, taught_outputs(head, features, own.get("logits"))
    )


def taught_outputs(head: TaughtHead, features: Value, own: Value | None) -> dict[str, Value]:
    """`scores`, and with a threshold the `distance` to the nearest class."""
    fitted = head.discriminant
    row = unit_rows(features) - fitted.centre
    if isinstance(fitted, SmallDiscriminant):
        row *= fitted.scale
    gain = fitted.inverse_temperature  # In the weights, it keeps the products within float16.
    scores = _times(row, fitted.kernel.T * gain) + fitted.bias * gain
    scores -= scores.reduce("max", 1)
    distance = _distance(fitted, row, _first_maximum(scores))
    lessons = fitted.groups[:, None] == head.own_classes + np.arange(len(fitted.bands))
    if isinstance(fitted, SmallDiscriminant):
        logits = _best_of_each(scores, lessons) + fitted.top
    elif own is None:
        logits = _best_of_each(scores, lessons)
    else:
        logits, distance = _beside_own(head, scores, lessons, own, distance)
    outputs = {"scores": logits.apply(head.kind)}
    return outputs if head.threshold is None else outputs | {"distance": distance}


def _beside_own(
    head: TaughtHead, scores: Value, lessons: np.ndarray, own: Value, distance: Value
) -> tuple[Value, Value]:
    """A classifier's logits, and the distance, which is 0 if the answer's class has no photos."""
    fitted, count = head.discriminant, head.own_classes
    leads = _best_of_each(scores, lessons) - _best_of_each(scores, fitted.groups[:, None] < count)
    has_lessons = lessons.sum(axis=0) > 0
    has_own_photos = np.isin(np.arange(len(has_lessons)), fitted.groups[fitted.groups < count])
    if np.isfinite(usual := fitted.threshold(DEFAULT_KNOWN_SHARE)):
        # Where nothing is near and the network's class has no photos, no lesson leads.
        unseen = _of_best(own, ~has_own_photos[:count])
        leads -= leads.apply("relu") * (unseen * _positive(distance - usual) * 2)
    top = own.reduce("max", 1)
    if head.kind == "sigmoid":  # A class that leads is above one half, and any other below.
        logits = leads + _positive(leads) * top.apply("abs") - (top * -1).apply("relu")
    else:
        logits = leads + top
    raised = own + (logits.slice(0, count, axis=1) - own).apply("relu") * has_lessons[:count]
    new = [logits.slice(count, axis=1)] if len(has_lessons) > count else []
    logits = concatenate([raised, *new], axis=1) if new else raised
    return logits, distance * _of_best(logits, has_own_photos | has_lessons)


def _distance(fitted: Discriminant, row: Value, nearest: Value) -> Value:
    """As `Prototypes.distances`, to the prototype at which `nearest` has its 1."""
    offsets = row - _times(nearest, fitted.means)
    parts = concatenate([_times(offsets, fitted.projection.T), offsets * fitted.floor**0.5], axis=1)
    spreads = np.where(fitted.counts == 1, SINGLE_SPREAD, 1 + 1 / fitted.counts)
    return (parts * parts).reduce("sum", 1) / (nearest * spreads).reduce("sum", 1)


def _best_of_each(scores: Value, members: np.ndarray) -> Value:
    """For each column of `members`, the best score of its prototypes, or else the lowest of all."""
    table = repeated(scores.reshape(-1, 1), members.shape[1])
    above_lowest = table + (scores * -1).reduce("max", 1)
    return (table - above_lowest * ~members).reduce("max", 0)


def _of_best(logits: Value, conditions: np.ndarray) -> Value:
    """The condition of the class with the highest logit."""
    return (_first_maximum(logits) * conditions).reduce("sum", 1)


def _first_maximum(row: Value) -> Value:
    """1 at the place that `argmax` gives, and 0 elsewhere."""

    def maxima(values: Value) -> Value:
        return negative(values - values.reduce("max", 1)) + 1

    return maxima(maxima(row) * np.arange(row.shape[1], 0, -1))


def _positive(x: Value) -> Value:
    return negative(x * -1) * -1


def _times(row: Value, matrix: np.ndarray) -> Value:
    """`row @ matrix`. A matrix that float16 could not hold is stored smaller."""
    excess = max(1.0, float(np.abs(matrix).max()) / 2**15)
    product = dense(row, (matrix / excess).astype(np.float32), np.zeros(matrix.shape[1], "f4"))
    return product * excess if excess > 1 else product

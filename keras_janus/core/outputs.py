"""What a model's outputs mean, and how close two sets of them are.

The last axis holds one frame's outputs. A "softmax" model has one true class, a "sigmoid" model
answers yes or no for each output, and an "embedding" model gives a vector.
"""

from typing import Literal, get_args

import numpy as np

OutputKind = Literal["softmax", "sigmoid", "embedding"]
OUTPUT_KINDS: tuple[OutputKind, ...] = get_args(OutputKind)


def default_kind(num_classes: int | None) -> OutputKind:
    """The kind of a model that states none. A softmax over one logit would always be 1."""
    return "embedding" if not num_classes else "sigmoid" if num_classes == 1 else "softmax"


def scores(logits: np.ndarray, kind: OutputKind) -> np.ndarray:
    """A classifier's probabilities, in float64."""
    return np.exp(_log_scores(logits, kind))


def margin(logits: np.ndarray, kind: OutputKind) -> np.ndarray:
    """How far a classifier is from another answer: 0 for a tie, and at most 1."""
    ranked = np.sort(scores(logits, kind), axis=-1)
    if kind == "softmax":
        return ranked[..., -1] - ranked[..., -2]
    undecided = np.abs(2 * ranked - 1).min(axis=-1)
    if ranked.shape[-1] == 1:
        return undecided
    return np.minimum(undecided, 1 - ranked[..., -2] / ranked[..., -1].clip(1e-300))


def agreement(logits: np.ndarray, reference: np.ndarray, kind: OutputKind) -> np.ndarray:
    """For each frame, 1 where the answers are the same and else 0; for embeddings, their cosine.

    Sigmoid answers are the same if the best output is, and each is on the same side of one half.
    """
    if kind == "embedding":
        norms = np.linalg.norm(logits, axis=-1) * np.linalg.norm(reference, axis=-1)
        return ((logits * reference).sum(axis=-1) / np.maximum(norms, 1e-30)).clip(-1, 1)
    same = logits.argmax(axis=-1) == reference.argmax(axis=-1)
    if kind == "sigmoid":
        same &= ((logits > 0) == (reference > 0)).all(axis=-1)
    return same.astype(np.float64)


def agreement_name(kind: OutputKind) -> str:
    return "Cosine" if kind == "embedding" else "Agreement"


def figure(value: float | None, kind: OutputKind) -> str:
    """An agreement or an accuracy as tables show it, and a dash if it was not measured."""
    return "-" if value is None else format(value, ".3f" if kind == "embedding" else ".1%")


def divergence(logits: np.ndarray, reference: np.ndarray, kind: OutputKind) -> np.ndarray:
    """For each frame, the KL divergence from `reference`; for embeddings, the cosine distance."""
    if kind == "embedding":
        return 1 - agreement(logits, reference, kind)
    if kind == "sigmoid":  # Each output is a choice between itself and its opposite.
        logits, reference = (np.concatenate([x, -x], axis=-1) for x in (logits, reference))
    ours, theirs = _log_scores(logits, kind), _log_scores(reference, kind)
    return (np.exp(theirs) * (theirs - ours)).sum(axis=-1).clip(0)


def _log_scores(logits: np.ndarray, kind: OutputKind) -> np.ndarray:
    if kind == "embedding":
        raise ValueError("An embedding model has no classes, and so no scores")
    logits = np.asarray(logits, np.float64)
    if kind == "sigmoid":
        return -np.logaddexp(0, -logits)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

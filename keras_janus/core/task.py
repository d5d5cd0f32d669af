"""What a model's outputs mean, and how close two sets of them are.

The last axis holds one frame's outputs.
"""

import re
import unicodedata
from typing import Literal

import numpy as np

OutputKind = Literal["softmax", "sigmoid", "embedding"]


class Task:
    """One true class among several: a softmax. The other tasks change what differs for them."""

    kind: OutputKind = "softmax"
    has_classes = True
    measure, heading = "same answer", "Agreement"
    _format = ".1%"

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The probabilities, in float64."""
        return np.exp(self._log_scores(logits))

    def margin(self, logits: np.ndarray) -> np.ndarray:
        """How far the answer is from another: 0 for a tie, and at most 1."""
        if logits.shape[-1] == 1:  # The first class that an embedding model is taught.
            return np.ones(logits.shape[:-1])
        ranked = np.sort(logits, axis=-1)
        odds = np.exp(ranked - ranked[..., -1:], dtype=np.float64)
        return (1 - odds[..., -2]) / odds.sum(axis=-1)

    def agreement(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """For each frame, 1 where the answers are the same and else 0."""
        return (logits.argmax(axis=-1) == reference.argmax(axis=-1)).astype(np.float64)

    def loss(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """For each frame, the KL divergence from `reference`."""
        ours, theirs = self._log_scores(logits), self._log_scores(reference)
        return (np.exp(theirs) * (theirs - ours)).sum(axis=-1).clip(0)

    def to_average(self, logits: np.ndarray) -> np.ndarray:
        """Values of which a mean makes sense. `from_average` gives outputs again."""
        return self.scores(logits)

    def from_average(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean.clip(1e-300))

    def figure(self, value: float | None) -> str:
        """An agreement or an accuracy as tables show it, and a dash if it was not measured."""
        return "-" if value is None else format(value, self._format)

    def _log_scores(self, logits: np.ndarray) -> np.ndarray:
        shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class _Sigmoid(Task):
    """Yes or no for each output, which is thus a choice between itself and its opposite."""

    kind: OutputKind = "sigmoid"

    def margin(self, logits: np.ndarray) -> np.ndarray:
        ranked = np.sort(self.scores(logits), axis=-1)
        undecided = np.abs(2 * ranked - 1).min(axis=-1)
        if ranked.shape[-1] == 1:
            return undecided
        return np.minimum(undecided, 1 - ranked[..., -2] / ranked[..., -1].clip(1e-300))

    def agreement(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """The best output must be the same, and each on the same side of one half."""
        return super().agreement(logits, reference) * ((logits > 0) == (reference > 0)).all(axis=-1)

    def loss(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        return super().loss(*(np.concatenate([x, -x], axis=-1) for x in (logits, reference)))

    def to_average(self, logits: np.ndarray) -> np.ndarray:
        # The odds against are kept too, since 1 - p rounds to 0 for a confident output.
        return self.scores(np.stack([logits, -logits]))

    def from_average(self, mean: np.ndarray) -> np.ndarray:
        return np.subtract(*super().from_average(mean))

    def _log_scores(self, logits: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, -np.asarray(logits, np.float64))


class _Embedding(Task):
    """A vector. Two agree by their cosine."""

    kind: OutputKind = "embedding"
    has_classes = False
    measure, heading = "cosine", "Cosine"
    _format = ".3f"

    def agreement(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(logits, axis=-1) * np.linalg.norm(reference, axis=-1)
        return ((logits * reference).sum(axis=-1) / np.maximum(norms, 1e-30)).clip(-1, 1)

    def loss(self, logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
        return 1 - self.agreement(logits, reference)

    def to_average(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def from_average(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def _log_scores(self, logits: np.ndarray) -> np.ndarray:
        raise ValueError("An embedding model has no classes, and so no scores")


SOFTMAX, SIGMOID, EMBEDDING = Task(), _Sigmoid(), _Embedding()
TASKS = {task.kind: task for task in (SOFTMAX, SIGMOID, EMBEDDING)}


def default_kind(num_classes: int | None) -> OutputKind:
    """The kind of a model that states none. A softmax over one logit would always be 1."""
    return "embedding" if not num_classes else "sigmoid" if num_classes == 1 else "softmax"


def plain_name(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())

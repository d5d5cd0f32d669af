"""Steadying a stream's scores over time."""

import math

import numpy as np

from keras_janus.core.outputs import OutputKind, scores


class Smoother:
    """A weighted mean of all frames so far, in which a weight falls by e every `seconds`.

    It averages probabilities, not logits, so that one frame cannot outvote many by being extreme.
    """

    def __init__(self, seconds: float, kind: OutputKind) -> None:
        self._seconds, self._kind = seconds, kind
        self._mean = np.zeros(1)
        self._weight, self._last = 0.0, -math.inf

    def add(self, logits: np.ndarray, seconds: float) -> np.ndarray:
        """Takes a frame's outputs, and returns outputs whose scores are the mean."""
        if not np.isfinite(logits).all():  # It would stay in the mean for good.
            return logits
        self._weight = 1 + self._weight * math.exp((self._last - seconds) / self._seconds)
        self._last = seconds
        self._mean = self._mean + (self._values(logits) - self._mean) / self._weight
        if self._kind == "embedding":
            return self._mean.astype(logits.dtype)
        logs = np.log(self._mean.clip(1e-300))
        return (logs[0] - logs[1] if self._kind == "sigmoid" else logs).astype(logits.dtype)

    def _values(self, logits: np.ndarray) -> np.ndarray:
        if self._kind == "embedding":
            return logits
        # The odds against are kept too, since 1 - p rounds to 0 for a confident output.
        return scores(
            np.stack([logits, -logits]) if self._kind == "sigmoid" else logits, self._kind
        )

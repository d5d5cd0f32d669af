"""Steadying a stream's scores over time."""

import math

import numpy as np

from keras_janus.core.task import Task


class Smoother:
    """A weighted mean of all frames so far, in which a weight falls by e every `seconds`.

    It averages probabilities, not logits, so that one frame cannot outvote many by being extreme.
    """

    def __init__(self, seconds: float, task: Task) -> None:
        self._seconds, self._task = seconds, task
        self._mean = np.zeros(1)
        self._weight, self._last = 0.0, -math.inf

    def add(self, logits: np.ndarray, seconds: float) -> np.ndarray:
        """Takes a frame's outputs, and returns outputs whose scores are the mean."""
        if not np.isfinite(logits).all():  # It would stay in the mean for good.
            return logits
        self._weight = 1 + self._weight * math.exp((self._last - seconds) / self._seconds)
        self._last = seconds
        self._mean = self._mean + (self._task.to_average(logits) - self._mean) / self._weight
        return self._task.from_average(self._mean).astype(logits.dtype)

"""A classifier's head, fitted to fixed features in closed form."""

from typing import NamedTuple

import numpy as np

from keras_janus.core.quality import share_interval
from keras_janus.core.task import SOFTMAX

_SMOOTHING = 0.02  # The share of held-out labels that a head must expect to be wrong.
_TWO_SIDED_95 = 1.96


class Marks(NamedTuple):
    loss: float
    accuracy: float
    images: int

    def __str__(self) -> str:
        low, high = share_interval(self.accuracy, self.images, _TWO_SIDED_95)
        interval = f"{low:.1%} to {high:.1%} at 95%, from {self.images:.0f} images"
        return f"held-out accuracy {self.accuracy:.1%} ({interval}), loss {self.loss:.3f}"


def marks(logits: np.ndarray, targets: np.ndarray) -> Marks:
    """The mean cross-entropy, and top-1."""
    given = SOFTMAX.scores(logits)[np.arange(len(targets)), targets]
    right = logits.argmax(axis=1) == targets
    return Marks(-np.log(given.clip(1e-12)).mean(), right.mean(), len(targets))


def fit_linear(
    features: np.ndarray,
    targets: np.ndarray,
    held_features: np.ndarray,
    held_targets: np.ndarray,
    num_classes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and the bias of linear discriminant analysis.

    The held-out images set only how sure the head is.
    """
    centre = features.mean(axis=0, dtype=np.float32)
    residuals, counts = features - centre, np.bincount(targets, minlength=num_classes)
    floor = 1e-4 * float(residuals.var()) + 1e-12
    means = np.zeros((num_classes, features.shape[1]), np.float32)
    np.add.at(means, targets, residuals)
    means /= counts.clip(1)[:, None]
    residuals -= means[targets]
    covariance = (residuals.T @ residuals).astype(np.float64) / len(residuals)
    shrinkage = min(0.5 * len(centre) / len(targets), 1)  # Fewer images estimate it worse.
    covariance += np.eye(len(centre)) * (shrinkage * covariance.diagonal().mean() + floor)
    kernel = np.linalg.solve(covariance, means.T)
    bias = -np.sum((means / 2 + centre) * kernel.T, axis=1)
    # A class's count enters as a prior. Without an image, that rules it out.
    prior, logits = np.log(counts.clip(1e-9) / counts.max()), held_features @ kernel + bias

    def loss(gain: float) -> float:
        logs = np.log(SOFTMAX.scores(gain * logits + prior).clip(1e-300))
        own = logs[np.arange(len(logs)), held_targets]
        return -((1 - _SMOOTHING) * own.mean() + _SMOOTHING * logs[:, counts > 0].mean())

    gain = min(np.geomspace(0.1, 100, 60) / max(logits.std(axis=1).mean(), 1e-12), key=loss)
    return (gain * kernel).astype(np.float32), (gain * bias + prior).astype(np.float32)


def fit_ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression's kernel and bias. Its penalty is the features' total variance."""
    centre, mean = features.mean(axis=0), targets.mean(axis=0)
    residuals, wanted = features - centre, targets - mean
    wide = len(centre) > len(features)  # Then the smaller system is that of the images.
    gram = (residuals @ residuals.T if wide else residuals.T @ residuals).astype(np.float64)
    gram += np.eye(len(gram)) * (float(residuals.var(axis=0).sum()) + 1e-12)
    solved = np.linalg.solve(gram, wanted if wide else residuals.T @ wanted).astype(np.float32)
    kernel = residuals.T @ solved if wide else solved
    return kernel, mean - centre @ kernel

"""What a separate student's features are trained to give: the model's features, and its logits."""

from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_janus.core.saved_work import Arrays
from keras_janus.training.linear import fit_ridge
from keras_janus.vit.shapes import Tensor

_TEMPERATURE = 2
_ERROR_WEIGHT = 4  # A student that leans on the scores alone does worse on new photos.
_LENGTH = 3  # Of the scaled features. It sets how fast the heads learn, beside the backbone.


@dataclass(frozen=True)
class Answers:
    """For the photos of these `numbers`, the model's `features`, and a label or -1.

    `kernel` and `bias` are the model's head, and `seconds` is its time for one photo.
    """

    numbers: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    seconds: float

    def targets(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features and logits. A labelled photo's class changes places with the model's answer."""
        features, labels = self.features[places].astype(np.float32), self.labels[places]
        logits, rows = features @ self.kernel + self.bias, np.flatnonzero(labels >= 0)
        pairs = np.stack([labels[rows], logits[rows].argmax(axis=1)])
        logits[rows, pairs] = logits[rows, pairs[::-1]]
        return features, logits


def fit_heads(
    features: np.ndarray, answers: Answers, places: np.ndarray, kernel: np.ndarray, bias: np.ndarray
) -> Arrays:
    """Heads fitted to the student's `features` for the answers at `places`, and their scales.

    Its own head, `kernel` and `bias`, counts as far as it explains the model's logits.
    """
    (theirs, logits), own = answers.targets(places), features @ kernel + bias
    varying = own - own.mean(axis=0)
    gain = max(float(np.sum(varying * logits) / (np.sum(varying**2) + 1e-12)), 0)
    centre, spread = features.mean(axis=0), _spread(features) * features.shape[1] ** 0.5 / _LENGTH
    scaled = (features - centre) / spread
    projection, offset = fit_ridge(scaled, theirs)
    rest, rest_bias = fit_ridge(scaled, logits - gain * own)
    return {
        "width": np.array(theirs.shape[1]),
        "centre": centre,
        "spread": np.array(spread),
        "kernel": np.hstack([projection, rest + gain * spread * kernel]),
        "bias": np.hstack([offset, rest_bias + gain * (centre @ kernel + bias)]),
        "scale": np.repeat([_spread(theirs), _spread(logits)], [theirs.shape[1], logits.shape[1]]),
    }


class Heads:
    """One dense layer for both. It works in scaled units, so that one rate suits any two models."""

    def __init__(self, fitted: Arrays) -> None:
        self._width = int(fitted["width"])
        self._centre, self._spread, self._scale = (
            fitted[name].astype(np.float32) for name in ("centre", "spread", "scale")
        )
        starts = (fitted[name] / self._scale for name in ("kernel", "bias"))
        self.variables = [keras.Variable(start, dtype="float32") for start in starts]

    def loss(self, targets: Tensor, features: Tensor) -> Tensor:
        """The squared errors of both, plus the cross-entropy of softened class scores.

        That suits sigmoids too: SigLIP's scores are often all near 0, and their order counts.
        """
        (kernel, bias), scaled = self.variables, (features - self._centre) / self._spread
        outputs, wanted = ops.matmul(scaled, kernel) + bias, ops.concatenate(targets, axis=1)
        errors = ops.split(ops.square(outputs - wanted / self._scale), [self._width], axis=1)
        theirs, ours = (x[:, self._width :] / _TEMPERATURE for x in (wanted, outputs * self._scale))
        scores = ops.categorical_crossentropy(ops.softmax(theirs), ours, from_logits=True)
        return _ERROR_WEIGHT * sum(map(ops.mean, errors)) + ops.mean(scores)

    def classifier(self) -> list[np.ndarray]:
        """The kernel and the bias that give logits from the features as they come."""
        kernel, bias = ((x.numpy() * self._scale)[..., self._width :] for x in self.variables)
        return [kernel / self._spread, bias - self._centre @ kernel / self._spread]


def _spread(values: np.ndarray) -> float:
    """How much a column varies. Photos that are all alike must not make it nothing."""
    return float(np.sqrt(max(values.var(axis=0).mean(), 1e-4 * np.mean(values**2), 1e-12)))

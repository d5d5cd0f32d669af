"""A classifier's head: fitted in closed form, and made to give a bundle's classes."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import activations

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.quality import share_interval
from keras_janus.core.task import SOFTMAX
from keras_janus.datasets.samples import class_order
from keras_janus.export.networks import Model
from keras_janus.models.classifier import Classifier
from keras_janus.models.copying import Copier, in_float32
from keras_janus.models.parts import parts_of
from keras_janus.models.variants import altered, prune
from keras_janus.models.vit import ViT

logger = logging.getLogger("keras_janus")

_SMOOTHING = 0.02  # The share of held-out labels that a head must expect to be wrong.
_TWO_SIDED_95 = 1.96


class ValidationMetrics(NamedTuple):
    """The mean cross-entropy, and top-1."""

    loss: float
    accuracy: float
    images: int

    @classmethod
    def of(cls, logits: np.ndarray, targets: np.ndarray) -> "ValidationMetrics":
        given = SOFTMAX.scores(logits)[np.arange(len(targets)), targets]
        right = logits.argmax(axis=1) == targets
        return cls(-np.log(given.clip(1e-12)).mean(), right.mean(), len(targets))

    def __str__(self) -> str:
        low, high = share_interval(self.accuracy, self.images, _TWO_SIDED_95)
        interval = f"{low:.1%} to {high:.1%} at 95%, from {self.images:.0f} images"
        return f"held-out accuracy {self.accuracy:.1%} ({interval}), loss {self.loss:z.3f}"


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
    prior = np.log(counts.clip(1e-9) / counts.max())
    logits = held_features @ kernel + bias

    def loss(scale: float) -> float:
        """The smoothed cross-entropy at this inverse temperature."""
        logs = np.log(SOFTMAX.scores(scale * logits + prior).clip(1e-300))
        own = logs[np.arange(len(logs)), held_targets]
        return -((1 - _SMOOTHING) * own.mean() + _SMOOTHING * logs[:, counts > 0].mean())

    scale = min(np.geomspace(0.1, 100, 60) / max(logits.std(axis=1).mean(), 1e-12), key=loss)
    return (scale * kernel).astype(np.float32), (scale * bias + prior).astype(np.float32)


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


def under_new_head(source: Model, manifest: Manifest) -> Model:
    """A copy of `source` for the bundle's classes. Its head is its own for those, or else zero."""
    count, labels = manifest.num_outputs, list(manifest.labels) if manifest.labels else None
    task: dict[str, Any] = {"labels": labels, "output_kind": manifest.output_kind}
    model: Model
    if isinstance(source, ViT):
        exact = in_float32(source)
        model = altered(exact, num_classes=count, **task)
        own = head_of(exact).get_weights() if exact.num_classes else []
    else:
        copy = Copier().copy(source.model)
        copy.trainable = True
        head = replace(source, model=copy).head
        if source.output_kind != "embedding" and head and head.activation is activations.linear:
            features, own = head.input, head.get_weights()
        else:
            features, own = copy.outputs[0], [np.eye(source.num_outputs)]
        name = f"classifier_after_{len(copy.layers)}"  # No other layer may have it.
        logits = keras.layers.Dense(count, dtype="float32", name=name)(features)
        model = replace(source, model=keras.Model(copy.inputs[0], logits, name=copy.name), **task)
    weights = [np.zeros(weight.shape) for weight in head_of(model).weights]
    if source.output_kind != "embedding" and own[0].shape[-1] == count:
        with suppress(ValueError):  # It has as many classes, but others.
            order = class_order(source.labels, manifest.labels, count)
            weights[: len(own)] = [weight[..., order] for weight in own]
    head_of(model).set_weights(weights)
    return model


def head_of(model: Model) -> keras.layers.Dense:
    return model.head if isinstance(model, Classifier) else parts_of(model).head.classifier


def in_class_order(model: Model, manifest: Manifest) -> Model:
    """`model` with its outputs in the bundle's order. The model that was given does not change."""
    count = model.num_outputs if isinstance(model, Classifier) else model.num_classes or 0
    if count != manifest.num_outputs:
        raise ValueError(
            f"The network must have the bundle's {manifest.num_outputs} classes, or learn them "
            f"by `add --frozen` or `distill --student`. Received: {count} classes"
        )
    if model.output_kind != manifest.output_kind:
        raise ValueError(
            f"The network's scores must be the bundle's kind, {manifest.output_kind}. "
            f"Received: {model.output_kind}"
        )
    if not (model.labels and manifest.labels):
        logger.info("Not both have names for their classes, so these are matched by index")
    order = class_order(model.labels, manifest.labels, count)
    labels = list(manifest.labels) if manifest.labels else model.labels
    if order == sorted(order):
        return prune(in_float32(model)) if isinstance(model, ViT) else replace(model, labels=labels)
    if isinstance(model, ViT) or model.head:
        return under_new_head(model, manifest)
    logits = keras.ops.take(model.model.outputs[0], order, axis=-1)
    return replace(model, model=keras.Model(model.model.inputs[0], logits), labels=labels)

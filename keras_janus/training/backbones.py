"""Any pretrained network as a backbone to train, and under a new head afterwards."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cnn.classifier import Classifier, save_classifier
from keras_janus.datasets.labels import class_order
from keras_janus.export.networks import Model
from keras_janus.export.precision import in_float32
from keras_janus.export.whole import serialize_whole
from keras_janus.training.adapters import Adapted
from keras_janus.training.trainer import Trainable
from keras_janus.training.unfrozen import Unfrozen
from keras_janus.vit.ecosystem.tracing import sublayers
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of
from keras_janus.vit.shapes import Tensor
from keras_janus.vit.variants import altered


@dataclass(frozen=True)
class Backbone:
    """`features` gives what `model`'s `head` reads, from the variables of `trainable`.

    `settle` writes what was learned into `model`, once.
    """

    model: Model
    head: keras.layers.Dense
    trainable: Trainable
    features: Callable[..., Tensor]
    settle: Callable[[], None]

    @classmethod
    def of(cls, model: Model) -> "Backbone":
        """For what `under_new_head` gave."""
        if isinstance(model, ViT):
            adapted = Adapted([model], features=True)
            return cls(model, _head(model), adapted, adapted.models[0], adapted.fold)
        unfrozen = Unfrozen(model.backbone)
        return cls(model, _head(model), unfrozen, unfrozen, lambda: None)


def under_new_head(source: Model, manifest: Manifest) -> Model:
    """A copy of `source` for the bundle's classes. Its head is its own for those, or else zero."""
    count, labels = manifest.num_outputs, list(manifest.labels) if manifest.labels else None
    task: dict[str, Any] = {"labels": labels, "output_kind": manifest.output_kind}
    model: Model
    if isinstance(source, ViT):
        model = altered(in_float32(source), num_classes=count, **task)
        own = _head(source).get_weights() if source.num_classes else []
    else:
        copy = _cloned(source.model)
        head = replace(source, model=copy).head
        if source.output_kind == "embedding" or not head or not _is_linear(head):
            features, own = copy.outputs[0], [np.eye(source.num_outputs)]
        else:
            features, own = head.input, head.get_weights()
        name = f"classifier_after_{len(copy.layers)}"  # No other layer may have it.
        logits = keras.layers.Dense(count, dtype="float32", name=name)(features)
        model = replace(source, model=keras.Model(copy.inputs[0], logits, name=copy.name), **task)
    weights = [np.zeros(weight.shape) for weight in _head(model).weights]
    if source.output_kind != "embedding" and own[0].shape[-1] == count:
        with suppress(ValueError):  # It has as many classes, but others.
            order = class_order(source.labels, manifest.labels, count)
            weights[: len(own)] = [weight[..., order] for weight in own]
    _head(model).set_weights(weights)
    return model


def check_storable(model: Model) -> None:
    """Raises what storing it would, so that no training is spent on it."""
    if isinstance(model, Classifier):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_classifier(model, Path(folder, "student.keras"))
        serialize_whole(model, None)


def _cloned(model: keras.Model) -> keras.Model:
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    copy.trainable = True
    for layer in sublayers(copy):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.
    return copy


def _head(model: Model) -> keras.layers.Dense:
    return model.head if isinstance(model, Classifier) else parts_of(model).head.classifier


def _is_linear(layer: keras.layers.Dense) -> bool:
    return layer.activation is keras.activations.linear

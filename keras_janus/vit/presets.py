"""Building a ViT from a checkpoint."""

import difflib
import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import keras

from keras_janus.checkpoints.pretrained import HEAD_ARGUMENTS, read_pretrained
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.core.config import FIELDS
from keras_janus.vit.parts import assign, named_weights, parts_of
from keras_janus.vit.prompts import Prompts, ZeroShot

Model = TypeVar("Model", bound=keras.Model)

_OTHERS = ("preprocessing", "schedule", "output_kind", "dtype", "name", "trainable")
ARGUMENTS = (*FIELDS, "labels", *_OTHERS)
# Arguments of transformers' `from_pretrained`, and ours for the same purpose.
_MEANT = {
    "num_labels": "num_classes",
    "id2label": "labels",
    "problem_type": "output_kind",
    "use_auth_token": "token",
}


def load_preset(
    model_class: type[Model],
    preset: str | os.PathLike[str],
    hub: dict[str, Any],
    prompts: Prompts | None,
    overrides: dict[str, Any],
) -> Model:
    """The implementation of `ViT.from_preset`."""
    refuse_unknown("from_preset", overrides, (*ARGUMENTS, *hub, "prompts"))
    overrides = {k: v for k, v in overrides.items() if v is not None or k not in HEAD_ARGUMENTS}
    others = {name: overrides.pop(name) for name in _OTHERS if name in overrides}
    checkpoint = Checkpoint(preset, **hub)
    zero_shot = None if prompts is None else ZeroShot(checkpoint, prompts, overrides)
    if zero_shot:
        overrides |= {"labels": zero_shot.labels, "normalize_features": True}
    pretrained = read_pretrained(checkpoint, **overrides)
    if zero_shot:
        pretrained = zero_shot.completed(pretrained)

    others["preprocessing"] = pretrained.preprocessing.get_config() | (
        others.get("preprocessing") or {}
    )
    others["output_kind"] = others.get("output_kind") or pretrained.output_kind
    model = model_class(**pretrained.config.to_json(), labels=pretrained.labels, **others)
    weights, notes = named_weights(parts_of(model)), checkpoint.warnings
    if model.num_classes and "head/classifier/kernel" not in pretrained.weights:
        del weights["head/classifier/kernel"], weights["head/classifier/bias"]
        reset_classifier(model)
        notes.append(
            f"The classifier for {model.num_classes} classes is new and randomly initialised: "
            f"train the model before using it. All other weights are from {checkpoint.name}."
        )
    elif model.labels and model.output_kind == pretrained.output_kind == "embedding":
        notes.append(
            f"{checkpoint.name} is a regression model, so its outputs are given as they are, as an "
            "embedding. Their cosine, by which levels are compared, does not see a change of scale."
        )
    assign(weights, pretrained.weights)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return model


def reset_classifier(model: keras.Model) -> None:
    """Gives the classifier small random weights, from which training starts gently."""
    layer = parts_of(model).head.classifier
    layer.kernel.assign(keras.initializers.TruncatedNormal(stddev=0.02)(layer.kernel.shape))
    layer.bias.assign(keras.ops.zeros(layer.bias.shape, layer.bias.dtype))


def refuse_unknown(function: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    """Raises for an argument that is not `known`, and suggests the one that was meant."""
    for name in sorted(set(given) - set(known)):
        close = difflib.get_close_matches(_MEANT.get(name, name), known, 1, 0.75)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        raise ValueError(f"`{function}` has no argument `{name}`.{hint}")

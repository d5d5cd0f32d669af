"""Building a ViT from a checkpoint, with its own classifier, a new one, or one from prompts."""

import difflib
import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import keras

from keras_janus.core.checks import frozen
from keras_janus.core.config import FIELDS, count_classes
from keras_janus.datasets.prompts import Prompts
from keras_janus.models import timm, transformers
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.parts import parts_of
from keras_janus.models.text import ZeroShot
from keras_janus.models.weights import Layout, load_weights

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
_READERS = dict.fromkeys(transformers.FAMILIES, transformers.read) | {"timm_wrapper": timm.read}
HEAD_ARGUMENTS = ("num_classes", "labels")
# The fields that may differ from the checkpoint's. The others decide which weights exist, or how
# they are read.
_FREE = {
    *("image_shape", "num_classes", "pooling", "proportional_attention", "activation"),
    *("layer_norm_epsilon", "head_norm_epsilon", "dropout_rate", "normalize_features"),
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
    if prompts is not None and (clash := sorted(overrides.keys() & {*HEAD_ARGUMENTS, "pooling"})):
        raise ValueError(
            "`prompts` decide the head; to name the classes, give them as {label: prompt}. "
            f"Received: prompts and {clash[0]}={overrides[clash[0]]!r}"
        )
    checkpoint = Checkpoint(preset, **hub)
    zero_shot = None if prompts is None else ZeroShot(checkpoint, prompts)
    if zero_shot:
        overrides |= {"labels": zero_shot.labels, "normalize_features": True}
    layout = describe(checkpoint, **overrides)
    others["preprocessing"] = layout.preprocessing.get_config() | (
        others.get("preprocessing") or {}
    )
    others["output_kind"] = others.get("output_kind") or (zero_shot or layout).output_kind
    model = model_class(**layout.config.to_json(), labels=layout.labels, **others)
    load_weights(checkpoint, layout, parts_of(model))
    if zero_shot:
        zero_shot.fill(parts_of(model).head.classifier)
    elif model.num_classes and not layout.classifiers:
        reset_classifier(model)
        warnings.warn(
            f"The classifier for {model.num_classes} classes is new and randomly initialised: "
            f"train the model before using it. All other weights are from {checkpoint.name}.",
            stacklevel=3,
        )
    elif model.labels and model.output_kind == layout.output_kind == "embedding":
        warnings.warn(
            f"{checkpoint.name} is a regression model, so its outputs are given as they are, as an "
            "embedding. The cosine by which levels are compared does not see a change of scale.",
            stacklevel=3,
        )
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


def describe(checkpoint: Checkpoint, **changes: Any) -> Layout:
    """The checkpoint's image model. `changes` are `labels`, and fields of its configuration."""
    config = checkpoint.config
    family = config.get("model_type", "timm_wrapper" if "architecture" in config else None)
    if not isinstance(family, str) or family not in _READERS:
        rule = (
            "it must be a ViT, DeiT, DINOv2, DINOv3, SigLIP, CLIP or VideoMAE from transformers, "
            "or a ViT from timm"
        )
        raise checkpoint.unsupported(rule, model_type=family)
    with checkpoint.parsing():
        layout = _READERS[family](checkpoint)

    if changes.keys() & HEAD_ARGUMENTS:
        labels = changes.pop("labels", None)
        changes["num_classes"] = count_classes(labels, changes.get("num_classes"))
        layout = layout.ignoring(*(f"{path}." for path in layout.classifiers))
        layout = layout.changed(classifiers=(), labels=labels, output_kind=None)
        if changes["num_classes"] and layout.new_pooling:
            changes.setdefault("pooling", layout.new_pooling)
    _check_changes(checkpoint, layout, {name: frozen(value) for name, value in changes.items()})
    if layout.config.pooling == "attention" != changes.get("pooling", "attention"):
        layout = layout.ignoring(layout.pool)
    layout = layout.changed(**changes)
    height, width = layout.config.image_shape[-3:-1]
    return layout.changed(preprocessing=layout.preprocessing.for_size((height, width)))


def _check_changes(checkpoint: Checkpoint, layout: Layout, changes: dict[str, Any]) -> None:
    fixed = set(FIELDS) - _FREE
    if layout.classifiers or layout.config.pre_logits_dim or changes.get("pooling") == "attention":
        fixed.add("pooling")
    for name in sorted(fixed & changes.keys()):
        if changes[name] != (own := getattr(layout.config, name)):
            value = changes[name]
            raise ValueError(
                f"The weights of {checkpoint.name} need {name}={own!r}. "
                f"Received: {name}={list(value) if isinstance(value, tuple) else value!r}"
            )
    own = layout.config.image_shape
    shape = changes.get("image_shape", own)
    if not isinstance(shape, tuple) or len(shape) != len(own) or shape[-1] != own[-1]:
        axes = ", ".join(("frames", "height", "width")[4 - len(own) :])
        raise ValueError(
            f"`image_shape` must be ({axes}, {own[-1]}) for {checkpoint.name}. "
            f"Received: image_shape={shape!r}"
        )

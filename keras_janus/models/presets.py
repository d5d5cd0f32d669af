"""Building a ViT from a checkpoint, with its own classifier, a new one, or one from prompts."""

import difflib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import keras

from keras_janus.core.checks import frozen
from keras_janus.core.config import FIELDS, count_classes
from keras_janus.datasets.prompts import Prompts
from keras_janus.models import timm, transformers
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.parts import assign, named_weights, parts_of
from keras_janus.models.text import ZeroShot
from keras_janus.models.weights import Layout, read_weights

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
_READERS = {
    "vit": transformers.read_vit,
    "deit": transformers.read_deit,
    "dinov2": transformers.read_dinov2,
    "dinov2_with_registers": transformers.read_dinov2,
    "dinov3_vit": transformers.read_dinov3,
    "siglip": transformers.read_siglip,
    "siglip_vision_model": transformers.read_siglip,
    "clip": transformers.read_clip,
    "clip_vision_model": transformers.read_clip,
    "videomae": transformers.read_videomae,
    "timm_wrapper": timm.read_vit,
}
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
    checkpoint = Checkpoint(preset, **hub)
    zero_shot = None if prompts is None else ZeroShot(checkpoint, prompts, overrides)
    if zero_shot:
        overrides |= {"labels": zero_shot.labels, "normalize_features": True}
    layout = describe(checkpoint, **overrides)
    arrays, output_kind = read_weights(checkpoint, layout), layout.output_kind
    if zero_shot:
        arrays |= zero_shot.classifier(layout.config)
        output_kind = zero_shot.output_kind

    given = others.get("preprocessing") or {}
    others["preprocessing"] = layout.preprocessing.get_config() | given
    others["output_kind"] = others.get("output_kind") or output_kind
    model = model_class(**layout.config.to_json(), labels=layout.labels, **others)
    weights, notes = named_weights(parts_of(model)), checkpoint.warnings
    if model.num_classes and "head/classifier/kernel" not in arrays:
        del weights["head/classifier/kernel"], weights["head/classifier/bias"]
        reset_classifier(model)
        notes.append(
            f"The classifier for {model.num_classes} classes is new and randomly initialised: "
            f"train the model before using it. All other weights are from {checkpoint.name}."
        )
    elif model.labels and model.output_kind == output_kind == "embedding":
        notes.append(
            f"{checkpoint.name} is a regression model, so its outputs are given as they are, as an "
            "embedding. Their cosine, by which levels are compared, does not see a change of scale."
        )
    assign(weights, arrays)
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
        dropped = (*layout.ignored, *(f"{path}." for path in layout.classifiers))
        layout = replace(layout, classifiers=(), ignored=dropped, labels=labels, output_kind=None)
        changes = (layout.new_head if changes["num_classes"] else {}) | changes
    _check_changes(checkpoint, layout, {name: frozen(value) for name, value in changes.items()})
    if layout.pool and changes.get("pooling", "attention") != "attention":
        layout = replace(layout, pool=None, ignored=(*layout.ignored, f"{layout.pool.path}."))
    layout = layout.configured(**changes)
    height, width = layout.config.image_shape[-3:-1]
    return replace(layout, preprocessing=layout.preprocessing.for_size((height, width)))


def _check_changes(checkpoint: Checkpoint, layout: Layout, changes: dict[str, Any]) -> None:
    fixed = set(FIELDS) - _FREE
    if layout.classifiers or layout.pre_logits or changes.get("pooling") == "attention":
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

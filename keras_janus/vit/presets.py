"""Building a ViT from a checkpoint."""

import os
import warnings
from typing import Any

import keras

from keras_janus.checkpoints import (
    timm_vit,
    transformers_deit,
    transformers_dinov2,
    transformers_videomae,
    transformers_vit,
)
from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.vit.model import ViT, parts_of
from keras_janus.vit.weights import load_backbone, load_classifier

_READERS = {
    "vit": transformers_vit.read,
    "deit": transformers_deit.read,
    "dinov2": transformers_dinov2.read,
    "videomae": transformers_videomae.read,
    "timm_wrapper": timm_vit.read,
}
# The arguments that decide which weights exist, or how they are cut into heads, with the value
# that a reader means by leaving one out.
_FIXED = {
    **dict.fromkeys(("patch_size", "num_layers", "num_heads", "hidden_dim", "mlp_dim")),
    "head_norm": None,
    "pre_logits_dim": None,
    "class_token": True,
    "distillation_token": False,
    "layer_scale": False,
    "tubelet_size": 1,
    "stem_filters": (),
}


def load_preset(
    model_class: type[ViT], preset: str | os.PathLike[str], overrides: dict[str, Any]
) -> ViT:
    """The implementation of `ViT.from_preset`."""
    checkpoint = Checkpoint(preset)
    reading = _read(checkpoint)
    heads = ("num_classes", "labels")
    overrides = {k: v for k, v in overrides.items() if v is not None or k not in heads}
    replaces_head = any(key in overrides for key in heads)
    _check_overrides(checkpoint, reading, overrides, replaces_head)

    arguments = dict(reading.arguments)
    if replaces_head:
        arguments |= dict.fromkeys(heads)
        if overrides.get("num_classes") != 0:
            arguments |= reading.new_head or {}
    arguments |= overrides
    height, width = arguments["image_shape"][-3:-1]
    recipe = reading.preprocessing.for_size((height, width)).get_config()
    arguments["preprocessing"] = recipe | (overrides.get("preprocessing") or {})
    model = model_class(**arguments)

    load_backbone(checkpoint, reading, model)
    dropped = tuple(f"{path}." for path in reading.classifiers) if replaces_head else ()
    if model.num_classes and not replaces_head:
        load_classifier(checkpoint, reading, model)
    checkpoint.check_all_taken(ignored=reading.ignored + dropped)
    if model.num_classes and replaces_head:
        kernel = parts_of(model).head.classifier.kernel
        kernel.assign(keras.initializers.TruncatedNormal(stddev=0.02)(kernel.shape))
        warnings.warn(
            f"The classifier for {model.num_classes} classes is new and randomly initialised: "
            f"train the model before using it. All other weights are from {checkpoint.name}.",
            stacklevel=3,
        )
    return model


def _read(checkpoint: Checkpoint) -> Reading:
    config = checkpoint.config
    family = config.get("model_type", "timm_wrapper" if "architecture" in config else None)
    if not isinstance(family, str) or family not in _READERS:
        rule = "it must be a ViT, DeiT, DINOv2 or VideoMAE from transformers, or a ViT from timm"
        raise checkpoint.unsupported(rule, model_type=family)
    try:
        return _READERS[family](checkpoint)
    except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"The config of {checkpoint.name} is malformed: {error!r}") from error


def _check_overrides(
    checkpoint: Checkpoint, reading: Reading, overrides: dict[str, Any], replaces_head: bool
) -> None:
    fixed = dict(_FIXED)
    if reading.classifiers and not replaces_head:
        fixed["pooling"] = "token"
    for key in fixed.keys() & overrides.keys():
        if overrides[key] != (own := reading.arguments.get(key, fixed[key])):
            raise ValueError(
                f"The weights of {checkpoint.name} need {key}={own!r}. "
                f"Received: {key}={overrides[key]!r}"
            )
    own = reading.arguments["image_shape"]
    shape = overrides.get("image_shape", own)
    sides = isinstance(shape, list | tuple) and all(side and side > 0 for side in shape)
    if not sides or len(shape) != len(own) or shape[-1] != own[-1]:
        axes = ", ".join(("frames", "height", "width")[4 - len(own) :])
        raise ValueError(
            f"`image_shape` must be ({axes}, {own[-1]}) for {checkpoint.name}. "
            f"Received: image_shape={shape!r}"
        )

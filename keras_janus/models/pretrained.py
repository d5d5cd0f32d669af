"""Choosing a checkpoint's reader, and applying the user's changes to what it finds."""

from dataclasses import replace
from typing import Any

from keras_janus.core.checks import frozen
from keras_janus.core.config import FIELDS, count_classes
from keras_janus.models import timm, transformers
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.weights import Layout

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

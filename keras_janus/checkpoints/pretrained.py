"""A checkpoint as a configuration and arrays, with the user's changes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_janus.checkpoints import (
    timm_vit,
    transformers_clip,
    transformers_deit,
    transformers_dinov2,
    transformers_dinov3,
    transformers_videomae,
    transformers_vit,
)
from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.tensors import read_weights
from keras_janus.core.checks import frozen
from keras_janus.core.config import FIELDS, ViTConfig, count_classes
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing

_READERS = {
    "vit": transformers_vit.read,
    "deit": transformers_deit.read,
    "dinov2": transformers_dinov2.read,
    "dinov2_with_registers": transformers_dinov2.read,
    "dinov3_vit": transformers_dinov3.read,
    "siglip": transformers_clip.read_siglip,
    "siglip_vision_model": transformers_clip.read_siglip,
    "clip": transformers_clip.read_clip,
    "clip_vision_model": transformers_clip.read_clip,
    "videomae": transformers_videomae.read,
    "timm_wrapper": timm_vit.read,
}
HEAD_ARGUMENTS = ("num_classes", "labels")
# The fields that may differ from the checkpoint's. The others decide which weights exist, or how
# they are read.
_FREE = {
    *("image_shape", "num_classes", "pooling", "proportional_attention", "activation"),
    *("layer_norm_epsilon", "head_norm_epsilon", "dropout_rate", "normalize_features"),
}


@dataclass(frozen=True)
class Pretrained:
    """A model with no Keras in it. `weights` lacks the classifier if that is to be a new one."""

    config: ViTConfig
    weights: dict[str, np.ndarray]
    preprocessing: Preprocessing
    labels: list[str] | None
    output_kind: OutputKind | None


def read_pretrained(checkpoint: Checkpoint, **changes: Any) -> Pretrained:
    """Reads the image model. `changes` are `labels`, and fields of its configuration."""
    reading = describe(checkpoint)
    if changes.keys() & HEAD_ARGUMENTS:
        labels = changes.pop("labels", None)
        changes["num_classes"] = count_classes(labels, changes.get("num_classes"))
        dropped = (*reading.ignored, *(f"{path}." for path in reading.classifiers))
        reading = replace(reading, classifiers=(), ignored=dropped, labels=labels, output_kind=None)
        changes = (reading.new_head if changes["num_classes"] else {}) | changes
    _check_changes(checkpoint, reading, {name: frozen(value) for name, value in changes.items()})
    if reading.pool and changes.get("pooling", "attention") != "attention":
        reading = replace(reading, pool=None, ignored=(*reading.ignored, f"{reading.pool.path}."))
    reading = reading.configured(**changes)

    weights = read_weights(checkpoint, reading)
    checkpoint.check_all_taken(reading.ignored)
    height, width = reading.config.image_shape[-3:-1]
    preprocessing = reading.preprocessing.for_size((height, width))
    return Pretrained(reading.config, weights, preprocessing, reading.labels, reading.output_kind)


def describe(checkpoint: Checkpoint) -> Reading:
    """What the reader for the checkpoint's family makes of it."""
    config = checkpoint.config
    family = config.get("model_type", "timm_wrapper" if "architecture" in config else None)
    if not isinstance(family, str) or family not in _READERS:
        rule = (
            "it must be a ViT, DeiT, DINOv2, DINOv3, SigLIP, CLIP or VideoMAE from transformers, "
            "or a ViT from timm"
        )
        raise checkpoint.unsupported(rule, model_type=family)
    with checkpoint.parsing():
        return _READERS[family](checkpoint)


def _check_changes(checkpoint: Checkpoint, reading: Reading, changes: dict[str, Any]) -> None:
    fixed = set(FIELDS) - _FREE
    if reading.classifiers or reading.pre_logits or changes.get("pooling") == "attention":
        fixed.add("pooling")
    for name in sorted(fixed & changes.keys()):
        if changes[name] != (own := getattr(reading.config, name)):
            value = changes[name]
            raise ValueError(
                f"The weights of {checkpoint.name} need {name}={own!r}. "
                f"Received: {name}={list(value) if isinstance(value, tuple) else value!r}"
            )
    own = reading.config.image_shape
    shape = changes.get("image_shape", own)
    if not isinstance(shape, tuple) or len(shape) != len(own) or shape[-1] != own[-1]:
        axes = ", ".join(("frames", "height", "width")[4 - len(own) :])
        raise ValueError(
            f"`image_shape` must be ({axes}, {own[-1]}) for {checkpoint.name}. "
            f"Received: image_shape={shape!r}"
        )

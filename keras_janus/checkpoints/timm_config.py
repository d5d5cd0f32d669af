"""What a timm config says of any architecture: its classes' names and its preprocessing."""

import math
from typing import Any

from keras_janus.checkpoints.files import UnavailableError
from keras_janus.checkpoints.source import Checkpoint, per_channel
from keras_janus.checkpoints.timm_names import recipe_of
from keras_janus.media.preprocessing import Preprocessing

# timm keeps ImageNet's names in its own package. This config has them under the Apache licence.
IMAGENET_SOURCE, _IMAGENET_CLASSES = "google/vit-base-patch16-224", 1000


def imagenet_labels(checkpoint: Checkpoint, num_classes: int | None) -> list[str] | None:
    """ImageNet's names for a model with as many classes, which is how timm infers them."""
    if num_classes != _IMAGENET_CLASSES:
        return None
    try:
        names = Checkpoint(IMAGENET_SOURCE, **checkpoint.files.cache).config["id2label"]
    except UnavailableError as error:
        checkpoint.warnings.append(
            f"{checkpoint.name} will answer with numbers, for want of ImageNet's names: {error}"
        )
        return None
    return [names[str(index)] for index in range(num_classes)]


def own_labels(checkpoint: Checkpoint, num_classes: int | None) -> list[str] | None:
    def first(*keys: str) -> Any:  # The keys are each spelling that timm has had, newest first.
        places = checkpoint.config, recipe_of(checkpoint)
        return next((place[key] for place in places for key in keys if place.get(key)), None)

    names = first("label_names", "label_name", "labels")
    if not names or not num_classes:
        return None
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(num_classes)]
    if len(names) != num_classes:
        checkpoint.warnings.append(
            f"{checkpoint.name} names {len(names)} classes and has {num_classes}, so its names are "
            "left out. Set `model.labels` to give the right ones."
        )
        return None
    descriptions = first("label_descriptions", "display_name") or {}
    return [descriptions.get(name, name) for name in names]


def read_preprocessing(
    checkpoint: Checkpoint, size: tuple[int, int], channels: int
) -> Preprocessing:
    recipe = recipe_of(checkpoint)
    mode = recipe.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise checkpoint.unsupported("`crop_mode` must be 'center' or 'squash'", crop_mode=mode)
    height, width = (math.floor(side / (recipe.get("crop_pct") or 0.875)) for side in size)
    return Preprocessing(
        size=size,
        resize=(height, width) if mode == "squash" else min(height, width),
        interpolation=recipe.get("interpolation", "bicubic"),
        mean=per_channel(recipe.get("mean", (0.485, 0.456, 0.406)), channels),
        std=per_channel(recipe.get("std", (0.229, 0.224, 0.225)), channels),
        round_crop=True,
    )

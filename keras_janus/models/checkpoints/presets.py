"""Building a ViT from a checkpoint."""

import os
from typing import Any

from keras_janus.models.checkpoints import transformers_vit
from keras_janus.models.checkpoints.source import Checkpoint
from keras_janus.models.vit import ViT

_READERS = {"vit": transformers_vit}


def load_preset(
    model_class: type[ViT], preset: str | os.PathLike[str], overrides: dict[str, Any]
) -> ViT:
    """The implementation of `ViT.from_preset`."""
    checkpoint = Checkpoint(preset)
    family = checkpoint.config.get("model_type")
    if family not in _READERS:
        raise ValueError(
            f"{checkpoint.name} must be one of the architectures {sorted(_READERS)}. "
            f"Received: model_type={family!r}"
        )
    reader = _READERS[family]
    arguments = reader.read_arguments(checkpoint)
    size = tuple(overrides.get("image_shape", arguments["image_shape"])[-3:-1])
    if len(size) == 2:  # `ViT` rejects any other shape by name.
        arguments["preprocessing"] = arguments["preprocessing"].for_size(size)
    arguments["preprocessing"] = arguments["preprocessing"].get_config()
    model = model_class(**{**arguments, **overrides})
    reader.load_weights(checkpoint, model)
    checkpoint.check_all_taken()
    return model

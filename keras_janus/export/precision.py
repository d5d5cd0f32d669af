"""Exporting a model that was trained in mixed precision."""

from typing import Any

import keras


def in_float32(model: keras.Model) -> keras.Model:
    """Returns `model` if it computes in float32, and otherwise a copy that does."""
    if all(layer.compute_dtype == "float32" for layer in model.layers):
        return model
    copy = type(model).from_config(_with_float32(model.get_config()))
    copy.set_weights(model.get_weights())
    if record := getattr(model, "photo_record", None):
        copy.photo_record, copy._class_features = record, model._class_features
    return copy


def _with_float32(config: Any) -> Any:
    if isinstance(config, dict):
        return {k: "float32" if k == "dtype" else _with_float32(v) for k, v in config.items()}
    if isinstance(config, list | tuple):
        return type(config)(_with_float32(item) for item in config)
    return config

"""What a saved config says about a generated class, so that another process can rebuild it."""

from collections.abc import Mapping
from typing import Any

import keras

KEY = "lineage"
"""Where an optimizer's config holds the record."""

FORMAT_VERSION = 1
_BUILT_IN = "keras.optimizers."


def describe(base: type, class_name: str) -> dict[str, Any]:
    """Return the record saved for the class `class_name` that extends `base`."""
    if getattr(keras.optimizers, base.__name__, None) is base:
        base_name = _BUILT_IN + base.__name__
    else:
        base_name = keras.saving.get_registered_name(base)
    return {"format_version": FORMAT_VERSION, "base": base_name, "class_name": class_name}


def check_version(record: Mapping[str, Any]) -> None:
    """Refuse a record whose variables this release might lay out differently."""
    version = record.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This release of keras_janus reads accumulating optimizers of format version "
            f"{FORMAT_VERSION}; a later version needs an upgrade. "
            f"Received: format_version={version!r}"
        )


def find_base(record: Mapping[str, Any], custom_objects: Mapping[str, Any] | None) -> type:
    """Return the optimizer class that a record names. Nothing is imported on a file's word."""
    name = record["base"]
    if name.startswith(_BUILT_IN):
        base = getattr(keras.optimizers, name.removeprefix(_BUILT_IN), None)
    else:
        base = keras.saving.get_registered_object(name, custom_objects)
    if base is None:
        raise ValueError(
            "The base of a saved accumulating optimizer must be built into Keras, registered "
            "with `keras.saving.register_keras_serializable`, or given in `custom_objects`. "
            f"Received: base={name!r}"
        )
    return base

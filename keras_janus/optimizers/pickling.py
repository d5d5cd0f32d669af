"""Saving generated classes, which no module holds by name, and optimizers with their state.

Stored pickles name this module and `accumulation`, so neither may move.
"""

import copyreg
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_janus.optimizers.backend import eagerly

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


@functools.cache
def metaclass(parent: type, reduce: Callable[[type], Any]) -> type:
    """Return a metaclass whose classes are pickled as `reduce` says, and not by name."""
    meta = type("GeneratedClass", (parent,), {})
    copyreg.pickle(meta, reduce)
    return meta


class PickledState:
    """An unpickled optimizer's values, held until it is built and has variables for them.

    An optimizer is tied to the very variables that it was built for, and those are not pickled
    with it. Keras's own optimizers therefore lose their state.
    """

    def __init__(self, values: list[np.ndarray]) -> None:
        self.values = values

    def restore(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Give each variable that the optimizer has so far its value."""
        variables = optimizer.variables
        shapes = [value.shape for value in self.values]
        fits = not optimizer.built or [tuple(v.shape) for v in variables] == shapes
        with eagerly():
            if fits:
                for variable, value in zip(variables, self.values, strict=False):
                    variable.assign(value)
            else:
                optimizer.iterations.assign(0)
                warnings.warn(
                    f"The optimizer {optimizer.name!r} was pickled or copied with state for "
                    "variables of other shapes, so it starts afresh.",
                    stacklevel=2,
                )

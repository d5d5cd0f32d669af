"""Pickling generated classes, which no module holds by name, and optimizers with their state."""

import copyreg
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_janus.optimizers.tensors import eagerly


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

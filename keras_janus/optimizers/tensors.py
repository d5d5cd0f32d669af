"""The few tensor operations of accumulation that differ between back ends."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import keras
import numpy as np

Tensor: TypeAlias = Any
"""A tensor of the active back end."""


def dense(gradient: Tensor) -> Tensor:
    """Return a gradient as a dense tensor, with the rows of repeated ids added up."""
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        # `keras.ops.convert_to_tensor` lets these through, even with `sparse=False`.
        if isinstance(gradient, tf.IndexedSlices):
            return tf.convert_to_tensor(gradient)
    return keras.ops.convert_to_tensor(gradient, sparse=False)


def only_after(gradients: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Return a scope whose operations do not run unless the gradients could be computed.

    Keras 3.15's `fit` finds the end of a dataset by letting one more TensorFlow step fail. What
    does not depend on the data still runs in that step, and would count a batch that never was.
    """
    if keras.config.backend() != "tensorflow" or not keras.__version__.startswith("3.15."):
        return nullcontext()
    import tensorflow as tf

    return tf.control_dependencies([tf.group(*gradients)])


def eagerly() -> AbstractContextManager[Any]:
    """Return a scope whose operations run now and once, even while a step is being traced."""
    if keras.config.backend() != "tensorflow":
        return nullcontext()
    import tensorflow as tf

    return tf.init_scope()


def assign_where(condition: Tensor, variable: keras.Variable, value: Tensor) -> None:
    """Set a variable to `value` if the scalar `condition` holds, without a branch."""
    variable.assign(keras.ops.where(condition, value, keras.ops.convert_to_tensor(variable)))


def value_if_eager(variable: keras.Variable) -> np.ndarray | None:
    """Return a variable's value, or `None` while a step is being traced and it has none yet."""
    try:
        return keras.ops.convert_to_numpy(keras.ops.copy(variable))
    except (NotImplementedError, TypeError):  # from TensorFlow and from JAX
        return None

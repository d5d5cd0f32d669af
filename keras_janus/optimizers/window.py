"""The micro-batches seen since the last update, and what keeps them from equalling one batch."""

import gc
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_janus.optimizers.backend import Tensor, assign_where, value_if_eager

Gradients = dict[int, Tensor]
"""Dense gradients, each under the position of its variable in `Window.weights`."""


def is_statistic(weight: keras.Variable) -> bool:
    """Tell whether a weight's "gradient" is really its next value, as for float8 scales."""
    return getattr(weight, "overwrite_with_gradient", False)


def _fits(shape: Any, expected: Any) -> bool:
    if hasattr(shape, "is_compatible_with"):  # TensorFlow's shapes may be partly unknown
        return shape.is_compatible_with(expected)
    return shape == expected


class Window:
    """Gradient sums, kept in variables of the optimizer so that they are saved with it.

    Saved files identify these variables by their order, which is therefore part of the format.

    Attributes:
        weights: The model variables that the optimizer was built for.
        sums: One running sum a weight (a running maximum for float8 statistics).
        count: How many micro-batches the sums hold.
        received: For each weight, whether any of those micro-batches gave it a gradient.
    """

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]
    ) -> None:
        self.weights = list(weights)
        self.sums = [optimizer.add_variable_from_reference(w, "gradient_sum") for w in weights]
        self.count = optimizer.add_variable((), dtype="int", name="window_count")
        self.received = optimizer.add_variable(
            (len(self.weights),), dtype="bool", name="window_received"
        )
        self._last_positions: set[int] | None = None

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.sums, self.count, self.received]

    def check_shapes(self, gradients: Gradients) -> None:
        for position, gradient in gradients.items():
            shape = self.sums[position].shape
            if not _fits(gradient.shape, shape):  # the sum would broadcast it silently
                raise ValueError(
                    "A gradient must have the shape of its variable. "
                    f"Received: gradient.shape={gradient.shape}, variable.shape={shape}"
                )

    def add(self, gradients: Gradients) -> None:
        """Take in one micro-batch."""
        for position, gradient in gradients.items():
            total = self.sums[position]
            combine = ops.maximum if is_statistic(self.weights[position]) else ops.add
            total.assign(combine(total, ops.cast(gradient, total.dtype)))
        given = np.array([position in gradients for position in range(len(self.weights))])
        self.received.assign(ops.logical_or(self.received, given))
        self.count.assign_add(1)

    def positions_to_update(self, given: set[int]) -> set[int]:
        """Return the weights that this window has gradients for, `given` being the newest."""
        changed = self._last_positions is not None and given != self._last_positions
        self._last_positions = given
        if len(given) == len(self.weights) and not changed:
            return given
        received = value_if_eager(self.received)
        if received is not None:
            return set(np.flatnonzero(received).tolist())
        if changed:
            warnings.warn(
                "This compiled step has gradients for other variables than the step before it. "
                "A compiled step that closes a window updates only the variables it has "
                "gradients for, and drops the other sums. To mix such steps in one window, "
                "pass zeros instead of `None`.",
                stacklevel=2,
            )
        return given

    def means(self, positions: set[int]) -> Gradients:
        """Return the gradients that one batch of all the micro-batches would have given."""
        dtypes = {total.dtype for total in self.sums}
        counts = {dtype: ops.cast(self.count, dtype) for dtype in sorted(dtypes)}
        means = {}
        for position in sorted(positions):
            total = self.sums[position]
            if is_statistic(self.weights[position]):
                means[position] = ops.copy(total)
            else:
                means[position] = ops.divide(total, counts[total.dtype])
        return means

    def clear(self, condition: Tensor) -> None:
        """Empty the window if the scalar `condition` holds."""
        for variable in self.variables:
            assign_where(condition, variable, ops.zeros((), variable.dtype))


def warn_of_batch_normalization(weights: Sequence[keras.Variable]) -> bool:
    """Warn if any of the weights is a trainable `BatchNormalization`'s, and tell whether one is."""
    if not any(weight.name in ("gamma", "beta", "moving_mean") for weight in weights):
        return False
    given = set(map(id, weights))
    names = sorted(
        layer.name
        for layer in _instances(keras.layers.BatchNormalization)
        if layer.built and layer.trainable and given.intersection(map(id, layer.weights))
    )
    if names:
        warnings.warn(
            f"The model trains {len(names)} BatchNormalization layer(s), such as {names[0]!r}. "
            "They normalize each micro-batch by itself, so accumulation will not equal the large "
            "batch. Freeze them, or use GroupNormalization or LayerNormalization.",
            stacklevel=2,
        )
    return bool(names)


def _instances(cls: type) -> list[keras.Layer]:
    """Return the live instances of a layer class.

    An optimizer sees only variables, and a variable does not know its layer. Names cannot stand
    in: `LayerNormalization` has a `gamma` too, and a layer may be called anything.
    """
    classes = [cls]
    for each in classes:
        classes.extend(each.__subclasses__())
    holders = gc.get_referrers(*classes)
    # A constructor that raised leaves an instance with no attributes.
    return [holder for holder in holders if type(holder) in classes and hasattr(holder, "built")]

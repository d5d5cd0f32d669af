"""Gradient accumulation for any Keras optimizer, equal to training on the large batch."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_janus.core import checks
from keras_janus.optimizers import backend, pickling
from keras_janus.optimizers.backend import (
    OptimizerInternals,
    Tensor,
    assign_where,
    dense,
    only_after,
    value_if_eager,
)
from keras_janus.optimizers.window import (
    Gradients,
    Window,
    is_statistic,
    warn_of_batch_normalization,
)

_register = keras.saving.register_keras_serializable("keras_janus", "GradientAccumulation")
_WRAPPERS = (keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer)
_subclasses: dict[tuple[type, str], type["GradientAccumulation"]] = {}
_DOCSTRING = """`{base}` that updates once every `grad_accum_steps` batches (default 2).

A window that is still open when `fit` ends is applied then, unless `flush_after_fit=False`.

Example:
    >>> optimizer, weight = {name}(grad_accum_steps=4), keras.Variable([0.0])
    >>> for _ in range(8):
    ...     optimizer.apply([keras.ops.ones(1)], [weight])
    >>> int(optimizer.iterations.numpy())
    2
"""


class GradientAccumulation(OptimizerInternals):
    """The behaviour that `extend_with_gradient_accumulation` puts in front of a base optimizer.

    Every step runs the base's whole update on the window's mean gradient, and then keeps
    `where(window_is_full, new, old)` of every variable. Masking there, and not in `assign`, also
    covers the writes that bypass `assign`: weight decay, constraints, the moving average,
    `iterations`, and whatever a subclass writes directly.
    """

    _saved_class: ClassVar[dict[str, Any]]

    def __init__(
        self, *args: Any, grad_accum_steps: int = 2, flush_after_fit: bool = True, **kwargs: Any
    ) -> None:
        if not checks.is_integer(grad_accum_steps) or grad_accum_steps < 1:
            raise ValueError(
                "`grad_accum_steps` must be an integer of at least 1. "
                f"Received: grad_accum_steps={grad_accum_steps!r}"
            )
        kwargs.pop(pickling.KEY, None)  # so that `cls(**optimizer.get_config())` works
        super().__init__(*checks.plain(args), **checks.plain(kwargs))
        if self.gradient_accumulation_steps is not None:
            raise ValueError(
                "`grad_accum_steps` replaces Keras's `gradient_accumulation_steps`, which must "
                "be left unset. "
                f"Received: gradient_accumulation_steps={self.gradient_accumulation_steps!r}"
            )
        self._grad_accum_steps: int = int(grad_accum_steps)
        self._strategy: Any | None = backend.current_strategy()
        self._window: Window | None = None
        self.flush_after_fit = bool(flush_after_fit)
        self._pickled_state: pickling.PickledState | None = None
        self._has_warned: bool = False
        self._has_stepped: bool = False

    @property
    def grad_accum_steps(self) -> int:
        """How many micro-batches make one update. Fixed, since compiled steps capture it."""
        return self._grad_accum_steps

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        if self.grad_accum_steps > 1:
            self._window = Window(self, variables)
        if self._pickled_state is not None:
            self._pickled_state.restore(self)
            self._pickled_state = None

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable] | None = None
    ) -> None:
        """Add one micro-batch's gradients, and update the weights if that fills the window."""
        if all(grad is None for grad in grads) or (trainable_variables is None and not self.built):
            super().apply(grads, trainable_variables)  # does nothing, or raises Keras's own error
            return
        weights = self._built_weights() if trainable_variables is None else [*trainable_variables]
        if len(grads) != len(weights):
            raise ValueError(
                "There must be one gradient, or `None`, for each variable. "
                f"Received: len(grads)={len(grads)}, len(trainable_variables)={len(weights)}"
            )
        if not self.built:
            self.build(weights)
        positions = self._positions(weights)
        grads = self._dense_sums_over_replicas(grads, weights)
        window = self._window
        if window is None:
            super().apply(grads, weights)
            return

        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_batch_normalization(window.weights)
        given = {p: grad for p, grad in zip(positions, grads, strict=True) if grad is not None}
        window.check_shapes(given)
        step = backend.fused(
            lambda given: self._step(window, given, positions), window.weights, self._code()
        )
        with only_after(given.values()):
            step(given)

    def flush(self) -> None:
        """Update the weights now with the mean of a partly filled window, if there is one.

        Call it between steps, outside any compiled function. With several workers, each calls it.
        """
        window = self._window
        if window is None:
            return
        received = value_if_eager(window.received)
        if received is None:
            raise RuntimeError("`flush()` must be called outside `tf.function` and `jax.jit`.")
        positions = set(np.flatnonzero(received).tolist())

        def update_and_clear() -> None:
            self._update(window, window.means(positions))
            window.clear(True)

        if positions:
            backend.run_on_each_replica(self._strategy, update_and_clear)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """`fit` calls this last, but before callbacks restore the best weights or save a model."""
        # JAX's `fit` also comes here after an error, when the variables may have no values.
        window = self._window
        if self.flush_after_fit and window and value_if_eager(window.count):
            self.flush()
        # Until the first update the moving average is all zeros, and would wipe the model.
        if self.use_ema and value_if_eager(self.iterations) == 0:
            return
        super().finalize_variable_values(var_list)
        # JAX's next `fit` fails if a weight shares one buffer with its average.
        for weight in var_list if self.use_ema else ():
            weight.assign(ops.copy(weight))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "grad_accum_steps": self.grad_accum_steps,
            "flush_after_fit": self.flush_after_fit,
            pickling.KEY: dict(self._saved_class),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "GradientAccumulation":
        config = dict(config)
        record = config.pop(pickling.KEY, None)
        if record is not None:
            pickling.check_version(record)
        # A subclass's own `from_config` need not take `custom_objects`.
        extra = {"custom_objects": custom_objects} if custom_objects else {}
        if cls is not GradientAccumulation:
            return super().from_config(config, **extra)
        return _saved_class(record, custom_objects).from_config(config, **extra)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._pickled_state
        if self.built:
            state = pickling.PickledState([variable.numpy() for variable in self.variables])
        return type(self).from_config, (self.get_config(),), state

    def __setstate__(self, state: pickling.PickledState) -> None:
        state.restore(self)
        self._pickled_state = state

    def _warn_of_batch_normalization(self, weights: Sequence[keras.Variable]) -> None:
        if self.grad_accum_steps > 1 and not self._has_warned:
            self._has_warned = warn_of_batch_normalization(weights)

    def _code(self) -> list[Any]:
        """The classes and functions, other than this package's, that an update runs."""
        cls = type(self)
        base = cls.__bases__[-1] if cls in _subclasses.values() else cls
        return [base, *filter(callable, [self._learning_rate_source()])]

    def _step(self, window: Window, given: Gradients, positions: Sequence[int]) -> None:
        window.add(given)
        means = window.means(window.positions_to_update(set(given)))
        is_full = ops.greater_equal(window.count, self.grad_accum_steps)

        own = {id(variable) for variable in window.variables}
        state = [*window.weights, *(v for v in self.variables if id(v) not in own)]
        before = [ops.copy(variable) for variable in state]
        # The `None`s go along so that Keras warns about them as usual.
        self._update(window, dict.fromkeys(positions) | means)
        is_filling = ops.logical_not(is_full)
        for variable, old in zip(state, before, strict=True):
            assign_where(is_filling, variable, old)
        window.clear(is_full)

    def _update(self, window: Window, gradients: Gradients) -> None:
        super().apply(list(gradients.values()), [window.weights[p] for p in gradients])

    def _dense_sums_over_replicas(
        self, grads: Sequence[Tensor], weights: Sequence[keras.Variable]
    ) -> list[Tensor]:
        """Reduce before buffering, so that replicas hold equal sums and clip the whole gradient."""
        sums = [None if grad is None else dense(grad) for grad in grads]
        if backend.current_strategy() is not None:
            shared = [i for i, w in enumerate(weights) if not (sums[i] is None or is_statistic(w))]
            totals = self._sum_over_replicas(
                [sums[i] for i in shared], [weights[i] for i in shared]
            )
            for i, total in zip(shared, totals, strict=True):
                sums[i] = total
        return sums


def extend_with_gradient_accumulation(
    Base: type[keras.optimizers.Optimizer], name: str | None = None
) -> type[GradientAccumulation]:
    """Return a subclass of an optimizer that updates once every `grad_accum_steps` batches.

    k micro-batches of b examples then give the weights and optimizer state of one batch of k * b.
    `iterations`, learning-rate schedules and the moving average all count updates.

    Args:
        Base: An optimizer class, built in or your own.
        name: The new class's name. By default `"Accum"` and the name of `Base`.

    Returns:
        A class that takes the arguments of `Base`, `grad_accum_steps` (default 2), and
        `flush_after_fit=False`, which keeps the last window open for the next `fit`. Asking again
        for the same base and name gives the same class.

    Example:
        >>> AccumSGD = extend_with_gradient_accumulation(keras.optimizers.SGD)
        >>> optimizer = AccumSGD(learning_rate=1.0, grad_accum_steps=2)
        >>> weight = keras.Variable(0.0)
        >>> for gradient in (1.0, 3.0):
        ...     optimizer.apply([gradient], [weight])
        ...     print(weight.numpy())
        0.0
        -2.0
    """
    if not (isinstance(Base, type) and issubclass(Base, keras.optimizers.Optimizer)):
        raise TypeError(
            "`Base` must be an optimizer class, such as `keras.optimizers.Adam`, and not an "
            f"instance or a name. Received: Base={Base!r}"
        )
    if issubclass(Base, _WRAPPERS):
        raise ValueError(
            "`Base` must not be a wrapper of other optimizers: extend those, and pass them to "
            f"the wrapper. Received: Base={Base.__name__}"
        )
    if issubclass(Base, GradientAccumulation):
        raise ValueError(f"`Base` must not accumulate already. Received: Base={Base.__name__}")
    if name is None:
        name = f"Accum{Base.__name__}"
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"`name` must be a valid class name. Received: name={name!r}")
    if (Base, name) not in _subclasses:
        _subclasses[Base, name] = _new_subclass(Base, name)
    return _subclasses[Base, name]


def _new_subclass(base: type, name: str) -> type[GradientAccumulation]:
    members = {
        "__module__": __name__,
        "__doc__": _DOCSTRING.format(base=base.__name__, name=name),
        "_saved_class": pickling.describe(base, name),
    }
    subclass = pickling.metaclass(type(base), _reduce_class)(
        name, (GradientAccumulation, base), members
    )
    # All generated classes are saved under one name. It must lead back to the common parent,
    # which exists in every process and whose `from_config` generates the class again.
    _register(subclass)
    _register(GradientAccumulation)
    return subclass


def _reduce_class(cls: type) -> Any:
    """Pickle a generated class as the call that makes it, and a user's subclass of one by name."""
    arguments = cls.__bases__[-1], cls.__name__
    if _subclasses.get(arguments) is cls:
        return extend_with_gradient_accumulation, arguments
    return cls.__qualname__


def _saved_class(
    record: dict[str, Any], custom_objects: dict[str, Any] | None
) -> type[GradientAccumulation]:
    given = keras.saving.get_registered_object(record["class_name"], custom_objects)
    if isinstance(given, type) and issubclass(given, GradientAccumulation):
        return given
    base = pickling.find_base(record, custom_objects)
    return extend_with_gradient_accumulation(base, record["class_name"])


AccumAdam = extend_with_gradient_accumulation(keras.optimizers.Adam)
AccumAdamW = extend_with_gradient_accumulation(keras.optimizers.AdamW)

"""What accumulation needs of each back end, of `tf.distribute`, and of Keras's internals."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import keras
import numpy as np

_ON_TENSORFLOW = keras.config.backend() == "tensorflow"
if _ON_TENSORFLOW:
    import tensorflow as tf

Tensor: TypeAlias = Any
"""A tensor of the active back end."""


def dense(gradient: Tensor) -> Tensor:
    """Return a gradient as a dense tensor, with the rows of repeated ids added up."""
    # `keras.ops.convert_to_tensor` lets these through, even with `sparse=False`.
    if _ON_TENSORFLOW and isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    return keras.ops.convert_to_tensor(gradient, sparse=False)


def only_after(gradients: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Return a scope whose operations do not run unless the gradients could be computed.

    Keras 3.15's `fit` finds the end of a dataset by letting one more TensorFlow step fail. What
    does not depend on the data still runs in that step, and would count a batch that never was.
    """
    if not _ON_TENSORFLOW or not keras.__version__.startswith("3.15."):
        return nullcontext()
    return tf.control_dependencies([tf.group(*gradients)])


def eagerly() -> AbstractContextManager[Any]:
    """Return a scope whose operations run now and once, even while a step is being traced."""
    return tf.init_scope() if _ON_TENSORFLOW else nullcontext()


def assign_where(condition: Tensor, variable: keras.Variable, value: Tensor) -> None:
    """Set a variable to `value` if the scalar `condition` holds, without a branch."""
    variable.assign(keras.ops.where(condition, value, keras.ops.convert_to_tensor(variable)))


def value_if_eager(variable: keras.Variable) -> np.ndarray | None:
    """Return a variable's value, or `None` while a step is being traced and it has none yet."""
    try:
        return keras.ops.convert_to_numpy(keras.ops.copy(variable))
    except (NotImplementedError, TypeError):  # from TensorFlow and from JAX
        return None


def current_strategy() -> Any | None:
    """Return the strategy in whose scope we are, if any. Other back ends have one replica."""
    return tf.distribute.get_strategy() if _ON_TENSORFLOW and tf.distribute.has_strategy() else None


def run_on_each_replica(strategy: Any | None, function: Callable[[], None]) -> None:
    """Call `function` once a replica, whether or not the caller is inside `strategy.run`."""
    if strategy is None or (current_strategy() and not tf.distribute.in_cross_replica_context()):
        function()
    else:
        strategy.run(function)


# A smaller model saves too little on a step to repay the seconds that compiling takes.
MIN_NUMBERS = 1 << 18


def fused(
    step: Callable[..., None], weights: Sequence[Any], parts: Sequence[Any]
) -> Callable[..., None]:
    """Return `step` compiled where that is safe and pays, and otherwise as it is.

    The masked update runs on every micro-batch. Operation by operation it passes over the weights
    some twenty times; XLA fuses those passes, even inside a TensorFlow graph that is not compiled.

    Args:
        step: A function that updates the weights.
        weights: The model's variables.
        parts: The classes and functions whose code the step runs. XLA can compile Keras's own,
            but a user's may hold any operation.
    """
    code = [*parts, *(weight.constraint for weight in weights if weight.constraint is not None)]
    if (
        _ON_TENSORFLOW
        and tf.inside_function()
        and sum(math.prod(weight.shape) for weight in weights) >= MIN_NUMBERS
        and all(getattr(each, "__module__", "").startswith("keras.") for each in code)
        and current_strategy() is None
        and tf.test.is_built_with_xla()
        # With an accelerator, Keras compiles the whole step unless there is a reason not to.
        and {device.device_type for device in tf.config.get_visible_devices()} == {"CPU"}
    ):
        return tf.function(step, jit_compile=True, autograph=False)
    return step


class OptimizerInternals(keras.optimizers.Optimizer):
    """Every private name of Keras that accumulation uses, each for want of a public one."""

    def _built_weights(self) -> list[keras.Variable]:
        return list(self._trainable_variables)

    def _learning_rate_source(self) -> Any:
        """A variable, a schedule or a function."""
        return self._learning_rate

    def _positions(self, weights: Sequence[keras.Variable]) -> list[int]:
        """Where each weight is among those that the optimizer was built for. Raises if nowhere."""
        self._check_variables_are_known(weights)
        return [self._get_variable_index(weight) for weight in weights]

    def _sum_over_replicas(
        self, grads: Sequence[Tensor], weights: Sequence[keras.Variable]
    ) -> list[Tensor]:
        pairs = super()._all_reduce_sum_gradients(list(zip(grads, weights, strict=True)))
        return [total for total, _ in pairs]

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        # Keras would sum again after clipping.
        return grads_and_vars

    def _backend_maybe_overwrite_model_variables(self, weights: Sequence[keras.Variable]) -> None:
        # Keras's own version would be the one branch in the graph. It calls this from 3.16 on.
        is_due = keras.ops.equal((self.iterations + 1) % self.ema_overwrite_frequency, 0)
        for weight, average in zip(weights, self._model_variables_moving_average, strict=True):
            if average is not None:
                assign_where(is_due, weight, average)

"""Every private name of Keras that this package uses, each for want of a public one."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_janus.optimizers.tensors import Tensor


class OptimizerInternals(keras.optimizers.Optimizer):
    """What accumulation reads from Keras's optimizer, and the two steps of it that it replaces."""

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
        self._overwrite_if_due(weights, self._model_variables_moving_average)

    def _overwrite_if_due(
        self, weights: Sequence[keras.Variable], averages: Sequence[keras.Variable | None]
    ) -> None:
        raise NotImplementedError

"""A callback that applies a partly filled accumulation window."""

from collections.abc import Mapping
from typing import Any, Literal

import keras

from keras_janus.optimizers.accumulation import GradientAccumulation

Logs = dict[str, Any] | None


class FlushAccumulation(keras.callbacks.Callback):
    """Applies leftover micro-batches, which would otherwise carry over into the next epoch.

    It serves every accumulating optimizer that the model holds, such as the two of a GAN.

    The update divides by the number of micro-batches really seen. It comes straight after the
    last batch, so validation and checkpoints see it. If the dataset's length is unknown, list
    this callback first to have the same order.

    Args:
        when: `"epoch"` flushes at the end of every epoch, `"train"` only when training ends.

    Example:
        >>> import numpy as np, keras_janus as kj
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(kj.AccumAdam(grad_accum_steps=4), "mse")
        >>> x, y = np.ones((6, 2)), np.ones((6, 1))
        >>> _ = model.fit(x, y, batch_size=1, verbose=0, callbacks=[kj.FlushAccumulation()])
        >>> int(model.optimizer.iterations.numpy())  # one update of 4 micro-batches, one of 2
        2
    """

    def __init__(self, when: Literal["epoch", "train"] = "epoch") -> None:
        super().__init__()
        if when not in ("epoch", "train"):
            raise ValueError(f'`when` must be "epoch" or "train". Received: when={when!r}')
        self.when = when
        self._due = False
        self._optimizers: list[GradientAccumulation] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        self._optimizers = _optimizers_in(self.model, set())
        if not self._optimizers:
            raise ValueError(
                "`FlushAccumulation` needs an optimizer from `extend_with_gradient_accumulation`, "
                "such as `AccumAdam`, in `compile` or in an attribute of the model. Call `flush()` "
                f"on one that is kept elsewhere. Received: optimizer={self.model.optimizer!r}"
            )
        for optimizer in self._optimizers:
            # An optimizer cannot see a layer that has no trainable weights.
            optimizer._warn_of_batch_normalization(self.model.weights)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._due = self.when == "epoch" or epoch + 1 == self.params.get("epochs")

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        steps = self.params.get("steps")
        if steps is not None and batch + 1 >= steps:
            self._flush_if_due()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._flush_if_due()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        # A callback that stops training may restore its best weights in `on_train_end`. If it is
        # listed before this one, now is the last moment to flush, and otherwise that hook is.
        self._due = self._due or getattr(self.model, "stop_training", False)
        self._flush_if_due()
        self._due = False

    def on_train_end(self, logs: Logs = None) -> None:
        for optimizer in self._optimizers:
            optimizer.flush()

    def _flush_if_due(self) -> None:
        if self._due:
            _ = self.model  # On JAX, reading it gives the variables their values back.
            for optimizer in self._optimizers:
                optimizer.flush()


def _optimizers_in(value: Any, seen: set[int]) -> list[GradientAccumulation]:
    """Return the accumulating optimizers inside models, wrappers of optimizers and containers."""
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, GradientAccumulation):
        return [value]
    if isinstance(value, keras.Model | keras.optimizers.Optimizer):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    parts = value if isinstance(value, list | tuple) else ()
    return [optimizer for part in parts for optimizer in _optimizers_in(part, seen)]

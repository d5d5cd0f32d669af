"""A callback that applies a partly filled accumulation window."""

from typing import Any, Literal

import keras

from keras_janus.optimizers.accumulation import GradientAccumulation

Logs = dict[str, Any] | None


class FlushAccumulation(keras.callbacks.Callback):
    """Applies leftover micro-batches, which would otherwise carry over into the next window.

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

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizers = self._optimizers()
        if not optimizers:
            raise ValueError(
                "`FlushAccumulation` needs an optimizer from `extend_with_gradient_accumulation`, "
                f"such as `AccumAdam`. Received: optimizer={self.model.optimizer!r}"
            )
        for optimizer in optimizers:
            # An optimizer cannot see a layer that has no trainable weights.
            optimizer._warn_of_batch_normalization(self.model.weights)
        self._flush_if_training_stops(True)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._due = self.when == "epoch" or epoch + 1 == self.params.get("epochs")
        self._flush_if_training_stops(False)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        steps = self.params.get("steps")
        if steps is not None and batch + 1 >= steps:
            self._flush_if_due()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._flush_if_due()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._flush_if_due()
        self._due = False
        self._flush_if_training_stops(True)

    def on_train_end(self, logs: Logs = None) -> None:
        # `fit` has flushed by now; a custom loop that drives callbacks may not have.
        for optimizer in self._optimizers():
            optimizer.flush()
        self._flush_if_training_stops(False)

    def _flush_if_due(self) -> None:
        if self._due:
            for optimizer in self._optimizers():
                optimizer.flush()

    def _flush_if_training_stops(self, flush: bool) -> None:
        # After an early stop, `on_train_end` is too late: the weights may have been replaced by
        # their moving average, or by the best epoch's. `fit` finalizes the optimizer before both.
        for optimizer in self._optimizers():
            optimizer._flush_on_finalize = flush

    def _optimizers(self) -> list[GradientAccumulation]:
        """Return the accumulating optimizers, looking inside Keras's two wrappers."""
        outer = self.model.optimizer
        inner = getattr(outer, "inner_optimizer", outer)
        candidates = getattr(inner, "optimizers", [inner])
        return [each for each in candidates if isinstance(each, GradientAccumulation)]

"""Steps of `AccumAdam` on some variables, at a learning rate that follows the clock."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_janus.core.saved_work import Arrays
from keras_janus.optimizers.accumulation import AccumAdam
from keras_janus.vit.shapes import Tensor

# From the targets and the outputs of a micro-batch to one number.
Loss = Callable[[Tensor, Tensor], Tensor]

_BATCH = 16
_WARM_UP, _LEAST_WARM_UP_UPDATES = 0.08, 10
_MOST_BYTES = 1_190_000_000


class Trainable(Protocol):
    """`pace` scales the learning rate, and a step keeps `image_bytes` for each image."""

    variables: list[keras.Variable]
    pace: float
    image_bytes: int


class Trainer:
    """Trains `trainable` and any `extra` variables.

    The rate rises to `peak`, and falls to 0 as the time runs out.
    """

    def __init__(
        self, trainable: Trainable, loss: Loss, peak: float, extra: Sequence[keras.Variable] = ()
    ) -> None:
        self._peak = peak * trainable.pace
        self._variables = [*trainable.variables, *extra]
        fitting = max(_MOST_BYTES // trainable.image_bytes, 1)
        self._micro_batch = min(2 ** int(np.log2(fitting)), _BATCH)
        self._optimizer = optimizer = AccumAdam(
            peak, beta_2=0.99, global_clipnorm=1.0, grad_accum_steps=_BATCH // self._micro_batch
        )
        optimizer.build(self._variables)

        def gradients(model: keras.Model, inputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            sources = [variable.value for variable in self._variables]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                value = loss(targets, model(inputs, training=True))
            return value, tape.gradient(value, sources, unconnected_gradients="zero")

        # On a CPU, XLA takes a minute to compile a step that is then no faster than oneDNN's.
        on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._gradients = tf.function(gradients, autograph=False, jit_compile=on_gpu)
        self._apply = tf.function(optimizer.apply, autograph=False, jit_compile=on_gpu)

    @property
    def images(self) -> int:
        """How many images the updates so far have seen."""
        return _BATCH * int(self._optimizer.iterations.numpy())

    def step(
        self, model: Callable[..., Tensor], inputs: np.ndarray, targets: Tensor, done: float
    ) -> float:
        """Adds a micro-batch once the share `done` of the time has passed, and gives its loss."""
        # Tracing the first step may use up the time meant for warming up, so updates count too.
        rising = min(done / _WARM_UP, (self.images / _BATCH + 1) / _LEAST_WARM_UP_UPDATES)
        share = min(rising, (1 - done) / (1 - _WARM_UP))
        self._optimizer.learning_rate = self._peak * share
        value, gradients = self._gradients(model, inputs, targets)
        if np.isfinite(value):
            self._apply(gradients)
        return float(value)

    def state(self, *, optimizer: bool = True) -> Arrays:
        variables = self._variables + (self._optimizer.variables if optimizer else [])
        return {f"variable_{i}": variable.numpy() for i, variable in enumerate(variables)}

    def restore(self, state: Arrays) -> None:
        for i, variable in enumerate(self._variables + self._optimizer.variables):
            if f"variable_{i}" in state:
                variable.assign(state[f"variable_{i}"])

    def micro_batches(self, count: int) -> Iterator[np.ndarray]:
        """Goes on through `range(count)`, again and again, each time in another order."""
        epoch, start = divmod(self.images, count)
        waiting = np.random.default_rng(epoch).permutation(count)[start:]
        while True:
            while len(waiting) < self._micro_batch:
                epoch += 1
                waiting = np.append(waiting, np.random.default_rng(epoch).permutation(count))
            batch, waiting = np.split(waiting, [self._micro_batch])
            yield batch


def require_tensorflow(function: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"`{function}` trains on Keras's TensorFlow back end. "
            f"Received: KERAS_BACKEND={keras.backend.backend()}"
        )

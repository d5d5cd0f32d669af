"""The training loop: steps of `AccumAdam`, at a learning rate that follows the clock."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_janus.core.saved_work import Arrays, Run
from keras_janus.models.layers import Tensor
from keras_janus.optimizers.accumulation import AccumAdam
from keras_janus.training.photos import Photos
from keras_janus.training.trainable import Trainable

logger = logging.getLogger("keras_janus")

# From the targets and the outputs of a micro-batch to one number.
Loss = Callable[[Tensor, Tensor], Tensor]

_BATCH = 16
_WARM_UP, _LEAST_WARM_UP_UPDATES = 0.08, 10
_MOST_BYTES = 1_190_000_000
_FEW_IMAGES = 2000


class Trainer:
    """Trains `trainable` and any `extra` variables.

    The rate rises to `peak`, and falls to 0 as the time runs out.
    """

    def __init__(
        self, trainable: Trainable, loss: Loss, peak: float, extra: Sequence[keras.Variable] = ()
    ) -> None:
        self._models, self._peak = trainable.models, peak * trainable.rate_scale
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

    def train(
        self,
        run: Run,
        until: float,
        photos: Photos,
        numbers: np.ndarray,
        targets: Callable[[np.ndarray], Tensor],
        *,
        augmented_epochs: int | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Goes on from `run`'s state until its clock reads `until`. Several models take turns.

        Args:
            numbers: The views of `photos` to train on.
            targets: Gives the targets for places in `numbers`.
            augmented_epochs: If given, each epoch has new augmented crops of those photos, and
                training ends after so many at the latest.
        """
        self.restore(run.load("training"))
        most_epochs, augment = augmented_epochs or math.inf, _augmentation()
        models, batches = itertools.cycle(self._models), self._micro_batches(len(numbers))
        for share_of_time in run.steps("training", "Training", until, self.state):
            epochs = self.images / len(numbers)
            if epochs >= most_epochs:
                run.finish("training", self.state())
                break
            model, batch = next(models), next(batches)
            # Even views are crops that are not mirrored: a class may be a word, or an arrow.
            view = 2 * (int(epochs) + 1) if augmented_epochs else 0
            found, pixels = photos.read(numbers[batch] + view * len(photos))
            if len(found):
                pixels = augment(pixels) if augmented_epochs else pixels
                # As in a bundle, a smaller copy gets the model's 8-bit pixels, resized again.
                inputs = photos.preprocessing.normalize_at(pixels, model.input_shape[-3:-1])
                done = max(share_of_time, epochs / most_epochs)
                self._step(model, inputs, targets(batch[found]), done)
            after_step()
        logger.info("Trained on %d crops of %d images", self.images, len(photos))
        if self.images < min(len(photos), _FEW_IMAGES):
            logger.warning(
                "There was time to train on only %d of the %d images. More minutes bring more",
                self.images,
                len(photos),
            )

    def _step(self, model: keras.Model, inputs: np.ndarray, targets: Tensor, done: float) -> None:
        """Adds a micro-batch, once the share `done` of the training has passed."""
        # Tracing the first step may use up the time meant for warming up, so updates count too.
        rising = min(done / _WARM_UP, (self.images / _BATCH + 1) / _LEAST_WARM_UP_UPDATES)
        share = min(rising, (1 - done) / (1 - _WARM_UP))
        self._optimizer.learning_rate = self._peak * share
        value, gradients = self._gradients(model, inputs, targets)
        if np.isfinite(value):
            self._apply(gradients)

    def state(self, *, optimizer: bool = True) -> Arrays:
        variables = self._variables + (self._optimizer.variables if optimizer else [])
        return {f"variable_{i}": variable.numpy() for i, variable in enumerate(variables)}

    def restore(self, state: Arrays) -> None:
        for i, variable in enumerate(self._variables + self._optimizer.variables):
            if f"variable_{i}" in state:
                variable.assign(state[f"variable_{i}"])

    def _micro_batches(self, count: int) -> Iterator[np.ndarray]:
        """Goes on through `range(count)`, again and again, each time in another order."""
        epoch, start = divmod(self.images, count)
        waiting = np.random.default_rng(epoch).permutation(count)[start:]
        while True:
            while len(waiting) < self._micro_batch:
                epoch += 1
                waiting = np.append(waiting, np.random.default_rng(epoch).permutation(count))
            batch, waiting = np.split(waiting, [self._micro_batch])
            yield batch


def _augmentation() -> Callable[[np.ndarray], np.ndarray]:
    """Turns images a little, and changes their contrast and brightness."""
    common = {"dtype": "float32", "seed": 0}
    layers = keras.layers.Pipeline(
        [
            keras.layers.RandomRotation(0.05, **common),
            keras.layers.RandomContrast(0.3, **common),
            keras.layers.RandomBrightness(0.15, **common),
        ]
    )
    augment = tf.function(lambda pixels: layers(pixels, training=True), autograph=False)
    return lambda pixels: augment(pixels.astype(np.float32)).numpy()


def require_tensorflow(function: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"`{function}` trains on Keras's TensorFlow back end. "
            f"Received: KERAS_BACKEND={keras.backend.backend()}"
        )

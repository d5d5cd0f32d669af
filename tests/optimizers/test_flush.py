"""What becomes of a partly filled window."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, LossScaleOptimizer

import keras_janus as kj
from tests.optimizers.support import (
    LARGE,
    MICRO,
    Regression,
    accumulating,
    as_bytes,
    assert_close,
    assert_same_training,
    data,
    fit,
    network,
    state,
    tensorflow_only,
)

X, Y = data(LARGE + 2 * MICRO)  # one whole window, and two micro-batches over
TWICE = np.tile(X, (2, 1)), np.tile(Y, (2, 1))
OPTIONS = {"learning_rate": 0.1, "momentum": 0.9}


@pytest.mark.parametrize("wrap", [lambda x: x, LossScaleOptimizer], ids=["bare", "loss scaled"])
@pytest.mark.parametrize("average", [{}, {"use_ema": True, "ema_momentum": 0.5}], ids=["", "ema"])
def test_each_fit_applies_its_last_window(wrap, average):
    small = network(wrap(accumulating(SGD, **OPTIONS, **average)))
    large = network(wrap(SGD(**OPTIONS, **average)))
    for rows in (2 * MICRO, len(X)):  # The first does not fill one window.
        fit(small, X[:rows], Y[:rows], MICRO)
        assert_same_training(small, fit(large, X[:rows], Y[:rows], LARGE))
        large.set_weights(large.get_weights())  # Or stock Keras's next `fit` fails on JAX.


def test_leftover_carries_over_between_epochs():
    small = fit(network(accumulating(SGD, **OPTIONS)), X, Y, MICRO, epochs=2)
    assert_same_training(small, fit(network(SGD(**OPTIONS)), *TWICE, LARGE))


def test_a_window_kept_open_carries_over_to_the_next_fit(tmp_path):
    small = fit(network(accumulating(SGD, flush_after_fit=False, **OPTIONS)), X, Y, MICRO)
    small.save(tmp_path / "model.keras")
    small = fit(keras.saving.load_model(tmp_path / "model.keras"), X, Y, MICRO)
    whole_windows = (array[: 3 * LARGE] for array in TWICE)
    assert_same_training(small, fit(network(SGD(**OPTIONS)), *whole_windows, LARGE))


def test_an_error_in_fit_is_not_hidden_by_the_flush():
    model = fit(network(accumulating(SGD)), X, Y, MICRO)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="incompatible"):
        fit(model, X[:, :4], Y, MICRO)


@pytest.fixture(scope="module")
def two_epochs():
    return fit(network(SGD(**OPTIONS)), X, Y, LARGE, epochs=2, validation_data=(X, Y))


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_epoch_flush_precedes_validation_and_other_callbacks(steps_per_execution, two_epochs):
    model = network(accumulating(SGD, **OPTIONS), steps_per_execution=steps_per_execution)
    updates = []
    earlier = keras.callbacks.LambdaCallback(
        on_test_begin=lambda logs: updates.append(model.optimizer.iterations.numpy())
    )
    callbacks = [earlier, kj.FlushAccumulation("epoch")]
    fit(model, X, Y, MICRO, epochs=2, validation_data=(X, Y), callbacks=callbacks)
    assert updates == [2, 4]
    assert_same_training(model, two_epochs)
    assert_close(model.history.history["val_loss"], two_epochs.history.history["val_loss"])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("validation_data", [None, (X, Y)], ids=["alone", "validated"])
def test_epoch_of_unknown_length(validation_data, two_epochs):
    model = network(accumulating(SGD, **OPTIONS))
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(MICRO).filter(lambda x, y: True)
    flush = kj.FlushAccumulation()
    fit(model, batches, None, None, epochs=2, validation_data=validation_data, callbacks=[flush])
    assert flush.params["steps"] is None
    if validation_data:
        assert_close(model.history.history["val_loss"], two_epochs.history.history["val_loss"])
    assert_same_training(model, two_epochs)


class StopAfterTwoEpochs(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch == 1


@pytest.mark.parametrize("epochs", [2, 5], ids=["to the end", "stopped early"])
def test_train_flush_precedes_the_final_moving_average(epochs):
    options = {**OPTIONS, "use_ema": True, "ema_momentum": 0.5}
    callbacks = [kj.FlushAccumulation("train"), StopAfterTwoEpochs()]
    small = network(accumulating(SGD, **options))
    fit(small, X, Y, MICRO, epochs=epochs, callbacks=callbacks)
    assert_same_training(small, fit(network(SGD(**options)), *TWICE, LARGE))


@pytest.mark.parametrize("place", [None, 0, 1], ids=["no callback", "first", "last"])
def test_the_last_flush_spares_restored_best_weights(place):
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=10, restore_best_weights=True)
    model = network(accumulating(SGD, flush_after_fit=place is None, **OPTIONS))
    callbacks = [stopping]
    if place is not None:
        callbacks.insert(place, kj.FlushAccumulation("train"))
    fit(model, X, Y, MICRO, epochs=5, callbacks=callbacks)
    assert stopping.stopped_epoch == 1
    model.optimizer.flush()  # No gradient of the abandoned weights may be left.
    assert_close(model.get_weights(), stopping.best_weights, 0)


def test_flush_by_hand_then_again_changes_nothing():
    small = Regression(accumulating(Adam, learning_rate=0.1))
    large = Regression(Adam(0.1))
    small.optimizer.flush()  # not even built
    for _ in range(2):
        small.train(X, Y, MICRO).optimizer.flush()
        assert_same_training(small, large.train(X, Y, LARGE))
    before = as_bytes(state(small))
    small.optimizer.flush()
    assert as_bytes(state(small)) == before


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_flush_tells_a_zero_gradient_from_none():
    zero, none = keras.Variable([1.0]), keras.Variable([1.0])
    optimizer = accumulating(AdamW, learning_rate=0.5, weight_decay=0.5)
    optimizer.apply([keras.ops.zeros(1), None], [zero, none])
    optimizer.flush()
    assert (zero.numpy(), none.numpy()) == (0.75, 1.0)


class Pair(keras.Model):
    """Two networks, each with an optimizer that is not the model's own."""

    def __init__(self, make_optimizer):
        super().__init__()
        self.first, self.second = network(None), network(make_optimizer())
        self.optimizers = {"first": make_optimizer()}
        self.compile(run_eagerly=True)

    def train_step(self, batch):
        x, y = batch
        optimizers = self.optimizers["first"], self.second.optimizer
        for part, optimizer in zip((self.first, self.second), optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


@tensorflow_only
def test_the_callback_serves_two_optimizers(two_epochs):
    pair = Pair(lambda: accumulating(SGD, **OPTIONS))
    fit(pair, X, Y, MICRO, epochs=2, callbacks=[kj.FlushAccumulation()])
    for part in (pair.first, pair.second):
        assert_close(part.get_weights(), two_epochs.get_weights())


def test_needs_an_accumulating_optimizer():
    with pytest.raises(ValueError, match="needs an optimizer from"):
        fit(network(SGD()), X, Y, MICRO, callbacks=[kj.FlushAccumulation()])

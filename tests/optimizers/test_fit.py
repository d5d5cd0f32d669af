"""k micro-batches equal one large batch in `Model.fit`."""

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, AdamW

import keras_janus as kj
from tests.optimizers.support import (
    LARGE,
    MICRO,
    STEPS,
    accumulating,
    assert_close,
    assert_same_training,
    data,
    fit,
    network,
)

X, Y = data(4 * LARGE)
OPTIONS = {
    "learning_rate": keras.optimizers.schedules.CosineDecay(0.05, 6),
    "weight_decay": 0.1,
    "global_clipnorm": 0.5,
    "use_ema": True,
    "ema_momentum": 0.7,
    "ema_overwrite_frequency": 3,
}


@pytest.fixture(scope="module")
def large_batch():
    return fit(network(AdamW(**OPTIONS)), X, Y, LARGE)


@pytest.mark.parametrize(
    "mode",
    [
        {"run_eagerly": True},
        {"jit_compile": False},
        {"jit_compile": True},
        {"steps_per_execution": 5},
    ],
    ids=str,
)
def test_execution_modes(mode, large_batch):
    model = fit(network(accumulating(AdamW, **OPTIONS), **mode), X, Y, MICRO)
    assert_same_training(model, large_batch)
    assert model.optimizer.iterations.numpy() == 4


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
    ],
    ids=["LearningRateScheduler", "ReduceLROnPlateau"],
)
def test_callbacks_that_set_the_learning_rate(callback):
    small, large = (
        fit(network(optimizer), X, Y, size, epochs=3, callbacks=[callback()])
        for optimizer, size in [(accumulating(SGD, learning_rate=0.1), MICRO), (SGD(0.1), LARGE)]
    )
    assert small.optimizer.learning_rate.numpy() < 0.05
    assert_same_training(small, large)


class Idle(keras.layers.Layer):
    def build(self, input_shape):
        self.unused = self.add_weight(shape=(2,), initializer="ones")

    def call(self, inputs):
        return inputs


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_frozen_layer_and_weight_without_gradient():
    def train(optimizer, size):
        frozen = keras.layers.Dense(4, kernel_initializer="identity", trainable=False)
        return fit(network(optimizer, [frozen, Idle()]), X, Y, size)

    small = train(accumulating(AdamW, weight_decay=5.0), MICRO)
    assert_same_training(small, train(AdamW(weight_decay=5.0), LARGE))


@pytest.mark.parametrize(("base", "steps"), [(Adam, STEPS), (keras.optimizers.Lamb, 1)])
def test_embedding_with_repeated_ids_equals_dense_gradients(base, steps):
    """The oracle multiplies one-hot rows by the table, so its gradient is never sparse."""
    rng = np.random.default_rng(0)
    ids, table = rng.integers(6, size=(len(Y), 5)), rng.normal(size=(9, 3))

    def train(lookup, inputs, optimizer, size):
        pooling = keras.layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input(inputs.shape[1:]), lookup, pooling])
        model.set_weights([table])
        model.compile(optimizer, "mse")
        return fit(model, inputs, Y, size)

    optimizer = accumulating(base, steps, learning_rate=0.05)
    small = train(keras.layers.Embedding(9, 3), ids, optimizer, LARGE // steps)
    large = train(keras.layers.Dense(3, use_bias=False), np.eye(9)[ids], base(0.05), LARGE)
    assert_same_training(small, large)


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"], indirect=True)
def test_mixed_precision(policy):
    small, large = network(accumulating(Adam, learning_rate=0.01)), network(Adam(0.01))
    start = small.get_weights()[0]
    assert_same_training(fit(small, X, Y, MICRO), fit(large, X, Y, LARGE), 1e-3)
    assert np.abs(small.get_weights()[0] - start).max() > 0.02
    is_scaled = isinstance(small.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (policy == "mixed_float16")


@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
def test_micro_batch_that_overflows_does_not_count(policy):
    def scaled(optimizer):
        return network(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0))

    x = np.insert(X, [MICRO] * MICRO, 1.0, axis=0)
    y = np.insert(Y, [MICRO] * MICRO, 1e9, axis=0)
    small = fit(scaled(accumulating(SGD, learning_rate=0.2)), x, y, MICRO)
    assert small.optimizer.dynamic_scale.numpy() == 128
    assert_same_training(small, fit(scaled(SGD(0.2)), X, Y, LARGE), 1e-3)


def test_moving_average_does_not_wipe_a_model_that_had_no_update():
    model = network(accumulating(Adam, use_ema=True, flush_after_fit=False))
    start = model.get_weights()
    assert_close(fit(model, X[:MICRO], Y[:MICRO], MICRO).get_weights(), start, 0)


def test_inside_a_multi_optimizer():
    def routed(default, head):
        routes = keras.optimizers.OptimizerMap(default, {".*head.*": head})
        return network(keras.optimizers.MultiOptimizer(routes))

    rows = LARGE + MICRO
    small = routed(accumulating(SGD), accumulating(Adam))
    fit(small, X[:rows], Y[:rows], MICRO, callbacks=[kj.FlushAccumulation()])
    large = fit(routed(SGD(), Adam()), X[:rows], Y[:rows], LARGE)
    assert_close(small.get_weights(), large.get_weights())


def test_token_weights_recipe_for_a_masked_loss():
    """The docs' recipe: sum over tokens, each weighted by the inverse of the mean token count."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(LARGE, 6, 5)), rng.normal(size=(LARGE, 6, 3))
    mask = (np.arange(6) < rng.integers(1, 7, size=(LARGE, 1))).astype("f")

    def train(optimizer, reduction, weights, size):
        layer = keras.layers.Dense(3, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((6, 5)), layer])
        model.compile(optimizer, keras.losses.MeanSquaredError(reduction=reduction))
        return fit(model, x, y, size, sample_weight=weights)

    small = train(accumulating(SGD), "sum", mask * STEPS / mask.sum(), MICRO)
    assert_same_training(small, train(SGD(), "mean_with_sample_weight", mask, LARGE))


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_recipes_for_losses_that_are_no_plain_mean(reduction):
    weights = np.random.default_rng(0).uniform(0, 5, len(X)).astype("f")

    def train(optimizer, size, reduction, weights, **options):
        model = network(None)
        model.compile(optimizer, keras.losses.MeanSquaredError(reduction=reduction), **options)
        return fit(model, X, Y, size, sample_weight=weights)

    optimizer = accumulating(SGD, learning_rate=0.01)
    if reduction == "sum":
        small = train(optimizer, MICRO, "sum", weights, loss_weights=float(STEPS))
    else:
        totals = weights.reshape(-1, LARGE).sum(axis=1).repeat(LARGE)
        small = train(optimizer, MICRO, "sum", weights * STEPS / totals)
    assert_same_training(small, train(SGD(0.01), LARGE, reduction, weights))


class OncePerWindow(keras.layers.SpectralNormalization):
    """The docs' recipe."""

    def build(self, input_shape):
        super().build(input_shape)
        self.step = self.add_weight((), "zeros", dtype="int32", trainable=False)

    def call(self, inputs, training=False):
        before = keras.ops.copy(self.vector_u)
        outputs = super().call(inputs, training=training)
        if training:  # Keep the new vector only after a window's last micro-batch.
            self.step.assign((self.step + 1) % STEPS)
            self.vector_u.assign(keras.ops.where(self.step.value == 0, self.vector_u.value, before))
        return outputs


def test_recipe_for_spectral_normalization():
    def train(wrapper, optimizer, size):
        wrapped = wrapper(keras.layers.Dense(4))
        model = network(optimizer, [wrapped])
        rng = np.random.default_rng(0)
        for variable in (wrapped.kernel, wrapped.vector_u):
            variable.assign(rng.normal(size=variable.shape))
        return [weight.numpy() for weight in fit(model, X, Y, size).trainable_weights]

    large = train(keras.layers.SpectralNormalization, SGD(0.1), LARGE)
    assert_close(train(OncePerWindow, accumulating(SGD, learning_rate=0.1), MICRO), large)

"""Custom training loops on the TensorFlow back end."""

import keras
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam

import keras_janus as kj
from tests.optimizers.support import (
    LARGE,
    MICRO,
    OVERWRITE,
    Regression,
    accumulating,
    as_bytes,
    assert_close,
    assert_same_training,
    data,
    network,
    state,
    tensorflow_only,
)

pytestmark = tensorflow_only
X, Y = data(3 * LARGE)


def step_function(model):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        weights = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return step


@pytest.mark.parametrize("jit_compile", [False, True])
def test_compiled_loop(jit_compile):
    options = {"learning_rate": 0.05, "weight_decay": 0.1, "clipnorm": 0.3, "use_ema": True}
    small, large = network(accumulating(Adam, **options)), network(Adam(**options))
    step = tf.function(step_function(small), jit_compile=jit_compile)  # builds the optimizer too
    updated = None
    for end in range(MICRO, len(X) + 1, MICRO):
        step(X[end - MICRO : end], Y[end - MICRO : end])
        if end % LARGE == 0:
            step_function(large)(X[end - LARGE : end], Y[end - LARGE : end])
            assert_same_training(small, large)
            updated = as_bytes(state(small))
        elif updated:
            assert as_bytes(state(small)) == updated


def test_graph_has_no_branch():
    def branches(optimizer):
        step = tf.function(step_function(network(optimizer)), autograph=False)
        graph = step.get_concrete_function(X, Y).graph
        return {op.type for op in graph.get_operations()} & {"If", "StatelessIf", "Case", "Switch"}

    assert branches(Adam(gradient_accumulation_steps=2))
    assert not branches(kj.AccumAdam(weight_decay=0.1, clipnorm=1.0, use_ema=True, **OVERWRITE))


def test_plain_tensorflow_variables():
    weight, optimizer = tf.Variable([1.0]), accumulating(SGD, 2, learning_rate=1.0)
    for gradient in (1.0, 2.0, 7.0):
        optimizer.apply_gradients([(tf.constant([gradient]), weight)])
    assert_close([weight.numpy()], [[-0.5]])


def test_tensorflow_checkpoint_holds_the_window(tmp_path):
    def checkpoint(model):
        model.optimizer.build(model.weights)
        return tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)

    cut = LARGE + MICRO
    first, second = Regression(accumulating(Adam)), Regression(accumulating(Adam))
    path = checkpoint(first.train(X[:cut], Y[:cut], MICRO)).write(str(tmp_path / "step"))
    checkpoint(second).read(path).assert_consumed()
    second.train(X[cut:], Y[cut:], MICRO)
    assert_same_training(second, Regression(Adam()).train(X, Y, LARGE))


def test_compiled_steps_over_different_variables_warn():
    weights, optimizer = [keras.Variable(0.0), keras.Variable(0.0)], kj.AccumAdam()
    optimizer.build(weights)
    step = tf.function(lambda i: optimizer.apply([tf.ones(())], [weights[i]]), autograph=False)
    step(0)
    with pytest.warns(UserWarning, match="pass zeros instead of `None`"):
        step(1)


def test_flush_cannot_be_compiled():
    optimizer = Regression(kj.AccumAdam()).train(X, Y, len(X)).optimizer
    with pytest.raises(RuntimeError, match=r"outside `tf\.function`"):
        tf.function(optimizer.flush, autograph=False)()

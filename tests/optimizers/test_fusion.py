"""A large model's update is compiled with XLA where that is safe, and trains the same."""

import keras
import pytest

from keras_janus.optimizers import backend
from tests.optimizers.support import (
    LARGE,
    MICRO,
    accumulating,
    assert_same_training,
    data,
    fit,
    network,
    tensorflow_only,
)

tf = pytest.importorskip("tensorflow")
pytestmark = [
    tensorflow_only,
    pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="only a CPU fuses"),
]


def is_fused(optimizer, size, constraint=None):
    weight = keras.Variable(keras.ops.zeros(size))
    weight.constraint = constraint
    optimizer.build([weight])
    step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]), autograph=False)
    nodes = step.get_concrete_function(tf.TensorSpec([size])).graph.as_graph_def().node
    return any(node.attr["_XlaMustCompile"].b for node in nodes)


class OwnSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.ensure_shape(tf.py_function(lambda: 0.1, [], "float32"), ())


class OwnSGD(keras.optimizers.SGD):
    pass


def test_only_a_large_update_of_stock_code_is_compiled():
    sgd, large = keras.optimizers.SGD, backend.MIN_NUMBERS
    assert is_fused(accumulating(sgd), large, keras.constraints.NonNeg())
    assert not is_fused(accumulating(sgd), large - 1)
    assert not is_fused(accumulating(OwnSGD), large)
    assert not is_fused(accumulating(sgd, learning_rate=OwnSchedule()), large)
    assert not is_fused(accumulating(sgd), large, lambda weight: weight)


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_compiled_update_equals_the_large_batch(scales_loss, monkeypatch):
    monkeypatch.setattr(backend, "MIN_NUMBERS", 0)
    rate = keras.optimizers.schedules.CosineDecay(0.01, 4)
    options = {"learning_rate": rate, "global_clipnorm": 0.5, "use_ema": True}
    ours, stock = accumulating(keras.optimizers.AdamW, **options), keras.optimizers.AdamW(**options)
    if scales_loss:
        ours = keras.optimizers.LossScaleOptimizer(ours)
    x, y = data(3 * LARGE)
    assert_same_training(
        fit(network(ours, jit_compile=False), x, y, MICRO),
        fit(network(stock, run_eagerly=True), x, y, LARGE),
    )

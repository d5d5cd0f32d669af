"""The warning that batch statistics keep accumulation from equalling the large batch."""

import warnings

import keras
import pytest
from keras.layers import BatchNormalization, LayerNormalization
from keras.optimizers import SGD

import keras_janus as kj
from tests.optimizers.support import MICRO, accumulating, data, fit, network

X, Y = data(MICRO)


class Renamed(BatchNormalization):
    pass


class Block(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__()
        self.norm = BatchNormalization(name="inner", **options)

    def build(self, input_shape):
        self.norm.build(input_shape)

    def call(self, inputs, training=False):
        return self.norm(inputs, training=training)


def warnings_of(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train()
        train()
    return [str(w.message) for w in caught if "BatchNormalization layer" in str(w.message)]


@pytest.mark.parametrize(
    ("layer", "steps", "expected"),
    [
        pytest.param(Block, 2, 1, id="nested"),
        pytest.param(lambda: Renamed(name="inner", scale=False), 2, 1, id="subclass"),
        pytest.param(lambda: Block(trainable=False), 2, 0, id="frozen"),
        pytest.param(lambda: LayerNormalization(name="batch_normalization"), 2, 0, id="look-alike"),
        pytest.param(Block, 1, 0, id="no accumulation"),
    ],
)
def test_a_custom_loop_warns_once(layer, steps, expected):
    another_models = BatchNormalization()
    another_models.build((None, 4))
    model = network(accumulating(SGD, steps), [layer()])
    weights = model.trainable_weights
    messages = warnings_of(lambda: model.optimizer.apply([w * 0 for w in weights], weights))
    assert len(messages) == expected
    assert all("1 BatchNormalization layer(s), such as 'inner'" in each for each in messages)


@pytest.mark.parametrize(
    ("options", "flush"),
    [({}, False), ({}, True), ({"center": False, "scale": False}, True)],
    ids=["no callback", "callback", "only the callback can tell"],
)
def test_fit_warns_once(options, flush):
    model = network(accumulating(SGD), [Block(**options)])
    callbacks = [kj.FlushAccumulation()] if flush else []
    assert len(warnings_of(lambda: fit(model, X, Y, MICRO, callbacks=callbacks))) == 1

"""convert_to_mec gives an independent copy that computes the same with no native convolution."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_janus as kj
from tests.mec.oracle import assert_close, needs_tensorflow, normal

IMAGES = normal((2, 8, 8, 3))


class Block(keras.Layer):
    """Makes convolutions in its constructor, in a list, and in `build`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization()]

    def build(self, shape):
        self.stack[0].build(shape)
        self.stack[1].build((*shape[:-1], 4))
        self.last = layers.Conv2D(3, 1)
        self.last.build((*shape[:-1], 4))

    def call(self, x):
        return self.last(self.stack[1](self.stack[0](x)))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body = keras.Sequential([layers.Conv2D(3, 3), Block()])

    def call(self, x):
        return self.body(x)


def cube(x):
    return x**3


def nested():
    shared = layers.Conv2D(3, 3, padding="same", name="shared")
    inner = keras.Sequential(
        [keras.Input((8, 8, 3)), shared, layers.BatchNormalization()], name="inner"
    )
    inputs = keras.Input((8, 8, 3))
    return keras.Model(inputs, inner(inputs) + keras.ops.tanh(shared(inputs)))


def custom():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            Block(),
            layers.Lambda(lambda x: keras.ops.expand_dims(x, 1)),
            layers.TimeDistributed(layers.Conv2D(2, 3, activation=cube)),
        ]
    )


def forbid_native_convolution(monkeypatch):
    def refuse(*_):
        raise AssertionError("a Conv2D is left")

    monkeypatch.setattr(layers.Conv2D, "convolution_op", refuse)


@pytest.mark.parametrize("make", [nested, custom, Subclassed])
def test_the_copy_computes_the_same_without_conv2d(make, monkeypatch):
    model = make()
    model(IMAGES)
    model.set_weights([np.abs(normal(w.shape, i)) for i, w in enumerate(model.weights)])
    expected = model(IMAGES)
    lean = kj.convert_to_mec(model, max_workspace_bytes=1 << 20)
    assert type(lean) is type(model)
    with monkeypatch.context() as patch:
        forbid_native_convolution(patch)
        assert_close(lean(IMAGES), expected)
        with pytest.raises(AssertionError, match="a Conv2D is left"):
            model(IMAGES)
    lean.set_weights([np.zeros(w.shape) for w in lean.weights])
    assert_close(model(IMAGES), expected, tolerance=0)


@needs_tensorflow  # Eager JAX compiles each operation of its 53 layers.
def test_resnet50_gives_the_same_output(monkeypatch):
    model = keras.applications.ResNet50(
        weights=None, input_shape=(48, 48, 3), classifier_activation=None
    )
    images = normal((1, 48, 48, 3))
    expected = model(images)
    lean = kj.convert_to_mec(model)
    assert sum(isinstance(layer, kj.MECConv2D) for layer in lean.layers) == 53
    forbid_native_convolution(monkeypatch)
    assert_close(lean(images), expected)


def test_a_shared_layer_stays_shared():
    lean = kj.convert_to_mec(nested())
    assert lean.get_layer("shared") is lean.get_layer("inner").layers[0]


def test_options_and_compilation_survive_and_save(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 3, name="conv")])
    model.compile("sgd", "mse")
    lean = kj.convert_to_mec(model, algorithm="paper", threshold=7)
    assert lean.compiled
    assert lean.optimizer is not model.optimizer
    lean.save(tmp_path / "lean.keras")
    reloaded = keras.saving.load_model(tmp_path / "lean.keras").get_layer("conv")
    assert (type(reloaded), reloaded.algorithm, reloaded.threshold) == (kj.MECConv2D, "paper", 7)


def test_frozen_layers_stay_frozen():
    model = Subclassed()
    model(IMAGES)
    model.body.layers[1].stack[1].trainable = False
    model.body.layers[0].bias.trainable = False
    lean = kj.convert_to_mec(model)
    assert not lean.body.layers[1].stack[1].trainable
    assert [w.trainable for w in lean.weights] == [w.trainable for w in model.weights]


def test_a_subclass_of_conv2d_keeps_its_own_code():
    class Doubled(layers.Conv2D):
        def call(self, x):
            return 2 * super().call(x)

    model = keras.Sequential([keras.Input((8, 8, 3)), Doubled(2, 3)])
    assert type(kj.convert_to_mec(model).layers[0]) is Doubled


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match=r"must be a `keras\.Model`"):
        kj.convert_to_mec(layers.Conv2D(1, 1))
    with pytest.raises(ValueError, match="must be built"):
        kj.convert_to_mec(Subclassed())
    with pytest.raises(ValueError, match="Received: algorithm='fft'"):
        kj.convert_to_mec(nested(), algorithm="fft")
    with pytest.raises(ValueError, match="unknown height or width"):
        kj.convert_to_mec(
            keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(2, 3)]), algorithm="paper"
        )


def test_a_subclass_needs_no_config_and_trains_its_own_weights(monkeypatch):
    class Own(keras.Model):
        def __init__(self, base):
            super().__init__()
            self.base, self.dropout = base, layers.Dropout(0.1)
            self.forward = lambda x: self.base(x)

        def call(self, x):
            return self.dropout(self.forward(x))

    model = Own(keras.Sequential([layers.Conv2D(2, 3, kernel_regularizer="l2")]))
    model.base.add(layers.Dense(2))
    before = model(IMAGES)
    lean = kj.convert_to_mec(model)
    with monkeypatch.context() as patch:
        forbid_native_convolution(patch)
        assert_close(lean(IMAGES), before)
        assert_close(lean.losses[0], model.losses[0])
        lean.compile("sgd", "mse")
        lean.fit(IMAGES, np.ones(before.shape), verbose=0)
    assert np.abs(keras.ops.convert_to_numpy(lean(IMAGES) - before)).max() > 1e-3
    assert_close(model(IMAGES), before, tolerance=0)


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, kj.AccumAdam])
def test_a_plain_loss_and_a_schedule_without_config_train_the_copy_alike(optimizer):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 / keras.ops.cast(step + 1, "float32")

    def cubed_error(truth, guess):
        return keras.ops.mean(keras.ops.abs(truth - guess) ** 3, axis=-1)

    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 8), layers.Flatten()])
    metrics = [cubed_error, keras.metrics.MeanSquaredError()]
    model.compile(optimizer(learning_rate=Halving()), cubed_error, metrics=metrics)
    lean = kj.convert_to_mec(model)
    ours, theirs = (
        x.fit(IMAGES, np.ones((2, 2)), epochs=5, shuffle=False, verbose=0).history
        for x in (lean, model)
    )
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), rtol=1e-3)


def test_a_model_that_samples_is_not_refused():
    noisy = layers.Lambda(lambda x: x + keras.random.normal(keras.ops.shape(x)), (6, 6, 2))
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 3), noisy])
    assert type(kj.convert_to_mec(model).layers[0]) is kj.MECConv2D

"""`convert_to_mec`, `export_tflite` and `add` give the outputs of the model that the user holds."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_janus as kj
from keras_janus.export.conversion import run_file, serialize_whole
from keras_janus.models import copying
from keras_janus.models.classifier import load_keras_file, save_classifier
from keras_janus.models.loading import load_network
from keras_janus.models.tracing import to_numpy
from tests.mec.oracle import needs_tensorflow

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3)).astype(np.float32)


def adapted(**options):
    layer = layers.Normalization(**options)
    layer.adapt(PIXELS)
    return layer


def chain(*middle, **options):
    first = [keras.Input((8, 8, 3)), adapted(**options), layers.Conv2D(4, 3, **options)]
    pool = layers.GlobalAveragePooling2D(**options)
    return keras.Sequential([*first, *middle, pool, layers.Dense(3, **options)])


@keras.saving.register_keras_serializable("tests")
class Sorter(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.normalization = layers.Normalization()
        self.rest = [layers.Conv2D(4, 3), layers.GlobalMaxPooling2D(), layers.Dense(3)]

    def build(self, shape):
        for layer in (self.normalization, *self.rest):
            layer.build(shape)
            shape = layer.compute_output_shape(shape)

    def call(self, x):
        x = self.normalization(x)
        for layer in self.rest:
            x = layer(x)
        return x


def subclass():
    model = Sorter()
    model(PIXELS)
    model.normalization.adapt(PIXELS)
    return model


def half_base():
    images = keras.Input((8, 8, 3))
    base = chain(dtype="mixed_float16")
    return keras.Model(images, layers.Dense(3, dtype="float32")(base(images)))


def shared():
    images, conv = keras.Input((8, 8, 3), name="image"), layers.Conv2D(3, 3, padding="same")
    x = keras.Sequential([conv, layers.ReLU()])(conv(adapted()(images)))
    logits = layers.Dense(3)(layers.GlobalAveragePooling2D()(x))
    return keras.Model({"image": images}, {"classes": logits})


def functions():
    squared = layers.Conv2D(4, 1, activation=lambda x: x * x)
    return chain(squared, layers.Lambda(lambda x, gain: gain * ops.tanh(x), arguments={"gain": 2}))


def lora():
    model = chain()
    for layer in (model.layers[1], model.layers[-1]):
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(np.random.default_rng(0).normal(size=layer.lora_kernel_b.shape))
    return model


def quantised(mode, build=chain):
    model = build()
    with warnings.catch_warnings(action="ignore"):  # Of the layers that stay float.
        model.quantize(mode)
    return model


# How to build it, and the relative error that its own rounding explains.
MODELS = {
    "adapted": (chain, 1e-4),
    "subclass": (subclass, 1e-4),
    "float16 base": (half_base, 0.01),
    "bfloat16": (lambda: chain(dtype="mixed_bfloat16"), 0.06),
    "shared": (shared, 1e-4),
    "functions": (functions, 1e-4),
    "lora": (lora, 1e-4),
    "int8": (lambda: quantised("int8"), 0.02),
    "int8 subclass": (lambda: quantised("int8", subclass), 0.02),
    "int4": (lambda: quantised("int4"), 0.02),
}


def outputs(model, images):
    (only,) = keras.tree.flatten(model(copying.as_input(model, images), training=False))
    return to_numpy(only)


def by_mec(model, images, folder):
    return outputs(kj.convert_to_mec(model), images)


def by_tflite(model, images, folder):
    content = kj.export_tflite(model, folder / "model.tflite").read_bytes()
    (only,) = run_file(content, images).values()
    return only


def by_add(model, images, folder):
    path = save_classifier(load_network(model, preprocessing="raw"), folder / "copy.keras")
    return run_file(serialize_whole(load_keras_file(path), None), images)["logits"]


def error_of(route, model, images, folder):
    wanted = outputs(model, images)
    got = route(model, images, folder)
    np.testing.assert_array_equal(outputs(model, images), wanted)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


ROUTES = [by_mec, *(pytest.param(x, marks=needs_tensorflow) for x in (by_tflite, by_add))]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_each_route_gives_the_models_own_outputs(name, route, tmp_path):
    keras.utils.set_random_seed(0)
    build, limit = MODELS[name]
    assert error_of(route, build(), PIXELS, tmp_path) < limit


@pytest.mark.parametrize("route", ROUTES)
def test_a_copy_that_differs_is_refused(route, tmp_path, monkeypatch):
    def doubled(self, variable, copy=copying.Copier._variable):
        result = copy(self, variable)
        result.assign(2 * result)
        return result

    monkeypatch.setattr(copying.Copier, "_variable", doubled)
    with pytest.raises(ValueError, match=r"must agree with it|disagrees with Keras"):
        route(half_base(), PIXELS, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("route", ROUTES[1:])
def test_quantised_attention_is_refused_by_name(route, tmp_path):
    images = keras.Input((8, 8, 3))
    x = layers.Reshape((64, 3))(images)
    x = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(1, 4)(x, x))
    with pytest.raises(ValueError, match="attention that Keras has quantised"):
        route(quantised("int8", lambda: keras.Model(images, x)), PIXELS, tmp_path)


def application(name, side):
    """With random weights, and statistics under which each layer passes its input on."""
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).integers(0, 256, (8, side, side, 3)).astype(np.float32)
    options = {"weights": None, "classes": 5, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=(side, side, 3), **options)
    for layer in copying.all_layers(model):
        if isinstance(layer, layers.Normalization) and layer.weights:
            layer.adapt(images / 255)
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum, layer.epsilon = 0.0, 0.01
    model(images, training=True)
    return model, images[:2]


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetV2B0"])
def test_applications_keep_their_outputs(name, tmp_path):
    model, images = application(name, 32)
    assert np.ptp(outputs(model, images), axis=0).max() > 0.01  # The input matters.
    for route in (by_mec, by_tflite, by_add):
        assert error_of(route, model, images, tmp_path) < 1e-3

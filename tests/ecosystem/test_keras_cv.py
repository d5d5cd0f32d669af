import keras
import numpy as np
import pytest
from keras import layers

import keras_janus as kj
from tests.ecosystem.support import RNG, assert_close, assert_deploys, require, shaken

keras_cv = require("keras_cv")
IMAGES = RNG.uniform(-1, 1, (2, 16, 16, 3)).astype("float32")
PHOTOS = RNG.integers(256, size=(2, 16, 16, 3), dtype="uint8")


def first(x):
    return x[:, 0]


def trunk(**options):
    encoders = [keras_cv.layers.TransformerEncoder(16, 2, 24, **options) for _ in range(2)]
    return [keras_cv.layers.PatchingAndEmbedding(16, 4), *encoders]


def head():
    return [layers.LayerNormalization(), first, layers.Dense(5)]


def functional(*steps, shape=(16, 16, 3)):
    x = images = keras.Input(shape)
    for step in steps:
        x = step(x)
    return shaken(keras.Model(images, x))


def test_it_splits_prunes_and_exports(tmp_path):
    assert_deploys(functional(*trunk(), *head()), IMAGES, tmp_path)


HEADS = {
    "norm after the token": lambda: [first, layers.LayerNormalization(), layers.Dense(5)],
    "no norm": lambda: [first, layers.Dense(5, use_bias=False)],
    "features": lambda: head()[:2],
    "tanh layer": lambda: [*head()[:2], layers.Dense(8, "tanh"), layers.Dense(5)],
    "mean of all": lambda: [layers.LayerNormalization(), layers.GlobalAveragePooling1D()],
    "mean of patches": lambda: [
        lambda x: keras.ops.mean(x[:, 1:], axis=1),
        layers.LayerNormalization(center=False),
        layers.Dropout(0.5),
        layers.Dense(5),
    ],
}


@pytest.mark.parametrize("name", HEADS)
def test_the_usual_heads(name):
    model = functional(*trunk(activation=keras.activations.relu), *HEADS[name]())
    assert_close(kj.ViT.from_keras(model)(IMAGES), model(IMAGES))


def test_nested_and_sequential_models():
    steps = [keras.Sequential(trunk()), layers.GlobalAveragePooling1D(), layers.Dense(5)]
    model = shaken(keras.Sequential([keras.Input((16, 16, 3)), *steps]))
    assert_close(kj.ViT.from_keras(model)(IMAGES), model(IMAGES))


def test_a_model_that_rescales_keeps_taking_raw_pixels():
    normalization = layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.05, 0.06, 0.07])
    prefix = [layers.RandomFlip(), layers.Rescaling(1 / 255), normalization]
    model = functional(*prefix, *trunk(), *head())
    vit = kj.ViT.from_keras(model)
    np.testing.assert_array_equal(vit.preprocess(PHOTOS), PHOTOS)
    assert_close(vit(vit.preprocess(PHOTOS)), model(PHOTOS, training=False))


def test_a_model_that_resizes_does_so_in_its_copy():
    model = functional(layers.Resizing(8, 8), *trunk(), *head())
    assert_close(kj.ViT.from_keras(model)(IMAGES), model(IMAGES, training=False))


REFUSED = {
    r"extra \(Conv1D\)": lambda: [*trunk(), layers.Conv1D(16, 1, name="extra"), *head()],
    r"stem \(Conv2D\)": lambda: [layers.Conv2D(3, 1, name="stem"), *trunk(), *head()],
    "activation='tanh'": lambda: [*trunk(activation=keras.activations.tanh), *head()],
    "activation='elu'": lambda: [*trunk(), first, layers.Dense(8, "elu"), layers.Dense(5)],
    "'num_heads': 4": lambda: [*trunk(), keras_cv.layers.TransformerEncoder(16, 4, 24), *head()],
    r"shapes=\[\(None, 17, 16\)\]": trunk,
    "relative_error=": lambda: [*trunk(), layers.GlobalMaxPooling1D(), layers.Dense(5)],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_converted_is_named(message):
    with pytest.raises(ValueError, match=message):
        kj.split(functional(*REFUSED[message]()), 1)

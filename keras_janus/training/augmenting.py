"""Turning and relighting training images."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf


def augmentation() -> Callable[[np.ndarray], np.ndarray]:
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

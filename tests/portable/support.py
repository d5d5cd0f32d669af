import json
import zipfile

import keras
import numpy as np

from keras_janus.core.task import TASKS
from keras_janus.models.loading import load_network


def described(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("keras_janus.json"))


def keras_outputs(model, image):
    """What a whole model's portable file should give for one image."""
    logits = keras.ops.convert_to_numpy(model(model.preprocess(image)))[0]
    return logits if model.output_kind == "embedding" else TASKS[model.output_kind].scores(logits)


def noise(model, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*model.preprocessing.size, 3), np.uint8)


def small_network(channels=3, last="softmax", labels="abcdefg"):
    """A `Classifier` with the layers of a MobileNet, which takes 12x10 pixels."""
    keras.utils.set_random_seed(0)
    parts = [
        keras.Input((12, 10, channels)),
        keras.layers.Conv2D(64, 3, activation="hard_silu"),
        keras.layers.DepthwiseConv2D(3, strides=2),
        keras.layers.Conv2D(64, 1, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(
            len(labels), last, kernel_initializer=keras.initializers.RandomNormal(0, 3)
        ),
    ]
    recipe = "torch" if channels == 3 else "tf"
    return load_network(keras.Sequential(parts), labels=list(labels), preprocessing=recipe)

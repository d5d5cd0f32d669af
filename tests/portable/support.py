import json
import zipfile

import keras
import numpy as np

from keras_janus.core.outputs import scores


def described(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("keras_janus.json"))


def keras_outputs(model, image):
    """What a whole model's portable file should give for one image."""
    logits = keras.ops.convert_to_numpy(model(model.preprocess(image)))[0]
    return logits if model.output_kind == "embedding" else scores(logits, model.output_kind)


def noise(model, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*model.preprocessing.size, 3), np.uint8)

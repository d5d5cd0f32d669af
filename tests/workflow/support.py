from pathlib import Path

import keras
import numpy as np
from PIL import Image

RELEASED = Path(__file__).parents[1] / "data" / "formats" / "trained-7d42461"
GAIN = 12


def colour_network(name="colours"):
    """Its logits are the mean red, green and blue of a 10 x 10 picture's top eight rows."""
    layers = keras.layers
    pool = [layers.Cropping2D(((0, 2), (0, 0))), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((10, 10, 3)), *pool, layers.Dense(3)], name=name)
    model.layers[-1].set_weights([GAIN * np.eye(3), np.zeros(3)])
    return model


def colour_logits(path):
    """Those of `colour_network`, by Pillow alone, in the bundle's order: blue, green, red."""
    pixels = np.asarray(Image.open(path).resize((10, 10), Image.Resampling.BILINEAR))
    return GAIN * pixels[:8].mean(axis=(0, 1))[::-1] / 255


def names(bundle):
    return {network["variant"] for network in bundle.info()["networks"]}

"""Simulated camera scenes, made from one photo."""

import io

import numpy as np
from PIL import Image

SIDE = 224


def filmed(photo, *, noise=3.0, light=1.0, pan=0.0, zoom=1.0, thing=0, quality=None, rng):
    """One frame: `pan` is in pixels, and `thing` the side of a square that stands in the scene."""
    width, height = photo.size
    span, shift = 0.8 / zoom, 0.8 * pan / SIDE
    left, top = (0.42 - span / 2 + shift) * width, (0.5 - span / 2) * height
    box = (left, top, left + span * width, top + span * height)
    pixels = np.array(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box), np.float32)
    if thing:
        row, column = rng.integers(0, SIDE - thing, 2)
        behind = pixels[row : row + thing, column : column + thing]
        colour = behind.mean(axis=(0, 1))
        behind[:] = colour + (60 if colour.mean() < 128 else -60)
    pixels = pixels * light + noise * rng.standard_normal(pixels.shape, np.float32)
    frame = np.rint(pixels).clip(0, 255).astype(np.uint8)
    if quality is None:
        return frame
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


# A second frame's settings, and whether it must be computed. Both frames share noise and quality.
CHANGES = {
    "Sensor noise of 3 levels": ({}, False),
    "Sensor noise of 12 levels": ({"noise": 12}, False),
    "Noise, as JPEG of quality 60": ({"quality": 60}, False),
    "Light falls by 5%": ({"light": 0.95}, False),
    "Light rises by 5%": ({"light": 1.05}, False),
    "Light falls by half": ({"light": 0.5}, True),
    "An object of 8 pixels": ({"thing": 8}, True),
    "An object of 8 pixels, in noise of 12": ({"thing": 8, "noise": 12}, True),
    "An object of 8 pixels, as light falls by 5%": ({"thing": 8, "light": 0.95}, True),
    "The camera pans by half a pixel": ({"pan": 0.5}, True),
    "The camera pans by 3 pixels": ({"pan": 3}, True),
    "The camera zooms by 0.5%": ({"zoom": 1.005}, True),
}


def pair(photo, settings, rng):
    shared = {key: settings[key] for key in settings.keys() & {"noise", "quality"}}
    return [(0.0, filmed(photo, **shared, rng=rng)), (0.1, filmed(photo, **settings, rng=rng))]

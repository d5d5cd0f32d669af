"""Made-up pictures on which to compare an exported file with Keras.

They have what photos have and noise lacks, so that tokens differ and merge as in a photo:
flat and shaded areas of every size, sharp edges, and a little grain.
"""

import numpy as np

_DISCS = 60


def probe_images(shape: tuple[int, ...], count: int) -> np.ndarray:
    """Seeded inputs from -1 to 1. `shape` ends in height, width and channels."""
    rng, frame = np.random.default_rng(0), (1, 1, *shape)[-3:]
    frames = count * int(np.prod(shape[:-3]))
    pictures = [_picture(rng, *frame) for _ in range(frames)]
    return np.array(pictures, np.float32).reshape(count, *shape)


def _picture(rng: np.random.Generator, height: int, width: int, channels: int) -> np.ndarray:
    y, x = np.mgrid[:height, :width] / max(height, width)
    picture = np.zeros((height, width, channels))
    for radius in 1.5 / np.arange(1, _DISCS + 1) ** 0.9:  # The first covers the picture.
        down, across = y - rng.uniform(0, y.max()), x - rng.uniform(0, x.max())
        inside = np.hypot(down, across) < radius
        colour = rng.uniform(-0.6, 0.6) + rng.normal(0, 0.2, channels)
        shade = (rng.normal() * down + rng.normal() * across) * 0.2 / radius
        picture[inside] = colour + shade[inside, None]
    return (picture + rng.normal(0, 0.03, (height, width, 1))).clip(-1, 1)

"""The demo's images: crops of the one photo that is installed with Matplotlib."""

from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from keras_janus.datasets.entries import Entry

VIEWS = 24
_LEAST_SIDE = 0.5
_ZOOMS = (1, 1.5, 2, 3, 5)
_ZOOM_TOWARDS = (0.85, 0.6)  # Across and down: a shoulder, which alone is hard to name.


def sample_photo() -> Path:
    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def write_views(folder: Path) -> list[Entry]:
    """Square crops at seeded places, with from half to all of the photo's shorter side."""
    rng, entries = np.random.default_rng(0), []
    with Image.open(sample_photo()) as photo:
        for number in range(1, VIEWS + 1):
            side = round(rng.uniform(_LEAST_SIDE, 1) * min(photo.size))
            left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
            path = folder / f"{number}.bmp"
            photo.crop((left, top, left + side, top + side)).save(path)
            entries.append(Entry(name=str(number), path=path))
    return entries


def close_ups() -> Iterator[tuple[float, Image.Image]]:
    """The photo at rising zooms, until there is little left to recognise."""
    with Image.open(sample_photo()) as photo:
        for zoom in _ZOOMS:
            size = np.divide(photo.size, zoom)
            corner = (photo.size - size) * _ZOOM_TOWARDS
            yield zoom, photo.crop((*corner, *(corner + size)))

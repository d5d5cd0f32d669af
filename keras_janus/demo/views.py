"""The demo's images: crops of the one photo that is installed with Matplotlib."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from keras_janus.datasets.image_lists import Entry

VIEWS = 24
_LEAST_SIDE = 0.5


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

"""The training images, read from disk each time that they are needed."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from keras_janus.core.threads import resolve_threads
from keras_janus.media.images import load_image
from keras_janus.media.inputs import input_pixels
from keras_janus.media.preprocessing import Preprocessing

logger = logging.getLogger("keras_janus")

_LEAST_AREA = 0.4


class Photos:
    """View 0 is what the model sees of an image, and view 1 its mirror image.

    Later views are crops, the odd ones mirrored. They come last, since a crop is enlarged, and so
    is softer than what the model will see. A view is the same each time. Clips are only mirrored.
    """

    def __init__(
        self, paths: Sequence[Path], preprocessing: Preprocessing, shape: tuple[int, ...]
    ) -> None:
        self.paths, self._preprocessing, self._shape = paths, preprocessing, shape
        self._unreadable: set[int] = set()

    def __len__(self) -> int:
        return len(self.paths)

    def seen_by(self, preprocessing: Preprocessing, shape: tuple[int, ...]) -> "Photos":
        """The same images for another model."""
        other = Photos(self.paths, preprocessing, shape)
        other._unreadable = self._unreadable
        return other

    def read(self, numbers: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these views could be read, as places in `numbers`, and their 8-bit pixels.

        View `v` of image `i` has the number `v * len(self) + i`. A bad image is reported once.
        """
        with ThreadPoolExecutor(resolve_threads(None)) as pool:
            views = list(pool.map(self._readable, map(int, numbers)))
        if len(self._unreadable) == len(self):
            raise ValueError(f"None of {len(self)} images can be read, such as {self.paths[0]}")
        good = [place for place, view in enumerate(views) if view is not None]
        pixels = np.array([views[place] for place in good], np.uint8)
        return np.array(good, int), pixels.reshape(-1, *self._shape)

    def _readable(self, number: int) -> np.ndarray | None:
        view, index = divmod(number, len(self))
        if index in self._unreadable:
            return None
        try:
            return self._view(self.paths[index], view, np.random.default_rng(number))
        except ValueError as error:
            if index not in self._unreadable:
                self._unreadable.add(index)
                logger.warning("Skipped. %s", error)
            return None

    def _view(self, path: Path, view: int, random: np.random.Generator) -> np.ndarray:
        if view < 2 or len(self._shape) == 4:
            pixels = input_pixels(path, self._preprocessing, self._shape)
            return pixels[..., ::-1, :] if view % 2 else pixels
        image = _cropped(load_image(path, min_side=self._preprocessing.min_side), random)
        return self._preprocessing.pixels(ImageOps.mirror(image) if view % 2 else image)


def _cropped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    side, stretch = math.sqrt(random.uniform(_LEAST_AREA, 1)), math.exp(random.uniform(-0.1, 0.1))
    size = np.ceil(np.minimum([side * stretch, side / stretch], 1) * image.size).astype(int)
    corner = random.integers(image.size - size + 1)
    return image.crop((*corner.tolist(), *(corner + size).tolist()))

"""The training images, read from disk each time, and a model's features for them."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from keras_janus.core.geometry import Activations
from keras_janus.core.saved_work import Arrays, Run
from keras_janus.core.terminal import track_batches
from keras_janus.core.threads import resolve_threads
from keras_janus.export.litert_writer import serialize
from keras_janus.export.stages import stage_functions
from keras_janus.media.images import load_image
from keras_janus.media.inputs import input_pixels
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.variants import features_of
from keras_janus.models.vit import ViT
from keras_janus.runtime.backends import LiteRTFile
from keras_janus.runtime.engine import Engine, NamedStages, embedding_stage
from keras_janus.runtime.pool import WorkerPool

logger = logging.getLogger("keras_janus")

# From a batch of 8-bit pixels to a row for each.
Forward = Callable[[np.ndarray], np.ndarray]

_LEAST_AREA = 0.4
_BATCH = 16
_LEAST_PHOTOS = 256  # However little time is left: a model made from fewer is of no use.


class Features(NamedTuple):
    """A model's outputs for the views of these `numbers`, at `seconds` a view."""

    numbers: np.ndarray
    values: np.ndarray
    seconds: float = 0


class Photos:
    """View 0 is what the model sees of an image, and view 1 its mirror image.

    Later views are crops, the odd ones mirrored. They come last, since a crop is enlarged, and so
    is softer than what the model will see. A view is the same each time. Clips are only mirrored.
    """

    def __init__(
        self, paths: Sequence[Path], preprocessing: Preprocessing, shape: tuple[int, ...]
    ) -> None:
        self.paths, self.preprocessing, self._shape = paths, preprocessing, shape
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

    def through(
        self,
        function: Forward,
        count: int,
        title: str,
        batch_size: int = _BATCH,
        is_enough: Callable[[int], bool] = lambda _found: False,
    ) -> Features:
        """What `function` gives for those of the first `count` photos that can be read."""
        numbers: list[int] = []
        rows: list[np.ndarray] = []
        for start in track_batches(count, batch_size, title):
            found, pixels = self.read(range(start, min(start + batch_size, count)))
            if len(found):
                numbers.extend(start + found)
                rows.extend(function(pixels))
            if is_enough(len(rows)):
                break
        return Features(np.array(numbers), np.array(rows))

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
            pixels = input_pixels(path, self.preprocessing, self._shape)
            return pixels[..., ::-1, :] if view % 2 else pixels
        image = _cropped(load_image(path, min_side=self.preprocessing.min_side), random)
        return self.preprocessing.pixels(ImageOps.mirror(image) if view % 2 else image)


def _cropped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    side, stretch = math.sqrt(random.uniform(_LEAST_AREA, 1)), math.exp(random.uniform(-0.1, 0.1))
    size = np.ceil(np.minimum([side * stretch, side / stretch], 1) * image.size).astype(int)
    corner = random.integers(image.size - size + 1)
    return image.crop((*corner.tolist(), *(corner + size).tolist()))


def inference(model: keras.Model, photos: Photos) -> Forward:
    """`model` on batches of `photos`. Its own `predict` would keep the graph of a training."""
    forward = tf.function(partial(model, training=False), autograph=False)
    return lambda pixels: forward(photos.preprocessing.normalize(pixels)).numpy()


@contextmanager
def extractor(model: ViT) -> Iterator[Forward]:
    """Gives what `model`'s classifier reads.

    On a GPU Keras runs `model`. On a CPU the edge's int8 engine does, in a third of the time.
    """
    backbone, normalize = features_of(model), model.preprocessing.normalize
    if tf.config.list_logical_devices("GPU"):
        yield lambda pixels: backbone.predict_on_batch(normalize(pixels))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "features.tflite")
        path.write_bytes(
            serialize(stage_functions(backbone, {embedding_stage(None): backbone}), "int8")
        )
        pool = WorkerPool.sharing(None, partial(_engine, path, model))

        def run(frame: np.ndarray) -> np.ndarray:
            with pool.borrowed() as engine:
                return engine.run(Activations(0, frame), model.schedule).values

        yield lambda pixels: np.stack(pool.map(run, list(normalize(pixels))))
        pool = WorkerPool()  # Frees the engines, which `run` would keep.


def _engine(path: Path, model: ViT, threads: int) -> Engine:
    stages = NamedStages(LiteRTFile(path, threads, ()), model.geometry.num_special)
    return Engine("litert", {None: (stages, model.geometry)})


def cached_features(
    model: ViT, photos: Photos, most: int, run: Run, share: float, least: int = 0
) -> Features:
    """The features of as many views of `photos` as `share` of the time allows, in their order.

    They are `most` at most, and cover the first `least` photos.
    """
    cached = run.load("features")
    if not cached or (run.done("features") < 1 and cached["reached"] < most):
        least = min(max(least, _LEAST_PHOTOS), len(photos), most)
        cached = _more_features(model, photos, range(least, most), run, share)
    if (reached := int(cached["reached"])) < min(len(photos), most):
        logger.warning(
            "There was time to run the model on only %d of the %d images. More minutes bring more",
            reached,
            len(photos),
        )
    return Features(cached["numbers"], cached["features"], float(cached["seconds"]))


def _more_features(model: ViT, photos: Photos, wanted: range, run: Run, share: float) -> Arrays:
    """Goes on from the saved features, to a number of views within `wanted`."""
    saved = run.load("features")
    numbers, features = list(saved.get("numbers", ())), list(saved.get("features", ()))
    reached, seconds = int(saved.get("reached", 0)), list[float]()

    def state() -> Arrays:
        return {
            "numbers": np.array(numbers),
            "features": np.array(features),
            "reached": np.array(reached),
            "seconds": np.array(np.median(seconds)),
        }

    def add_batch() -> None:
        nonlocal reached
        begun, batch = run.spent, np.arange(reached, min(reached + _BATCH, wanted.stop))
        found, pixels = photos.read(batch)
        if len(found):
            numbers.extend(batch[found].tolist())
            features.extend(extract(pixels).astype(np.float16))
        reached += len(batch)
        seconds.append((run.spent - begun) / len(batch))

    with extractor(model) as extract:
        # Counted from here, since loading may have taken much of the run on a busy machine.
        allowed = share * run.seconds * (1 - run.done("features"))
        until = run.spent + min(allowed, max(share, 0.5) * run.left)
        for _ in run.steps("features", "Running the model on the images", until, state):
            add_batch()
            while reached < wanted.stop and (reached < wanted.start or not numbers):
                add_batch()
            if reached >= wanted.stop:
                run.finish("features", state())
                break
    return state()

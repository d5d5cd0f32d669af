"""What a model's classifier reads, for many images, as fast as this machine gives it."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_janus.core.activations import Activations
from keras_janus.core.progress import track
from keras_janus.core.saved_work import Arrays
from keras_janus.export.litert_writer import serialize
from keras_janus.export.stages import stage_functions
from keras_janus.runtime import litert
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.stages import NamedStages, embedding_stage
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.vit.model import ViT
from keras_janus.vit.variants import features_of

logger = logging.getLogger("keras_janus")

# From a batch of the model's resized 8-bit pixels.
Extract = Callable[[np.ndarray], np.ndarray]

_BATCH = 16
_LEAST_PHOTOS = 256  # However little time is left: a model made from fewer is of no use.


@contextmanager
def extractor(model: ViT) -> Iterator[Extract]:
    """On a GPU Keras runs `model`. On a CPU the edge's int8 engine does, in a third of the time."""
    backbone, normalize = features_of(model), model.preprocessing.normalize
    if tf.config.list_logical_devices("GPU"):
        yield lambda pixels: backbone.predict_on_batch(normalize(pixels))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "features.tflite")
        path.write_bytes(
            serialize(stage_functions(backbone, {embedding_stage(None): backbone}), "int8")
        )
        pool = EnginePool.sharing(None, partial(_engine, path, model))

        def run(frame: np.ndarray) -> np.ndarray:
            with pool.borrowed() as engine:
                return engine.run(Activations(0, frame), model.schedule).values

        yield lambda pixels: np.stack(pool.map(run, list(normalize(pixels))))
        pool = EnginePool()  # Frees the engines, which `run` would keep.


def _engine(path: Path, model: ViT, threads: int) -> Engine:
    stages = NamedStages(litert.open_file(path, threads, ()), model.geometry.num_special)
    return Engine("litert", {None: (stages, model.geometry)})


def all_features(
    model: ViT, sets: Iterable[tuple[Photos, int]], description: str
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For so many first photos of each set: which can be read, and the features of those."""
    results = []
    with extractor(model) as extract:
        for photos, count in sets:
            numbers, features = [], []
            for start in track(range(0, count, _BATCH), description):
                found, pixels = photos.read(range(start, min(start + _BATCH, count)))
                numbers += (start + found).tolist()
                features += list(extract(pixels)) if len(found) else []
            results.append((np.array(numbers), np.array(features)))
    return results


def cached_features(
    model: ViT, photos: Photos, most: int, run: Run, share: float, least: int = 0
) -> Arrays:
    """The `features` of as many views of `photos` as `share` of the time allows, in their order.

    They are `most` at most, and cover the first `least` photos. `numbers` says which views they
    are, and `seconds` is the time that one took.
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
    return cached


def _more_features(model: ViT, photos: Photos, wanted: range, run: Run, share: float) -> Arrays:
    """Goes on from the saved features, to a number of views within `wanted`."""
    saved = run.load("features")
    numbers, features = (list(saved.get(name, ())) for name in ("numbers", "features"))
    reached, seconds = int(saved.get("reached", 0)), list[float]()

    def state() -> Arrays:
        known = numbers, features, reached, np.median(seconds)
        names = "numbers", "features", "reached", "seconds"
        return dict(zip(names, map(np.array, known), strict=True))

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

"""What a model's classifier reads, for many images, as fast as this machine gives it."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_janus.core.activations import Activations
from keras_janus.core.progress import track
from keras_janus.core.quality import fingerprint
from keras_janus.core.threads import resolve_threads
from keras_janus.export.litert_writer import serialize
from keras_janus.export.stages import stage_functions
from keras_janus.runtime import litert
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.stages import NamedStages, embedding_stage
from keras_janus.training.photos import Photos
from keras_janus.training.run import Arrays, Run
from keras_janus.vit.model import ViT
from keras_janus.vit.variants import features_of

# From a batch of the model's resized 8-bit pixels.
Extract = Callable[[np.ndarray], np.ndarray]

_BATCH = 16
_MOST_UNREACHED = 5000  # Bounds the reading, which the run's minutes do not allow for.
_CACHED = ("numbers", "features", "fingerprints")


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
        engines = [_engine(path, model) for _ in range(resolve_threads(None))]

        def run(engine: Engine, frames: np.ndarray) -> list[np.ndarray]:
            return [engine.run(Activations(0, x), model.schedule).values.copy() for x in frames]

        def extract(pixels: np.ndarray) -> np.ndarray:
            shares = pool.map(run, engines, np.array_split(normalize(pixels), len(engines)))
            return np.stack([row for share in shares for row in share])

        with ThreadPoolExecutor(len(engines)) as pool:
            yield extract
        engines.clear()


def _engine(path: Path, model: ViT) -> Engine:
    stages = NamedStages(litert.open_file(path, 1, ()), model.geometry.num_special)
    return Engine("litert", {None: (stages, model.geometry)})


def all_features(model: ViT, photos: Photos) -> tuple[np.ndarray, np.ndarray]:
    """Which of `photos` can be read, and the features of those."""
    numbers, features = [], []
    with extractor(model) as extract:
        for start in track(range(0, len(photos), _BATCH), "Running held-out images"):
            found, pixels = photos.read(range(start, min(start + _BATCH, len(photos))))
            numbers += (start + found).tolist()
            features += list(extract(pixels)) if len(found) else []
    return np.array(numbers), np.array(features)


def cached_features(model: ViT, photos: Photos, most: int, run: Run, until: float) -> Arrays:
    """The `features` of as many views of `photos` as time allows, up to `most`, in their order.

    `numbers` says which views they are, `seconds` is the time that one took, and `fingerprints`
    tell the images again.
    """
    saved = run.load("features")
    if saved.get("done", 0) >= 1:
        return saved
    found_so_far = {name: list(saved.get(name, ())) for name in _CACHED}
    numbers, features, fingerprints = found_so_far.values()
    start = int(numbers[-1]) + 1 if numbers else 0
    seconds: list[float] = []

    def state() -> Arrays:
        known = {name: np.array(values) for name, values in found_so_far.items()}
        return known | {"seconds": np.array(np.median(seconds))}

    with extractor(model) as extract:
        for _ in run.steps("features", "Running the model on the images", until, state):
            begun, found = run.spent, np.zeros(0, int)
            while not len(found) and start < most:
                wanted, start = np.arange(start, min(start + _BATCH, most)), start + _BATCH
                found, pixels = photos.read(wanted)
            if len(found):
                numbers += wanted[found].tolist()
                features += list(extract(pixels).astype(np.float16))
                fingerprints += map(fingerprint, pixels[wanted[found] < len(photos)])
            seconds.append((run.spent - begun) / _BATCH)
            if start >= most:
                run.finish("features", state())
                break
    return state()


def training_fingerprints(photos: Photos, run: Run) -> frozenset[int]:
    """Those of the images whose features `run` has, and of some thousands that it did not reach.

    The student never saw the latter, but a fine-tuned original usually did.
    """
    cached = run.load("features")
    found, first = set(cached["fingerprints"].tolist()), int(cached["numbers"][-1]) + 1
    rest = range(first, min(first + _MOST_UNREACHED, len(photos)))
    for start in range(0, len(rest), _BATCH):
        found.update(map(fingerprint, photos.read(rest[start : start + _BATCH])[1]))
    return frozenset(found)

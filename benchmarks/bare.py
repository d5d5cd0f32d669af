"""Yardsticks: a job's decoding and runtime, with nothing of ours around them."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 224, 224


def small_network(bundle, threads):
    """From an image to the outputs of the bundle's MobileNetV3, on LiteRT."""
    from ai_edge_litert.interpreter import Interpreter

    (path,) = Path(bundle).glob("network-*.tflite")
    run = Interpreter(str(path), num_threads=threads).get_signature_runner()
    return lambda image: run(pixels=normalised(image)[None])["logits"]


def normalised(image):
    pixels = image.convert("RGB").resize(SIZE, Image.Resampling.BICUBIC)
    return np.asarray(pixels, np.float32) / 127.5 - 1


def classify(bundle, photos):
    def worker():
        run = small_network(bundle, 1)
        return lambda path: run(Image.open(path))

    on_two_cores([worker] * 2, _listed(photos))


def watch(bundle, video):
    import av

    run = small_network(bundle, 2)
    with av.open(video) as container:
        for frame in container.decode(video=0):
            run(Image.fromarray(frame.to_ndarray(width=224, height=224, format="rgb24")))


def vit(bundle, every_level=False):
    """From a file to the ViT's outputs. Its own file holds stages, so this takes our loop."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.core.plan import default_levels
    from keras_janus.runtime.registry import open_engine

    def run(path):
        pixels = np.asarray(Image.open(path).convert("RGB").resize(SIZE))
        for level in levels if every_level else levels[:1]:
            engine.run(level.network.frame(pixels), level.schedule, network=level.network.name)

    engine = open_engine(opened := BundleFolder.open(bundle), threads=1)
    levels = default_levels(opened.manifest.networks)
    return run


def model(bundle, photos, every_level=False):
    on_two_cores([lambda: vit(bundle, every_level)] * 2, _listed(photos))


def on_two_cores(workers, paths):
    """Each of `workers` makes a function, which gets every other path on a thread of its own."""

    def work(make, share):
        if share:
            list(map(make(), share))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, workers, (paths[::2], paths[1::2])))


def checksums(folder):
    for path in filter(Path.is_file, Path(folder).iterdir()):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def copy(source, target):
    checksums(shutil.copytree(source, target, dirs_exist_ok=True))


def _listed(photos):
    return sorted(filter(Path.is_file, Path(photos).rglob("*")))

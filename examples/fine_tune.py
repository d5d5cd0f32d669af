"""Fine-tune a pretrained ViT on your own images, then serve it and classify across a split.

    pip install ".[examples]"
    python examples/fine_tune.py [FOLDER] [--alpha 0.1] [--out DIR] [--quick]

FOLDER holds one folder of images for each class. Without it, the images are scikit-learn's
handwritten digits: expect the held-out accuracy to go from chance to over 95% in a few minutes.
"""

import argparse
import math
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import keras
import keras_cv
import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_digits

import keras_janus as kj

TINY_CHECKPOINT = Path(__file__).resolve().parents[1] / "tests/data/checkpoints/dinov2"
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="one folder of images a class")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a hub id or a folder")
    parser.add_argument("--size", type=int, help="the images' side (default: 224; 56 for digits)")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="images in memory at once")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in one update")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--alpha", type=float, default=0.0, help="train and serve with pruning")
    parser.add_argument("--out", type=Path, help="keep model.keras and bundle/ here")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    arguments = parser.parse_args()
    if arguments.folder and not arguments.folder.is_dir():
        parser.error(f"there is no folder at {arguments.folder}")
    if arguments.quick:
        arguments.model, arguments.size, arguments.learning_rate = TINY_CHECKPOINT, 32, 3e-3
    arguments.size = arguments.size or (224 if arguments.folder else 56)
    return arguments


def write_digits(folder):
    digits = load_digits()
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / names[digit] / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((255 - ink * 255 / 16).astype("uint8"))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(path)
    return folder


def find_images(folder):
    suffixes = {".avif", ".bmp", ".gif", ".heic", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    return sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in suffixes)


def list_images(folder):
    """The labels, and the `(path, class)` pairs to train on and to hold out: a fifth of each."""
    folders = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    classes = {path.name: files for path in folders if (files := find_images(path))}
    counts = {label: len(files) for label, files in classes.items()}
    if len(counts) < 2 or min(counts.values()) < 2:
        sys.exit(f"{folder} must hold two or more folders of two or more images. Found: {counts}")
    rng, train, held_out = np.random.default_rng(0), [], []
    for target, files in enumerate(classes.values()):
        for rank, index in enumerate(rng.permutation(len(files))):
            (train if rank % 5 else held_out).append((files[index], target))
    return list(classes), train, held_out


def batches(model, examples, batch_size, training=False):
    recipe = model.preprocessing
    pixels = np.stack([recipe.pixels(path) for path, _ in examples])
    data = tf.data.Dataset.from_tensor_slices((pixels, [target for _, target in examples]))
    augment = keras_cv.layers.RandAugment((0, 255), augmentations_per_image=1, magnitude=0.2)

    def prepare(images, targets):
        images = tf.cast(images, "float32")
        images = augment(images, training=True) if training else images
        return (images * recipe.scale - recipe.mean) / recipe.std, targets

    data = data.shuffle(len(examples)) if training else data
    return data.batch(batch_size).map(prepare).prefetch(1)


def report(stage, model, held_out):
    hits = [model.predict_on_batch(x).argmax(axis=-1) == y.numpy() for x, y in held_out]
    print(f"Held-out accuracy {stage}: {np.concatenate(hits).mean():.1%}")


def fit_classifier(model, train, preset):
    """Trains the new classifier alone, so that its first wild gradients spare the backbone."""
    same = {"image_shape": model.image_shape, "pooling": model.pooling, "schedule": model.schedule}
    backbone = kj.ViT.from_preset(preset, num_classes=0, **same)
    features, targets = zip(*((backbone.predict_on_batch(x), y) for x, y in train), strict=True)
    classifier = keras.Sequential([model.get_layer("head").classifier])
    classifier.compile(keras.optimizers.Adam(1e-3), LOSS, steps_per_execution=8)
    classifier.fit(np.concatenate(features), np.concatenate(targets), epochs=20, verbose=0)


def fine_tune(model, train, arguments):
    # A schedule counts updates, not batches.
    updates = arguments.epochs * math.ceil(len(train) / arguments.accumulate)
    warmup = updates // 10
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, updates - warmup, warmup_target=arguments.learning_rate, warmup_steps=warmup
    )
    model.compile(
        optimizer=kj.AccumAdam(rate, grad_accum_steps=arguments.accumulate, global_clipnorm=1.0),
        loss=LOSS,
        metrics=["accuracy"],
    )
    flush = kj.FlushAccumulation(when="epoch")
    model.fit(train, epochs=arguments.epochs, callbacks=[flush], shuffle=False, verbose=2)


@contextmanager
def serving(bundle):
    """Runs `keras-janus serve` on a free port, and gives its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, "-m", "keras_janus", "serve", bundle, "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            give_up = time.monotonic() + 300
            while True:
                try:
                    direct.open(f"{url}/v2/health/ready", timeout=5).close()
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > give_up:
                        sys.exit("The server did not start.")
                    time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def main(arguments, scratch):
    keras.utils.set_random_seed(0)
    labels, train, held_out = list_images(arguments.folder or write_digits(scratch / "digits"))
    print(f"{len(labels)} classes: {len(train)} images to train on, {len(held_out)} held out")
    shape = (arguments.size, arguments.size, 3)
    model = kj.ViT.from_preset(arguments.model, labels=labels, image_shape=shape)
    model = kj.prune(model, arguments.alpha)

    test = batches(model, held_out, arguments.batch_size)
    report("before", model, test)
    fit_classifier(model, batches(model, train, arguments.batch_size), arguments.model)
    report("with only the classifier trained", model, test)
    fine_tune(model, batches(model, train, arguments.batch_size, training=True), arguments)
    report("after", model, test)

    out = arguments.out or scratch
    out.mkdir(parents=True, exist_ok=True)
    # A fresh view of the same weights leaves the optimizer's state out of the file.
    kj.prune(model).save(out / "model.keras")
    bundle = kj.export_bundle(keras.saving.load_model(out / "model.keras"), out / "bundle")

    plan = {"point": model.num_layers // 2, "alpha": arguments.alpha}
    with serving(bundle) as url, kj.Client(bundle, url, fallback="on_failure", **plan) as client:
        results = [(client.classify(path), path, labels[target]) for path, target in held_out]
    for result, path, label in results[:: math.ceil(len(results) / 5)]:
        print(f"{label}/{path.name}: {result.label}, answered by the {result.answered_by}")
    accuracy = np.mean([result.label == label for result, _, label in results])
    remote = sum(result.answered_by == "cloud" for result, _, _ in results)
    print(
        f"Held-out accuracy, int8 edge and split after block {plan['point']}: {accuracy:.1%} "
        f"({remote} of {len(results)} answered by the cloud)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(parse_arguments(), Path(temporary))

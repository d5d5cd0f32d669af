"""Writes taught bundles and a device, and pins the answers of every stored bundle.

It ran once, on commit c3914ef: python make_taught_fixtures.py tests/data/formats
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_janus as kj
from tests.teaching.support import COLOURS, OWN, paint
from tests.workflow.support import colour_network

PICTURE = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)


def pinned(folder):
    """What a client and `info` say of a bundle, and the pictures that it gives back."""
    bundle, told = kj.Bundle(folder), kj.Bundle(folder).info()
    pins = {key: told[key] for key in ("model_hash", "model", "former_model", "classes", "lessons")}
    with kj.Client(bundle, runtime="litert", threads=1) as client:
        pins["logits"] = client.classify(PICTURE).logits.tolist()
    with tempfile.TemporaryDirectory() as copies:
        if told["lessons"]:
            bundle.write_lessons(copies)
        pins["pictures"] = {
            str(path.relative_to(copies)): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            for path in sorted(Path(copies).glob("*/*"))
        }
    return pins


def embedder(folder, side, width, photos):
    model = kj.ViT((side, side, 3), 8, 1, 2, width, width, pooling="mean")
    bundle = kj.Bundle(kj.export_bundle(model, folder, quantize=None))
    bundle.teach(photos)
    return bundle


def main(formats, scratch):
    keras.utils.set_random_seed(0)
    folder, photos = formats / "taught-c3914ef", paint(scratch / "taught", OWN, 4)
    first, source = (
        embedder(scratch / "first", 16, 8, photos),
        embedder(folder / "bundle", 24, 12, photos),
    )
    device = first.write_device_copy(formats / "device-c3914ef" / "bundle")
    device.teach(paint(scratch / "white", ["white"], 4))
    device.update(source)
    with kj.Client(device) as client:
        client.teach(np.full_like(PICTURE, COLOURS["yellow"]), "yellow", region=(0, 0, 0.5, 1))
    device.forget("green")
    source.write_lessons(folder / "copies")

    tuned = keras.saving.load_model(formats / "trained-7d42461" / "tuned.keras")
    cascade = kj.Bundle(kj.export_bundle(tuned, formats / "cascade-c3914ef" / "bundle", None))
    cascade.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    cascade.teach(scratch / "white", known=paint(scratch / "own", OWN, 8, seed=1))
    cascade.calibrate(paint(scratch / "fresh", [*OWN, "white"], 8, seed=2), minutes=0, threads=1)

    pins = {path.parent.name: pinned(path) for path in sorted(formats.glob("*/bundle"))}
    kj.Bundle(shutil.copytree(device, scratch / "back")).rollback()
    pins["device-c3914ef, rolled back"] = pinned(scratch / "back")
    (formats / "pins-c3914ef.json").write_text(json.dumps(pins, indent=1))
    for path in [*formats.glob("*-c3914ef/bundle/*.whl"), *formats.glob("*/bundle/.*.lock")]:
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))

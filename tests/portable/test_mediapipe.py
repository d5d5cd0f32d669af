"""MediaPipe's tasks load the file as it is. .ci/run shows how to give MediaPipe an environment."""

import json
import os
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from tests.conftest import DATA
from tests.portable.support import described, keras_outputs
from tests.teaching.support import paint

PYTHON = os.environ.get("KERAS_JANUS_MEDIAPIPE")
pytestmark = pytest.mark.skipif(
    not PYTHON, reason="KERAS_JANUS_MEDIAPIPE does not name a Python with mediapipe==0.10.21"
)


def in_mediapipe(images, *paths):
    command = [PYTHON, "-I", Path(__file__).with_name("mediapipe_client.py"), images, *paths]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def results(tiny_model, photos, tmp_path_factory):
    """By the file's name: the model, MediaPipe's answers, and Keras's outputs."""
    folder, images = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("images")
    pruned = kj.prune(tiny_model, cost=0.7)
    models = {
        "float32": (pruned, None),
        "float16": (pruned, "float16"),
        "int8": (tiny_model, "int8"),
        "embedding": (kj.ViT.from_preset(DATA / "checkpoints" / "vit", num_classes=0), None),
    }
    for path in photos.iterdir():  # MediaPipe's resize is not Pillow's.
        Image.fromarray(tiny_model.preprocessing.pixels(path)).save(images / path.name)
    paths = [
        kj.export_tflite(model, folder / f"{name}.tflite", quantize, portable=True)
        for name, (model, quantize) in models.items()
    ]
    answers, files = in_mediapipe(images, *paths), sorted(images.iterdir())
    return {
        name: (model, answers[name], np.array([keras_outputs(model, path) for path in files]))
        for name, (model, _) in models.items()
    }


@pytest.mark.parametrize(("name", "error"), [("float32", 1e-4), ("float16", 5e-3), ("int8", 0.03)])
def test_the_classifier_gives_keras_label(results, name, error):
    model, answers, scores = results[name]
    best = scores.argmax(axis=1)
    assert len(set(best)) > 1
    assert [answer[:2] for answer in answers] == [[i, model.labels[i]] for i in best]
    assert np.median(np.abs([answer[2] for answer in answers] - scores.max(axis=1))) < error


def test_the_embedder_gives_keras_vector(results):
    np.testing.assert_allclose(*results["embedding"][1:], atol=1e-4)


def test_a_taught_file_gives_the_label_and_the_distance(tmp_path):
    keras.utils.set_random_seed(0)
    model = kj.ViT((40, 40, 3), 8, 1, 2, 24, pooling="mean")
    bundle = kj.Bundle(kj.export_bundle(model, tmp_path / "bundle", quantize=None))
    bundle.teach(paint(tmp_path / "taught", ["red", "green"]))
    images = tmp_path / "images"
    images.mkdir()
    for photo in paint(tmp_path / "fresh", ["red", "green", "blue"], 2, seed=1).glob("*/*"):
        photo.rename(images / f"{photo.parent.name}-{photo.name}")
    path = bundle.write_tflite(tmp_path / "taught.tflite")
    with kj.Client(bundle, threads=1) as client:
        results = [client.classify(image) for image in sorted(images.iterdir())]
    answers, threshold = in_mediapipe(images, path)["taught"], described(path)["threshold"]
    assert [(x, y > threshold) for x, y in answers] == [(x.label, x.unknown) for x in results]
    assert {x.unknown for x in results} == {True, False}

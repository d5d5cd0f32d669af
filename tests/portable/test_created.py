"""The portable file of a bundle with a frozen network, against `Client`."""

import shutil

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.task import TASKS
from keras_janus.export.conversion import operator_name, read_model
from keras_janus.export.tflite import GPU_OPERATORS, runner
from keras_janus.teaching.learning import read_heads
from tests.portable.support import described
from tests.teaching.support import BLACK, OWN
from tests.teaching.test_create import loose, with_frozen_network

JUNK = np.full_like(BLACK, (255, 0, 255))


def assert_answers_as_the_small_network(bundle, path, photos):
    opened, told, run = BundleFolder.open(bundle), described(path), runner(path.read_bytes())
    cascade = read_heads(opened).calibration(read_calibration(opened)).default
    small, frames = opened.manifest.frozen, [*photos, JUNK, BLACK]
    assert (told["variant"], told["margin"]) == (small.name, cascade.threshold)
    assert set(map(operator_name, read_model(path.read_bytes()).operatorCodes)) <= GPU_OPERATORS
    with kj.Client(bundle, threads=1, cost=cascade.first.cost) as client:
        results = [client.classify(frame) for frame in frames]
    assert {result.unknown for result in results} == {True, False}
    for frame, result in zip(frames, results, strict=True):
        got = run(small.preprocessing.pixels(frame))
        assert (result.plan.variant, result.output_kind) == (small.name, told["output_kind"])
        wanted = TASKS[result.output_kind].scores(result.logits)
        np.testing.assert_allclose(got["scores"][0], wanted, rtol=0.05, atol=1e-12)
        assert told["labels"][got["scores"].argmax()] == result.label
        assert (got["distance"].item() > told["threshold"]) == result.unknown


def test_the_default_is_the_small_network_with_its_corrections(created, album, tmp_path):
    bundle = kj.Bundle(shutil.copytree(created, tmp_path / "own"))
    bundle.teach(album / "fresh/red/00.png", label="blue")
    path = bundle.write_tflite(tmp_path / "own.tflite")
    assert_answers_as_the_small_network(bundle, path, sorted(album.glob("fresh/*/0[0-3].png")))


def test_the_large_model_is_a_variant(created, album, tmp_path):
    path = created.write_tflite(tmp_path / "large.tflite", variant="exported")
    told, pixels = described(path), BundleFolder.open(created).manifest.preprocessing.pixels
    assert not {"variant", "margin", "server"} & told.keys()
    scores = runner(path.read_bytes())(pixels(album / "fresh/red/00.png"))["scores"]
    assert told["labels"][scores.argmax()] == "red"


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_a_classifier_needs_only_unlabelled_photos(kind, tuned, album, tmp_path):
    bundle = with_frozen_network(tuned, kind, tmp_path / "bundle", lowered_by=10)
    with pytest.raises(ValueError, match="--unlabelled"):
        bundle.write_tflite(tmp_path / "own.tflite", variant="small")
    bundle.teach(unlabelled=loose(tmp_path / "more", OWN, 24))
    path = bundle.write_tflite(tmp_path / "own.tflite")
    assert_answers_as_the_small_network(bundle, path, sorted(album.glob("own-fresh/*/0[0-3].png")))

"""The portable file of a taught bundle, against `Client` and against the discriminant."""

import shutil
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.task import TASKS
from keras_janus.export.graph import Function, argument
from keras_janus.export.litert_writer import serialize
from keras_janus.export.portable_answers import TaughtHead, taught_outputs
from keras_janus.export.portable_graph import lowered
from keras_janus.export.tflite import export_portable, runner
from keras_janus.teaching.fitting import Examples, basis_of, fit
from tests.portable import rules
from tests.portable.float16 import half_runner
from tests.portable.support import described, noise, small_network
from tests.teaching.conftest import originals  # noqa: F401
from tests.teaching.support import BLACK
from tests.workflow.support import colour_network


@pytest.fixture(scope="module")
def taught(originals, album, tmp_path_factory):  # noqa: F811
    folder, bundles = tmp_path_factory.mktemp("taught"), {}
    for name in ("embedder", "classifier"):
        bundles[name] = bundle = kj.Bundle(shutil.copytree(originals / name, folder / name))
        for label in ("yellow", "white", "red"):
            bundle.teach(album / "taught" / label, label=label)
        bundle.teach(album / "taught" / "green" / "00.png", label="white")  # It stands alone.
    return bundles


@pytest.fixture(scope="module")
def frames(album):
    return [*sorted(album.glob("fresh/*/0[0-3].png")), BLACK]


@pytest.mark.parametrize(
    ("name", "plan", "quantize", "error"),
    [
        ("embedder", {}, None, 0.01),
        ("embedder", {}, "float16", 0.03),
        ("embedder", {}, "int8", 0.3),
        ("classifier", {}, None, 0.01),
        ("classifier", {"cost": 0.7}, None, 0.01),
        ("classifier", {"cost": 0.01}, None, 0.01),
    ],
)
def test_it_answers_as_a_client_does(taught, frames, tmp_path, capsys, name, plan, quantize, error):
    path = taught[name].write_tflite(tmp_path / "own.tflite", quantize=quantize, **plan)
    with kj.Client(taught[name], threads=1, **plan) as client:
        results = [client.classify(frame) for frame in frames]
    networks = {x.name: x for x in BundleFolder.open(taught[name]).manifest.networks}
    network, told, content = networks[results[0].plan.variant], described(path), path.read_bytes()
    assert network.is_separate == (plan == {"cost": 0.01})
    run, labels = runner(content), zipfile.Path(path, "labels.txt").read_text().split()
    assert (told["labels"], told["output_kind"]) == (labels, "softmax")
    same = []
    for frame, result in zip(frames, results, strict=True):
        recipe = network.preprocessing  # A lower resolution resizes its pixels once more.
        normalised = network.frame(recipe.pixels(frame)).values
        got = run(np.rint((normalised * recipe.std + recipe.mean) / recipe.scale))
        wanted = result.logits - result.logits.max()
        logits = np.log(got["scores"][0] / got["scores"].max() + 1e-30)
        np.testing.assert_allclose(logits.clip(-60), wanted.clip(-60), rtol=error, atol=10 * error)
        assert labels[logits.argmax()] == result.label
        same.append((got["distance"].item() > told["threshold"]) == result.unknown)
    assert same.count(False) <= (quantize == "int8")
    assert {result.unknown for result in results} == {True, False}
    tf.lite.experimental.Analyzer.analyze(model_content=content, gpu_compatibility=True)
    assert "looks compatible with GPU delegate" in capsys.readouterr().out
    if not network.is_separate:
        rules.check_portable(content)


def test_float16_arithmetic_keeps_the_labels(taught, album, tmp_path):
    path = taught["embedder"].write_tflite(tmp_path / "own.tflite")
    run, told = half_runner(path.read_bytes()), described(path)
    pixels = BundleFolder.open(taught["embedder"]).manifest.preprocessing.pixels
    for label in told["labels"]:
        got = run(pixels(album / "taught" / label / "01.png"))
        assert told["labels"][got["scores"].argmax()] == label
        assert got["distance"] < told["threshold"] < run(pixels(BLACK))["distance"]


def test_an_edge_half_has_the_labels_that_its_server_answers_with(taught, tmp_path):
    path = taught["embedder"].write_tflite(tmp_path / "edge.tflite", point=1)
    assert runner(path.read_bytes())(BLACK[:32, :32]).keys() == {"tokens", "sizes"}
    assert sorted(described(path)["labels"]) == ["red", "white", "yellow"]


def test_a_network_without_the_lessons_is_refused(taught, tmp_path):
    bundle = kj.Bundle(shutil.copytree(taught["classifier"], tmp_path / "bundle"))
    bundle.remove("colours")
    bundle.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    with pytest.raises(ValueError, match=r"without the lessons.*--known PHOTOS"):
        bundle.write_tflite(tmp_path / "own.tflite", variant="colours")
    with pytest.raises(ValueError, match="that cheap"):
        bundle.write_tflite(tmp_path / "own.tflite", cost=0.01)


def fitted(centres, known, lessons, own_classes):
    """A discriminant of six photos near the centre of each class in `known` and in `lessons`."""
    classes = np.repeat([*known, *lessons], 6)
    rows = centres[classes] + np.random.default_rng(0).normal(0, 0.5, centres[classes].shape)
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float16)
    held_out = np.zeros(len(rows), bool)
    examples = Examples(rows, classes, held_out, 6 * len(known), own_classes, len(centres))
    return fit(examples, basis_of(examples, None))


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("lessons", [(1, 4, 5), (1, 2)])
def test_each_branch_beside_a_models_own_classes(kind, lessons):
    """Classes 2 and 3 have no photos of their own, and class 1 has corrections."""
    random = np.random.default_rng(1)
    centres = random.normal(size=(max(4, lessons[-1] + 1), 16))
    head = fitted(centres, (0, 1), lessons, 4)
    inputs = {"features": argument(1, 16), "own": argument(1, 4)}
    outputs = taught_outputs(TaughtHead(head, kind, 4, 1.0), *inputs.values())
    content = serialize({"head": lowered(Function(inputs, outputs))}, None)
    run, told = Interpreter(model_content=content).get_signature_runner(), set()
    for spread in np.tile([0.5, 3], 100):
        features = (random.choice(centres) + random.normal(0, spread, 16)).astype(np.float32)
        own = random.normal(random.normal(0, 3), 2, 4).astype(np.float32)
        logits, distance, _ = head.answer(features, own, TASKS[kind])
        got = run(features=features[None], own=own[None])
        np.testing.assert_allclose(got["scores"][0], TASKS[kind].scores(logits), atol=0.01)
        assert got["distance"].item() == pytest.approx(distance or 0, rel=0.01)
        told.add(distance is None)
    assert told == {True, False}


def test_a_classifier_can_answer_by_its_features_alone(tmp_path):
    small = small_network()
    head = fitted(np.random.default_rng(0).random((3, 64)), (), (0, 1, 2), 0)
    path = export_portable(small, tmp_path / "s.tflite", None, TaughtHead(head, "softmax", 0, 1.0))
    features = np.asarray(small.backbone(small.preprocessing.normalize(noise(small)[None])))[0]
    logits, distance, _ = head.answer(features, None, TASKS["softmax"])
    got = runner(path.read_bytes())(noise(small))
    np.testing.assert_allclose(got["scores"][0], TASKS["softmax"].scores(logits), atol=0.01)
    assert got["distance"].item() == pytest.approx(distance, rel=0.01)

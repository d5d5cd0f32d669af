"""A device copy gives this machine's answers on the cores of a Raspberry Pi 4 and 5, under QEMU."""

import csv
import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj
from tests.arm import answers as script
from tests.arm.board import CORES, Board, install
from tests.teaching.support import COLOURS, paint

ROOT = os.environ.get("KERAS_JANUS_ARM_BOARD")
pytestmark = pytest.mark.skipif(
    not ROOT, reason="KERAS_JANUS_ARM_BOARD does not name a folder from .ci/make-arm-board"
)
# The error allowed, as a share of the norm of a photo's logits, by `quantize`. Each core's int8
# kernels round in their own way, by up to 2%.
TOLERANCES = {None: 1e-4, "int8": 0.05}


def device_copy(model, folder, quantize="int8"):
    kj.export_bundle(model, folder / "bundle", quantize, device_out=folder / "device")
    return folder / "device"


@pytest.fixture(scope="module")
def classifiers(tiny_model, tmp_path_factory):
    return {x: device_copy(tiny_model, tmp_path_factory.mktemp("vit"), x) for x in TOLERANCES}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    keras.utils.set_random_seed(0)
    model = kj.ViT((32, 32, 3), 4, 2, 2, 24, pooling="mean")
    return device_copy(model, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def packages(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    install(embedder, Path(ROOT), folder)
    return folder


@pytest.fixture(params=CORES)
def board(request, packages):
    return Board(Path(ROOT), packages, request.param)


def assert_same(there, here, tolerance):
    """The logits are close, and the labels are the same unless two classes are just as close."""
    logits = np.array(here["logits"])
    allowed = tolerance * np.linalg.norm(logits, axis=1)
    np.testing.assert_array_less(np.linalg.norm(there["logits"] - logits, axis=1), allowed)
    second, first = np.sort(logits)[:, -2:].T
    clear = first - second > allowed
    assert clear.mean() > 0.5
    assert np.array(there["labels"])[clear].tolist() == np.array(here["labels"])[clear].tolist()


@pytest.mark.parametrize("quantize", TOLERANCES)
def test_it_classifies_with_and_without_merging(board, classifiers, photos, quantize):
    device = classifiers[quantize]
    machine, whole, merged = json.loads(board.python(script.__file__, device, photos, 0, 1))
    assert machine == "aarch64"
    assert_same(whole, script.answers(device, photos, 0), TOLERANCES[quantize])
    assert_same(merged, script.answers(device, photos, 1), TOLERANCES[quantize])
    assert merged["logits"] != whole["logits"]


def test_it_learns_what_this_machine_learns(board, embedder, tmp_path):
    taught, fresh = paint(tmp_path / "taught", count=4), paint(tmp_path / "fresh", count=2, seed=1)
    there, here = (shutil.copytree(embedder, tmp_path / name) for name in ("there", "here"))
    board.keras_janus("teach", there, "--images", taught)
    kj.Bundle(here).teach(taught)
    expected = script.answers(here, fresh, 0)
    assert expected["labels"] == sorted(2 * list(COLOURS))

    board.keras_janus("classify", there, fresh, "--predictions", tmp_path / "answers.csv")
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == expected["labels"]

    # The lessons that the board stored in SQLite, and their features, as this machine reads them.
    assert kj.Bundle(there).info()["lessons"] == dict.fromkeys(COLOURS, 4)
    assert_same(script.answers(there, fresh, 0), expected, TOLERANCES["int8"])

"""Every stored bundle answers as it did in commit c3914ef, under the same names."""

import io
import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.writing import writing

FORMATS = Path(__file__).parent / "data" / "formats"
PINS = json.loads((FORMATS / "pins-c3914ef.json").read_bytes())
PICTURE = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)


def without_comment(jpeg):
    comment = Image.open(io.BytesIO(jpeg)).info.get("comment")
    if comment is None:
        return jpeg
    start = jpeg.index(comment)
    return jpeg[: start - 4] + jpeg[start + len(comment) :]


def assert_as_pinned(bundle, name, scratch):
    pins, told = dict(PINS[name]), bundle.info()
    with kj.Client(bundle, runtime="litert", threads=1) as client:
        result = client.classify(PICTURE)
    np.testing.assert_allclose(result.logits, pins.pop("logits"), rtol=2e-3, atol=1e-3)
    assert result.model == pins["model"]
    if told["lessons"]:
        bundle.write_lessons(scratch)
    pictures = {
        str(path.relative_to(scratch)): sha256(without_comment(path.read_bytes())).hexdigest()[:16]
        for path in scratch.glob("*/*")
    }
    assert pictures == pins.pop("pictures")
    if pins["former_model"]:  # It is now named as it will be after the rollback.
        pins["former_model"] = PINS[f"{name}, rolled back"]["model"]
    assert {key: told[key] for key in pins} == pins


def stored(name, folder):
    return kj.Bundle(shutil.copytree(FORMATS / name / "bundle", folder))


@pytest.mark.parametrize("name", [name for name in PINS if "," not in name])
def test_hashes_logits_and_pictures(name, tmp_path):
    assert_as_pinned(stored(name, tmp_path / "bundle"), name, tmp_path / "copies")


@pytest.mark.parametrize("name", ["lessons-1", "cascade-c3914ef", "device-c3914ef"])
def test_the_first_write_moves_the_pictures_and_changes_no_answer(name, tmp_path):
    bundle = stored(name, tmp_path / "bundle")
    with writing(Path(bundle)):
        assert not list(Path(bundle).glob("*.zip"))
    assert bundle.info()["format_version"] == 4
    assert_as_pinned(bundle, name, tmp_path / "copies")


@pytest.mark.parametrize("route", ["update", "repair", "device copy"])
def test_what_a_stored_device_forgot_stays_forgotten(route, tmp_path):
    device, source = (
        stored("device-c3914ef", tmp_path / "a"),
        stored("taught-c3914ef", tmp_path / "b"),
    )
    if route == "repair":
        for path in Path(device).glob("features-*"):
            path.write_bytes(b"")
    if route == "device copy":
        source.write_device_copy(device)
    else:
        device.update(source)
    assert device.info()["lessons"] == PINS["device-c3914ef"]["lessons"]


def test_a_stored_device_keeps_its_lessons_when_a_new_copy_is_copied_over_it(tmp_path):
    device, source = (
        stored("device-c3914ef", tmp_path / "a"),
        stored("taught-c3914ef", tmp_path / "b"),
    )
    shutil.copytree(source.write_device_copy(tmp_path / "new"), device, dirs_exist_ok=True)
    for _ in range(2):  # Before and after the first write.
        lessons = device.info()["lessons"]
        assert (lessons["white"], lessons["yellow"]) == (4, 1)
        device.teach(FORMATS / "taught-c3914ef" / "copies" / "red", label="red")
    assert device.forget("white") == 4


def test_copies_that_the_release_wrote_double_no_lesson(tmp_path):
    bundle = stored("taught-c3914ef", tmp_path / "bundle")
    bundle.teach(FORMATS / "taught-c3914ef" / "copies")
    assert_as_pinned(bundle, "taught-c3914ef", tmp_path / "copies")


def test_a_stored_device_rolls_back(tmp_path):
    (device := stored("device-c3914ef", tmp_path / "device")).rollback()
    assert_as_pinned(device, "device-c3914ef, rolled back", tmp_path / "copies")

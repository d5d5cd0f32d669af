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
    assert {key: told[key] for key in pins} == pins


def stored(name, folder):
    return kj.Bundle(shutil.copytree(FORMATS / name / "bundle", folder))


@pytest.mark.parametrize("name", [name for name in PINS if "," not in name])
def test_hashes_logits_and_pictures(name, tmp_path):
    assert_as_pinned(stored(name, tmp_path / "bundle"), name, tmp_path / "copies")


def test_a_stored_device_rolls_back(tmp_path):
    (device := stored("device-c3914ef", tmp_path / "device")).rollback()
    assert_as_pinned(device, "device-c3914ef, rolled back", tmp_path / "copies")

"""Lessons on disk: through a kill, a full disk, damage, and later releases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from tests.pages import ROOT
from tests.teaching.support import BLACK, answers, wrong
from tests.updates.support import FORMATS, contents

EVERY_STEP = [pytest.param(fault, 1, marks=pytest.mark.slow) for fault in ("kill", "full")]


@pytest.mark.parametrize(("fault", "stride"), [("kill", 11), *EVERY_STEP])
def test_a_lesson_is_stored_whole_or_not_at_all(embedder, album, tmp_path, fault, stride):
    embedder.teach(album / "taught")
    Image.fromarray(BLACK).save(photo := tmp_path / "black.png")
    script, out = ROOT / "tests" / "updates" / "interrupting.py", tmp_path / "out"
    command = [sys.executable, script, fault, str(stride), embedder, out, photo]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    found = set()
    for stopped in out.glob("[0-9]*"):
        with kj.Client(stopped, threads=1) as client:
            assert client.classify(album / "fresh" / "red" / "00.png").label == "red"
            learned = client.classify(photo).label == "black"
            found.add((learned, sum(kj.Bundle(stopped).info()["lessons"].values())))
            client.teach(photo, "black")
        assert len(contents(stopped)) == len(contents(out / "whole")), stopped
    assert found == {(False, 40), (True, 41)}


@pytest.mark.parametrize("kind", ["features", "basis", "head"])
def test_what_was_learned_from_the_pictures_is_made_again(embedder, album, kind):
    embedder.teach(album / "taught")
    next(Path(embedder).glob(f"*/{kind}-*")).write_bytes(b"damaged")
    embedder.teach(album / "fresh" / "red" / "00.png", label="red")
    assert wrong(answers(embedder, album / "fresh")) == {}
    assert not any(file["problem"] for file in embedder.info()["files"])


def test_a_client_opens_on_a_damaged_head_and_not_on_damaged_lessons(embedder, album):
    embedder.teach(album / "taught")
    next(Path(embedder).glob("*/head-*")).write_bytes(b"damaged")
    assert wrong(answers(embedder, album / "fresh")) == {}
    for damage in (b"damaged", b""):
        Path(embedder, "lessons.sqlite").write_bytes(damage)
        with pytest.raises(ValueError, match=r"lessons.sqlite is damaged.*Restore it"):
            kj.Client(embedder)


def test_a_releases_damaged_pictures_stop_neither_teaching_nor_copying(album, tmp_path, caplog):
    bundle = kj.Bundle(shutil.copytree(FORMATS / "lessons-1" / "bundle", tmp_path / "bundle"))
    next(Path(bundle).glob("pictures-*")).write_bytes(b"damaged")
    bundle.teach(album / "taught" / "yellow", label="yellow")
    assert bundle.info()["lessons"] == {"white": 8, "yellow": 8}
    assert bundle.write_lessons(tmp_path / "out") == 8
    assert "8 lessons were taught elsewhere" in caplog.text


def test_lessons_come_along_to_another_precision(embedder, album, tmp_path, caplog):
    embedder.teach(album / "taught")
    assert (
        wrong(answers(embedder.export(tmp_path / "int8", quantize="int8"), album / "fresh")) == {}
    )
    assert "no longer used" not in caplog.text


def test_version_1_opens(album, tmp_path):
    """Never write these files again."""
    folder = FORMATS / "lessons-1"
    stored, bundle = (
        np.load(folder / "expected.npz"),
        shutil.copytree(folder / "bundle", tmp_path / "b"),
    )
    with kj.Client(bundle) as client:
        result = client.classify(stored["picture"])
        np.testing.assert_allclose(result.logits, stored["logits"], atol=1e-2)
        assert (result.label, result.unknown, result.model) == ("white", False, stored["model"])
        client.teach(BLACK, "black")
        assert [client.classify(x).index for x in (stored["picture"], BLACK)] == [3, 4]
    assert kj.Bundle(bundle).write_lessons(tmp_path / "out") == 9
    model = keras.saving.load_model(next(bundle.glob("cloud-*.keras")))
    assert kj.Bundle(kj.export_bundle(model, tmp_path / "again", None)).info()["teachable"]

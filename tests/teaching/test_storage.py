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
from keras_janus.teaching import learning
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
    next(Path(embedder).glob(f"{kind}-*")).write_bytes(b"damaged")
    embedder.teach(album / "fresh" / "red" / "00.png", label="red")
    assert wrong(answers(embedder, album / "fresh")) == {}
    assert not any(file["problem"] for file in embedder.info()["files"])


def test_a_client_opens_on_a_damaged_head(embedder, album):
    embedder.teach(album / "taught")
    next(Path(embedder).glob("head-*")).write_bytes(b"damaged")
    assert wrong(answers(embedder, album / "fresh")) == {}
    next(Path(embedder).glob("lessons-*")).write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"lessons-\w+.json .* Restore that file"):
        kj.Client(embedder)


def test_damaged_pictures_stop_neither_teaching_nor_copying(embedder, album, tmp_path, caplog):
    embedder.teach(album / "taught" / "red", label="red")
    next(Path(embedder).glob("pictures-*")).write_bytes(b"damaged")
    embedder.teach(album / "taught" / "blue", label="blue")
    assert embedder.info()["lessons"] == {"red": 8, "blue": 8}
    assert embedder.write_lessons(tmp_path / "out") == 8
    assert "its 8 pictures are left out" in caplog.text


def test_lessons_come_along_to_another_precision(embedder, album, tmp_path, caplog):
    embedder.teach(album / "taught")
    assert (
        wrong(answers(embedder.export(tmp_path / "int8", quantize="int8"), album / "fresh")) == {}
    )
    assert "no longer used" not in caplog.text


def test_features_in_several_files_give_the_same_answers(embedder, album, tmp_path, monkeypatch):
    other = kj.Bundle(shutil.copytree(embedder, tmp_path / "other"))
    for bundle, rows in ((embedder, 512), (other, 7)):
        monkeypatch.setattr(learning, "_ROWS_A_FILE", rows)
        bundle.teach(album / "taught")
        bundle.forget("green")
    assert len(list(Path(other).glob("features-*"))) == 5
    whole, parts = (answers(x, album / "fresh").values() for x in (embedder, other))
    assert [x.logits.tolist() for x in parts] == [x.logits.tolist() for x in whole]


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

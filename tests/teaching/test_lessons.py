"""Teaching an embedding model, from nothing."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle import lessons
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.photo_record import photo_id
from keras_janus.edge.device import Model
from keras_janus.edge.options import Rules
from keras_janus.teaching import teacher
from tests.teaching.support import BLACK, COLOURS, answers, wrong
from tests.updates.support import contents, stored_pictures


def test_a_device_learns_without_keras(embedder, album, tmp_path):
    device = embedder.write_device_copy(tmp_path / "device")
    code = (
        "import sys; sys.modules.update(keras=None, tensorflow=None); "
        "from keras_janus.cli.app import main; main()"
    )
    command = [sys.executable, "-c", code, "teach", device, "--images", album / "taught", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [(x["label"], x["lessons"], x["recall"]) for x in rows] == [(x, 8, 1) for x in COLOURS]
    assert "a copy of its picture" in done.stderr
    assert device.info()["lessons"] == dict.fromkeys(COLOURS, 8)
    assert wrong(answers(device, album / "fresh")) == {}


def test_features_unknown_and_the_known_share(embedder, embedding_model, album):
    before = next(iter(answers(embedder, album / "fresh").values()))
    embedder.teach(album / "taught")
    results = answers(embedder, album / "fresh")
    expected = embedding_model(embedding_model.preprocess(list(results)))
    np.testing.assert_allclose([x.features for x in results.values()], expected, atol=1e-4)
    assert (before.unknown, before.label) == (None, None)
    assert before.model != next(iter(results.values())).model
    fewer = answers(embedder, album / "fresh", known_share=0.5)
    refused = [sum(x.unknown for x in each.values()) for each in (results, fewer)]
    assert refused[0] <= 4 < refused[1]
    for share, unknown in ((None, True), (1, False)):
        with kj.Client(embedder, known_share=share) as client:
            assert client.classify(BLACK).unknown is unknown
    with pytest.raises(ValueError, match="known_share=95"):
        kj.Client(embedder, known_share=95)


def test_a_correction_holds_for_photos_like_it_and_can_be_taken_back(embedder, album, caplog):
    embedder.teach(album / "taught")
    before, photo = answers(embedder, album / "fresh"), album / "fresh" / "red" / "00.png"
    alike = np.asarray(Image.open(photo)) + np.uint8(1)
    with kj.Client(embedder) as teaching, kj.Client(embedder) as watching:
        teaching.teach(photo, "Blue")
        teaching.teach(BLACK, "black")
        assert [watching.classify(x).index for x in (photo, alike, BLACK)] == [0, 0, 5]
        assert watching.classify(BLACK).unknown is False
    assert "'Blue' is taken for the class 'blue'" in caplog.text
    assert "'black' has 1" in caplog.text
    assert len(wrong(answers(embedder, album / "fresh"))) <= 3
    assert embedder.forget("black") == 1
    embedder.teach(photo, label="a slip")
    assert "was taught as 'blue' before" in caplog.text
    embedder.forget("a slip")
    for path, result in answers(embedder, album / "fresh").items():
        assert (result.model, result.logits.tolist()) == (
            before[path].model,
            before[path].logits.tolist(),
        )
    assert len(stored_pictures(embedder)) == 40


def test_a_lesson_that_contradicts_a_class_is_named(embedder, album, tmp_path, caplog):
    embedder.teach(album / "taught")
    assert not caplog.text
    Image.new("RGB", (40, 40), COLOURS["red"]).save(tmp_path / "slip.png")
    rows = embedder.teach(tmp_path / "slip.png", label="green")
    assert "slip.png is taught as 'green', but looks like the photos of 'red'" in caplog.text
    assert (rows[1]["recall"], rows[1]["taken_for"]) == (8 / 9, "red")


def test_a_reused_answer_sees_a_lesson(embedder, album):
    embedder.teach(album / "taught")
    with kj.Client(embedder) as client:
        results = client.stream([BLACK] * 4, fps=2, skip_unchanged=True, smooth_seconds=9)
        first, second = next(results), next(results)
        client.teach(BLACK, "black")
        assert (first.unknown, second.reused, second.unknown) == (True, True, True)
        assert [(x.label, x.unknown) for x in results] == [("black", False)] * 2


def test_lessons_outlast_another_model_and_come_out_as_folders(embedder, album, tmp_path):
    embedder.teach(album / "taught")
    kj.export_bundle(kj.ViT((16, 16, 3), 8, 1, 2, 12, pooling="mean"), embedder, quantize=None)
    results = answers(embedder, album / "fresh")
    assert len(wrong(results)) <= 1
    assert {len(x.features) for x in results.values()} == {12}
    assert embedder.write_lessons(tmp_path / "out") == 40
    for name, colour in COLOURS.items():
        means = [np.mean(Image.open(x), axis=(0, 1)) for x in (tmp_path / "out" / name).iterdir()]
        assert len(means) == 8
        np.testing.assert_allclose(np.mean(means, axis=0), colour, atol=10)


def test_a_copy_counts_as_its_original_until_it_is_edited(embedder, album, tmp_path):
    embedder.teach(album / "taught" / "red", label="red")
    embedder.write_lessons(tmp_path / "out")
    copies = sorted(tmp_path.glob("out/*/*"))
    assert set(map(photo_id, copies)) == set(map(photo_id, album.glob("taught/red/*")))
    original, image = photo_id(copies[0]), Image.open(copies[0])
    image.rotate(90).save(copies[0], comment=image.info["comment"])
    assert photo_id(copies[0]) != original


def test_single_lessons_are_forgotten_by_photo_copy_or_folder(embedder, album, tmp_path, cli):
    embedder.teach(album / "taught")
    embedder.write_lessons(tmp_path / "out")
    assert embedder.forget(images=album / "taught" / "red" / "03.png") == 1
    assert embedder.forget(images=next(tmp_path.glob("out/blue/*"))) == 1
    done = cli("teach", embedder, "--forget-images", album / "taught" / "white")
    assert "Deleted 8 lessons" in done.stdout
    assert embedder.info()["lessons"] == {"blue": 7, "green": 8, "red": 7, "yellow": 8}
    with pytest.raises(ValueError, match="no lesson of these photos"):
        embedder.forget(images=album / "fresh")
    assert embedder.write_lessons(tmp_path / "out") == len(list(tmp_path.glob("out/*/*"))) == 30


def test_a_label_stays_inside_the_folder(embedder, tmp_path):
    with kj.Client(embedder) as client:
        for shade, label in enumerate(("../up", "a/b", "a_b")):
            client.teach(BLACK + np.uint8(90 * shade), label)
    embedder.write_lessons(out := tmp_path / "deep" / "out")
    assert [x.parent.parent for x in out.parent.rglob("*.jpg")] == [out] * 3
    assert len(list(out.iterdir())) == 3


def test_a_region_is_learned_as_it_is_seen(embedder, album):
    embedder.teach(album / "taught")
    frame, right = np.hstack([np.full_like(BLACK, COLOURS["red"]), BLACK]), (0.5, 0, 1, 1)
    with kj.Client(embedder) as client:
        client.teach(frame, "black", region=right)
        assert client.classify(BLACK).label == client.classify(frame, region=right).label == "black"
        assert client.classify(frame, region=(0, 0, 0.5, 1)).label == "red"


def test_a_bad_photo_is_skipped(embedder, album, tmp_path, caplog):
    photos = shutil.copytree(album / "taught", tmp_path / "photos")
    (photos / "red" / "00.png").write_bytes(b"not a picture")
    embedder.teach(photos)
    assert embedder.info()["lessons"]["red"] == 7
    assert "00.png" in caplog.text


def test_what_is_refused_changes_nothing(embedder, album, monkeypatch):
    embedder.teach(album / "taught" / "red", label="red")
    before, photo = contents(Path(embedder)), album / "fresh" / "red" / "00.png"
    for module in (teacher, lessons):
        monkeypatch.setattr(module, "MAX_LESSONS", 45)
    for message, call in {
        "one line of 1 to 200": lambda: embedder.teach(photo, label="two\nlines"),
        "needs its class": lambda: embedder.teach(photo),
        "gone.png": lambda: embedder.teach(album / "gone.png", label="red"),
        "has lessons for 'red'": lambda: embedder.forget("blue"),
        "needs no `known`": lambda: embedder.teach(known=album / "taught"),
        "at most 45 lessons": lambda: embedder.teach(album / "fresh"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert contents(Path(embedder)) == before


def test_the_commands_show_lessons_and_unknown(embedder, album, tmp_path, cli):
    (junk := tmp_path / "junk").mkdir()
    Image.fromarray(BLACK).save(junk / "black.png")
    assert "100.0% were right" in cli("teach", embedder, "--images", album / "taught").stdout
    assert re.search(r"(?s)with the lessons, 5 classes.*yellow +4 +8", cli("info", embedder).stdout)
    assert "unknown" in cli("classify", embedder, junk / "black.png").stdout
    flags = "--images", album / "fresh", "--unknown", junk, "--cost", 1, "--json"
    row = json.loads(cli("evaluate", embedder, *flags).stdout)
    kept = np.mean([not x.unknown for x in answers(embedder, album / "fresh").values()])
    assert (row["top1"], row["known_kept"], row["unknown_refused"]) == (1, kept, 1)


def test_calibrating_refits_the_limit_on_fresh_photos_only(embedder, album, tmp_path, caplog):
    def refused(folder):
        return np.mean([x.unknown for x in answers(embedder, folder).values()])

    dim = shutil.copytree(album / "fresh", tmp_path / "dim")
    for path in dim.glob("*/*"):
        Image.open(path).point(lambda x: 0.7 * x).save(path)
    embedder.teach(album / "taught")
    before = refused(dim)
    embedder.calibrate(album / "taught", minutes=0, threads=1)
    assert refused(dim) == before > 0.3
    assert 'The thresholds for "unknown" stay' in caplog.text
    embedder.calibrate(dim, minutes=0, threads=1)
    assert 0 < refused(dim) <= 0.05

    def ratio():
        model = Model(BundleFolder.open(embedder), Rules())
        level = model.calibration.levels[0]
        return model.heads.threshold(level) / model.heads.threshold(replace(level, known=()))

    calibrated = ratio()
    embedder.teach(album / "own-taught")  # All distances now have another scale.
    assert ratio() == pytest.approx(calibrated, rel=1e-3)
    with caplog.at_level("INFO", "keras_janus"):
        embedder.teach(dim / "red" / "00.png", label="maroon")
    assert "`calibrate` renews them" in caplog.text


def test_frames_of_a_still_scene_are_named_and_left_out_together(embedder, album, tmp_path, caplog):
    random = np.random.default_rng(0)
    for path in sorted(album.glob("taught/*/*")):
        if path.parent.name != "red" or path.stem < "02":
            (folder := tmp_path / "frames" / path.parent.name).mkdir(parents=True, exist_ok=True)
            for turn in range(4):
                frame = np.asarray(Image.open(path)) + random.integers(0, 2, (40, 40, 3), np.uint8)
                Image.fromarray(frame).save(folder / f"{turn}-{path.name}")
    embedder.teach(tmp_path / "frames")
    assert "views: 'red' has 2 in 8 photos\n" in caplog.text
    taught = BundleFolder.open(embedder).lessons.lessons
    assert {x.photo for x in taught[:4]} == set(map(photo_id, tmp_path.glob("*/blue/*-00.png")))


def test_labels_differ_by_a_minus_and_not_by_what_is_invisible(embedder):
    with kj.Client(embedder) as client:
        for shade, label in enumerate(("A", "A-", "\ufeffa", "5", "-5")):
            client.teach(BLACK + np.uint8(50 * shade), label)
    assert embedder.info()["lessons"] == {"A": 2, "A-": 1, "5": 1, "-5": 1}


def test_several_labels_are_forgotten_together(embedder, album, cli, caplog):
    embedder.teach(album / "taught")
    with pytest.raises(ValueError, match="label='pink'"):
        embedder.forget("red", "pink")
    embedder.forget("yellow")
    assert not caplog.text
    done = cli("teach", embedder, "--forget", "red", "--forget", "Blue", "--json")
    assert "'blue' has no lesson left, so later classes' indices move down" in done.stderr
    assert not done.stdout
    assert embedder.info()["classes"] == ["green", "white"]


def test_what_cannot_be_told_is_not_claimed(embedder, album, caplog):
    kj.Client(embedder, known_share=0.9).close()
    assert "`known_share` has no effect yet" in caplog.text
    assert [x["recall"] for x in embedder.teach(album / "taught", label="all")] == [None]
    embedder.teach(album / "taught")
    assert caplog.text.count("was taught as 'all' before") == 5
    assert "35 more photos" in caplog.text

import logging
import re
import shutil
from collections import Counter
from contextlib import nullcontext

import keras
import numpy as np
import pytest
from scipy.stats import binomtest

import keras_janus as kj
from keras_janus.core.photo_record import PhotoRecord, photo_id
from keras_janus.core.saved_work import Run
from keras_janus.core.schedule import relative_cost
from keras_janus.models.variants import with_new_head
from keras_janus.training import finetune
from keras_janus.training.heads import ValidationMetrics, fit_linear
from keras_janus.training.photos import Photos, cached_features
from keras_janus.training.planning import divide, read_labelled
from tests.cli.support import invoke

TINTS = {"blue": (0, 0, 90), "green": (0, 90, 0), "red": (90, 0, 0)}


@pytest.fixture(scope="module")
def backbone():
    keras.utils.set_random_seed(0)
    return kj.ViT((16, 16, 3), 4, 1, 1, 8, 8, pooling="mean")


@pytest.fixture
def album(paint, tmp_path):
    def write(name, count, seed=0):
        for label, tint in TINTS.items():
            paint(tmp_path / name / "colours" / label, count, tint, seed)
        return tmp_path / name

    return write


def metrics_on(model, folder):
    paths = sorted(folder.rglob("*.bmp"))
    targets = np.array([model.labels.index(path.parent.name) for path in paths])
    return ValidationMetrics.of(model(model.preprocess(paths)).numpy(), targets)


def test_the_command_skips_a_bad_image_and_fits_the_head(backbone, album, clock, tmp_path, caplog):
    backbone.save(tmp_path / "start.keras")
    photos, out = album("photos", 50), tmp_path / "new" / "model.keras"
    (photos / "colours" / "red" / "000.bmp").write_bytes(b"BM, and no more")
    command = ["finetune", tmp_path / "start.keras", "--images", photos, "--out", out]
    done = invoke([*command, "--cost", 0.8, "--minutes", 0.25])

    assert done.exit_code == 0, done.exception
    assert "3 classes: 135 images to train on, 15 held out" in done.stdout
    assert caplog.text.count("000.bmp") == 1
    assert clock.seconds <= 15
    model = keras.saving.load_model(out)
    assert model.labels == list(TINTS)
    assert (len(model.photo_record.trained_on), len(model.photo_record.held_out)) == (135, 15)
    assert 0.7 < relative_cost(model.schedule, model.geometry) <= 0.8
    assert metrics_on(model, album("fresh", 30, seed=1)).accuracy > 0.8


def test_the_best_weights_outlast_a_kill_and_worse_ones(
    backbone, album, clock, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "keras_janus")
    weights, photos, held_out = backbone.get_weights(), album("photos", 30), album("held", 4, 2)
    monkeypatch.setattr(finetune, "_PEAK_RATE", 3e-3)
    clock.kill_at = 70
    with pytest.raises(clock.Killed):
        kj.finetune(backbone, photos, validation=held_out, minutes=1.5)
    monkeypatch.setattr(finetune, "_PEAK_RATE", -0.3)  # Uphill, so sure to do harm.
    model = kj.finetune(backbone, photos, validation=held_out, minutes=1.5)

    assert "Resuming after" in caplog.text
    assert 80 < clock.seconds < 90 + 31
    first, *later, kept = map(float, re.findall(r"loss (\d+\.\d+)", caplog.text))
    assert kept == min(later) < first < later[-1]
    assert metrics_on(model, held_out).loss == pytest.approx(kept, abs=0.002)
    assert all(map(np.array_equal, backbone.get_weights(), weights))


def test_a_killed_run_is_not_resumed_once_two_classes_have_swapped(backbone, album, clock):
    photos, clock.kill_at = album("photos", 20) / "colours", 6
    with pytest.raises(clock.Killed):
        kj.finetune(backbone, photos, minutes=1)
    for old, new in (("red", "was"), ("blue", "red"), ("was", "blue")):
        (photos / old).rename(photos / new)
    assert metrics_on(kj.finetune(backbone, photos, minutes=0.01), photos).accuracy > 0.8


def test_tuning_again_names_what_is_lost_and_remembers_the_photos(backbone, album, caplog):
    caplog.set_level(logging.INFO, "keras_janus")
    photos = album("photos", 10)
    ids = frozenset(map(photo_id, photos.rglob("*.bmp")))
    unseen = {photo_id(photos / "colours" / label / "007.bmp") for label in ("blue", "red")}
    first = with_new_head(backbone, list(TINTS))
    first.photo_record = PhotoRecord(ids - unseen)
    shutil.rmtree(photos / "colours" / "green")
    second = kj.finetune(first, photos, minutes=0.01)

    assert second.photo_record == PhotoRecord(ids - unseen, frozenset(unseen))
    assert "To train on: blue 9, red 9" in caplog.text
    warnings = "".join(x.message for x in caplog.records if x.levelno == logging.WARNING)
    assert "drops 1 of the 3 that it had: 'green'" in warnings
    assert "too little time for the backbone" in warnings
    share = float(re.findall(r"accuracy ([\d.]+)%", caplog.text)[0]) / 100
    low, high = binomtest(round(2 * share), 2).proportion_ci(method="wilson")
    assert f"({low:.1%} to {high:.1%} at 95%, from 2 images)" in caplog.text


def test_more_minutes_bring_more_photos(backbone, paint, clock, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("keras_janus.training.photos._LEAST_PHOTOS", 32)
    monkeypatch.setattr(
        "keras_janus.training.photos.extractor", lambda _: nullcontext(lambda x: x[:, 0, 0])
    )
    paths = sorted(paint(tmp_path / "photos", 150).iterdir())
    photos = Photos(paths, backbone.preprocessing, backbone.image_shape)

    def reached(minutes, loading=0):
        caplog.clear()
        with Run("name", minutes, clock.seconds - loading) as run:
            found = cached_features(backbone, photos, 150, run, 0.2)
        np.testing.assert_array_equal(found.values, photos.read(found.numbers)[1][:, 0, 0])
        return len(found.numbers)

    assert reached(0.1, loading=10) == reached(0.1) == 32
    assert "only 32 of the 150 images" in caplog.text
    assert 32 < reached(0.5) < reached(5) == 150
    assert not caplog.text


def test_progress_counts_photos(backbone, paint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_janus.core.terminal._QUIET_SECONDS", -1)
    paths = sorted(paint(tmp_path / "photos", 21).iterdir())
    paths[3].write_bytes(b"BM")
    photos = Photos(paths, backbone.preprocessing, backbone.image_shape)
    found = photos.through(lambda x: x[:, 0, 0], 20, "Running")
    assert "Running: 0/20 photos" in capsys.readouterr().err
    assert found.numbers.tolist() == [number for number in range(20) if number != 3]
    np.testing.assert_array_equal(found.values, photos.read(range(20))[1][:, 0, 0])


def test_the_head_nears_the_best_possible_classifier():
    random = np.random.default_rng(0)
    centres, mixing = random.normal(size=(4, 6)), random.normal(size=(6, 6))
    targets = random.integers(4, size=6000)
    plain = centres[targets] + random.normal(size=(6000, 6))
    best = ValidationMetrics.of(plain @ centres.T - (centres**2).sum(axis=1) / 2, targets)
    features = 10 * (plain @ mixing + 5)
    parts = (features[:800], targets[:800], features[800:1200], targets[800:1200])
    kernel, bias = fit_linear(*parts, 5)  # No image has the fifth class.
    found = ValidationMetrics.of(features @ kernel + bias, targets)
    assert found.accuracy > best.accuracy - 0.03
    assert found.loss < best.loss + 0.08


def test_a_tenth_of_each_class_is_held_out(tmp_path):
    counts = {"10": 50, "9": 20, "rare": 2, "single": 1}
    for label, count in counts.items():
        (tmp_path / label).mkdir()
        for index in range(count):
            (tmp_path / label / f"{index}.jpg").touch()
    chosen = divide(data := read_labelled(tmp_path))
    assert data.classes == ["9", "10", "rare", "single"]
    assert Counter(x.label for x in chosen.held_out) == {"9": 2, "10": 5, "rare": 1}
    both = chosen.photos + chosen.held_out
    assert len({x.path for x in both}) == 73 == len(chosen.photos) + 8
    assert {x.label for x in chosen.photos[:4]} == set(data.classes)
    assert [x.label for x in both] == [x.path.parent.name for x in both]


@pytest.mark.parametrize(
    ("labels", "validation", "message"),
    [
        ("cat cat cat cat", None, r"two or more classes. Received: \['cat'\]"),
        ("cat Cat dog dog", None, "both 'cat' and 'Cat'"),
        ("ant bee cat dog", None, "has one image"),
        ("cat cat dog dog", "004.bmp,fox", r"no training image has: \['fox'\]"),
        ("cat cat dog dog", "003.bmp,dog", "1 in both, such as .*003.bmp"),
    ],
)
def test_unusable_lists_are_explained(labels, validation, message, paint, tmp_path):
    rows = [f"{index:03}.bmp,{label}" for index, label in enumerate(labels.split())]
    (paint(tmp_path, 5) / "train.csv").write_text("\n".join(["file,label", *rows]))
    (tmp_path / "held.csv").write_text(f"file,label\n{validation}")
    with pytest.raises(ValueError, match=message):
        divide(read_labelled(tmp_path / "train.csv", validation and tmp_path / "held.csv"))


@pytest.mark.parametrize(
    ("out", "message"), [("start.keras", "would overwrite"), ("model.h5", "must end in .keras")]
)
def test_a_bad_destination_is_refused_first(out, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "start.keras").touch()
    done = invoke(["finetune", "start.keras", "--images", ".", "--out", out])
    assert message in str(done.exception)

"""Which photos `calibrate` goes by, for the thresholds of "unknown" and for its figures."""

import logging
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.plan import Plan
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import Sample
from keras_janus.evaluation.calibration_photos import calibration_samples, typical_photos
from keras_janus.evaluation.evaluator import Evaluator, Score, Scores
from keras_janus.teaching.heads import Heads
from tests.teaching.support import OWN, paint
from tests.workflow.support import RELEASED, colour_network


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A classifier of three colours, with a small network, and both can say unknown."""
    folder = tmp_path_factory.mktemp("unknown")
    model = keras.saving.load_model(RELEASED / "tuned.keras")
    bundle = kj.Bundle(kj.export_bundle(model, folder / "bundle", quantize=None))
    bundle.teach(known=paint(folder / "known", OWN, 12, seed=1))
    added_on = paint(folder / "added", OWN, 8, seed=2)
    bundle.add(
        colour_network(), labels=["red", "green", "blue"], preprocessing="unit", images=added_on
    )
    return folder


@pytest.fixture
def calibrated_on(original, tmp_path_factory):
    def run(images, bundle=None):
        bundle = bundle or shutil.copytree(original / "bundle", tmp_path_factory.mktemp("c") / "b")
        kj.Bundle(bundle).calibrate(images, codecs="none", runtime="litert", threads=1)
        return bundle, read_calibration(BundleFolder.open(bundle))

    return run


def add_camera_frames(folder, scene, junk=7):
    """Loose photos of no class, and near duplicates of `scene` beside it."""
    rng, pixels = np.random.default_rng(0), np.asarray(Image.open(scene))
    for index in range(junk):
        coarse = rng.integers(0, 2, (3, 3, 1)) * 90 + rng.integers(120, 165, (3, 3, 3))
        Image.fromarray(coarse.astype(np.uint8)).resize((40, 40)).save(folder / f"junk{index}.png")
    for index in range(34):
        noisy = (pixels + rng.normal(0, 1, pixels.shape)).round().clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(scene.with_name(f"still{index}.png"))


def test_junk_and_a_still_scene_change_no_threshold_and_no_figure(calibrated_on, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    photos = paint(tmp_path / "photos", OWN, 6, seed=3)
    clean = calibrated_on(photos)[1]
    add_camera_frames(photos, photos / "red" / "00.png")
    bundle, found = calibrated_on(photos)
    for place in (0, -1):  # The model, and the small network.
        own, wanted = found.levels[place], clean.levels[place]
        assert own.known == pytest.approx(wanted.known, rel=1e-4)
        assert len(own.known) > 0
    assert (own.quality.images, own.quality.agreement) == (18, wanted.quality.agreement)
    with kj.Client(bundle, threads=1) as client:
        assert all(client.classify(path).unknown for path in photos.glob("junk*"))
        refused = sum(client.classify(path).unknown for path in photos.glob("*/0*"))
    assert f"for {refused} of 18 labelled photos and 7 of 7 unlabelled photos" in caplog.text


@pytest.mark.parametrize("labelled", [(), ("red",)])
def test_without_labels_of_most_classes_the_thresholds_stay(
    calibrated_on, tmp_path, caplog, labelled
):
    bundle, before = calibrated_on(paint(tmp_path / "first", OWN, 2, seed=3))
    photos = paint(tmp_path / "photos", OWN, 4, seed=4)
    add_camera_frames(photos, photos / "blue" / "00.png")
    for path in list(photos.glob("*/*")):
        if path.parent.name not in labelled:
            path.rename(photos / f"{path.parent.name}-{path.name}")
    after = calibrated_on(photos, bundle)[1]
    assert (after.levels[0].known, after.levels[-1].known) == (
        before.levels[0].known,
        before.levels[-1].known,
    )
    assert after.levels[0].known
    assert 'thresholds for "unknown" stay as they are' in caplog.text


def test_each_class_weighs_the_same(calibrated_on, tmp_path, monkeypatch):
    def refitted(heads, level, distances, weights, real=Heads.refitted):
        given.append(sorted(weights))
        return real(heads, level, distances, weights)

    given = []
    monkeypatch.setattr(Heads, "refitted", refitted)
    calibrated_on(paint(paint(tmp_path / "photos", ["red"], 8, seed=5), ["blue", "green"], 2, 6))
    reds = len(given[0]) - 4  # One may be so like a stored photo that it passes for it.
    assert given[0] == [1 / reds] * reds + [1 / 2] * 4
    assert reds >= 6


def test_the_photos_that_gave_a_network_its_classes_do_not_tighten_its_threshold(
    calibrated_on, original, tmp_path
):
    assert min(calibrated_on(original / "added")[1].levels[-1].known) >= 1
    photos = paint(tmp_path / "photos", OWN, 6, seed=3)
    fresh = calibrated_on(photos)[1].levels[-1]
    for path in (original / "added").glob("*/*"):
        shutil.copy(path, photos / path.parent.name / f"old{path.name}")
    assert fresh.network.is_separate
    assert calibrated_on(photos)[1].levels[-1].known == pytest.approx(fresh.known, rel=1e-4)


def test_a_few_labelled_photos_and_many_others_are_all_used(bundle, tmp_path):
    paths = sorted(paint(tmp_path / "photos", count=8).glob("*/*"))
    entries, classes = [Entry(x, x.name) for x in paths], [*[0] * 4, *[None] * 36]
    labels = [x.label for x in calibration_samples(bundle, entries, classes, 10)[0]]
    assert labels == [0] * 4 + [None] * 6


def test_the_figures_keep_the_usual_refusals_and_cap_one_scene():
    def rows(count, answer, distance):
        return [Score(1, 0, answer=answer, distance=distance)] * count

    items = [*rows(30, 1, 0.5), *rows(30, 2, 0.5)]
    scores = Scores([*rows(320, 0, 0.1), *items, *rows(20, 1, 1.1), *rows(60, 2, 9)])
    typical = typical_photos(scores, [Sample("", None)] * 460, 1.0)
    assert [x.sum() for x in np.split(typical, [320, 380, 400])] == [100, 60, 20, 0]


def test_a_cascades_share_counts_the_frames_that_no_threshold_spares(
    calibrated_on, original, tmp_path
):
    bundle = kj.Bundle(shutil.copytree(original / "bundle", tmp_path / "bundle"))
    bundle.teach(paint(tmp_path / "lessons", ["white", "yellow"], 4, seed=7))
    photos = paint(tmp_path / "photos", count=5, seed=8)
    found = calibrated_on(photos, tmp_path / "bundle")[1]
    small, whole = found.levels[-1], Plan(found.levels[0])
    least = min(
        (x for x in found.cascades if x.first == small and x.second == whole), key=lambda x: x.share
    )

    evaluator = Evaluator.for_batches(BundleFolder.open(bundle), threads=1)
    images = [DecodedImage(path, evaluator.manifest) for path in photos.glob("*/*")]
    firsts = [evaluator.run(image, [Plan(small)])[0] for image in images]
    assert least.threshold == 0
    assert least.share == np.mean([bool(x.unknown or x.doubtful) for x in firsts]) > 0

    (row,) = bundle.evaluate(photos, mean_cost=0.5, runtime="litert", threads=1)
    assert row["cost"] == pytest.approx(
        row["first_cost"] + row["second_share"] * row["second_cost"]
    )


def test_evaluate_calls_no_figure_calibrated_that_was_not_measured(tiny_bundle, photos):
    (row,) = kj.Bundle(tiny_bundle).evaluate(photos, mean_cost=1, threads=1)
    assert (row["cost"], row["calibrated_agreement"]) == (1, None)

import shutil
from dataclasses import replace

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.core.files import cache_folder
from keras_janus.core.network import Origin
from keras_janus.core.plan import Level
from keras_janus.core.quality import EXACT, Quality
from keras_janus.core.schedule import capped
from keras_janus.datasets.samples import load_samples
from keras_janus.evaluation import calibrate as calibration
from keras_janus.evaluation.calibrate import calibrate
from keras_janus.evaluation.evaluator import Evaluator
from keras_janus.media.codecs import IMAGE_CODECS
from keras_janus.runtime.packet import Packets


def test_the_levels_descend_count_every_image_and_reach_the_device(calibrated):
    manifest, accuracy = calibrated.manifest, read_calibration(calibrated)
    first, *rest = accuracy.levels
    costs = [level.cost for level in rest]
    assert first == Level(manifest.model, manifest.schedule, EXACT)
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] <= 0.3
    for level in rest:
        assert capped(level.schedule, level.network.geometry) == level.schedule
        sent = [x for x in accuracy.cascades if x.first == level and x.second.codec == "jpeg95"]
        assert (level.quality.images, len(sent)) == (12, 6)
        assert level.quality.lower < 0.82  # Twelve images prove little, even if all agree.
    assert rest[0].quality.loss < rest[-1].quality.loss
    assert read_calibration(BundleFolder.open(calibrated.folder.parent / "d")) == accuracy


def test_every_image_codec_is_recorded_with_its_packets_size(calibrated, evaluator, samples):
    records = {x.codec: x for x in read_calibration(calibrated).routes if x.point == 0}
    assert records.keys() == IMAGE_CODECS.keys() >= {"webp90", "avif90"}
    cut, model, write = (
        evaluator.sent(0, "webp90").flat,
        evaluator.manifest.model,
        evaluator.packets.write,
    )
    sizes = [len(write(cut, x.shot.pixels(model), x.shot.frame(model))) for x in samples]
    assert records["webp90"].size == pytest.approx(np.mean(sizes))
    assert records["jpeg50"].quality.loss > records["jpeg95"].quality.loss > 0
    assert records["lzw"].quality == EXACT


@pytest.mark.parametrize(
    ("codecs", "tried", "swept"),
    [("quick", 2, {"jpeg95"}), ("all", 6, {"jpeg95", "webp90", "avif90"})],
)
def test_most_codecs_see_only_the_first_images_unless_all_are_asked_for(
    bundle, samples, monkeypatch, codecs, tried, swept
):
    monkeypatch.setattr(calibration, "_FIRST_IMAGES", 2)
    monkeypatch.setattr(calibration, "_IMAGES_PER_STEP", 2)
    accuracy = read_calibration(calibrate(bundle, samples[:6], threads=1, codecs=codecs))
    counts = {(x.point, x.codec): x.quality.images for x in accuracy.routes}
    points = bundle.manifest.geometry.candidate_points()[1:-1]
    assert {counts[point, "quant"] for point in points} == {tried}
    assert (counts[0, "jpeg50"], counts[0, "webp90"], counts[0, "jpeg95"]) == (tried, tried, 6)
    assert accuracy.levels[-1].quality.images == 6
    assert {x.second.codec for x in accuracy.cascades} == {None, "lzw", "webp-exact", *swept}


def test_without_codecs_nothing_is_packed_and_their_figures_stay(
    bundle, calibrated, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(Packets, "write", lambda *_: pytest.fail("A packet was written"))
    for source in (bundle, calibrated):
        copy = kj.Bundle(shutil.copytree(source.folder, tmp_path / str(source is bundle)))
        found = copy.calibrate(photos, max_images=4, codecs="none", threads=1)
        assert (found["levels"][-1]["images"], bool(found["codecs"])) == (4, source is calibrated)
        assert read_calibration(BundleFolder.open(copy)).routes == read_calibration(source).routes
    with pytest.raises(ValueError, match="Received: codecs='some'"):
        copy.calibrate(photos, codecs="some")


@pytest.mark.parametrize(("minutes", "measured"), [(0, 8), (60, 12)])
def test_minutes_bound_a_large_set_and_each_figure_counts_what_it_saw(
    bundle, samples, monkeypatch, caplog, minutes, measured
):
    monkeypatch.setattr(calibration, "_LEAST_MEASURED", 8)
    monkeypatch.setattr(calibration, "_IMAGES_PER_STEP", 2)
    accuracy = read_calibration(calibrate(bundle, samples, minutes, threads=1))
    assert {level.quality.images for level in accuracy.levels[1:]} == {measured}
    assert ("8 of 12 images" in caplog.text) == (measured == 8)


def test_a_stopped_run_resumes_to_the_same_figures(bundle, calibrated, samples, monkeypatch):
    scored, real_score = [], Evaluator.score

    def score(evaluator, sample, plans):
        if any(plan.codec for plan in plans):  # Choosing the resolutions sends nothing.
            scored.append(sample.name)
            if len(scored) == 10:
                raise KeyboardInterrupt
        return real_score(evaluator, sample, plans)

    monkeypatch.setattr(Evaluator, "score", score)
    with pytest.raises(KeyboardInterrupt):
        calibrate(bundle, samples, threads=1)
    assert BundleFolder.open(bundle.folder) == bundle
    assert read_calibration(calibrate(bundle, samples, threads=1)) == read_calibration(calibrated)
    assert len(scored) == 10 + 4  # The first step of eight images was kept.
    assert not list((cache_folder() / "calibration").iterdir())


def test_a_distilled_level_survives_and_is_measured_again(bundle, samples):
    # The model's own file stands in for a trained one.
    network, accuracy = bundle.manifest.networks[1], read_calibration(bundle)
    network = replace(network, origin=Origin.DISTILLED)
    level = Level(network, kj.Schedule([2, 2, 0, 0]), Quality(0.123, 9, 500))
    with updating(bundle) as (writer, manifest):
        manifest = replace(manifest, networks=(manifest.model,))
        manifest = manifest.plus([network], {"distilled": manifest.files["edge"]})
        bundle = writer.commit(with_calibration(writer, manifest, accuracy.plus([level])))
    after = read_calibration(calibrate(bundle, samples[:4]))
    (kept,) = (x for x in after.levels if x.network.name)
    assert (kept.key, kept.quality.images) == (level.key, 4)
    assert any(cascade.first == kept for cascade in after.cascades)


def test_a_pruned_model_is_its_own_reference(bundle, samples):
    own = kj.Schedule([9, 9, 0, 0])
    with updating(bundle) as (writer, manifest):
        bundle = writer.commit(replace(manifest, networks=(replace(manifest.model, schedule=own),)))
    first, *rest = read_calibration(calibrate(bundle, samples[:4])).levels
    assert (first.schedule, first.quality) == (own, EXACT)
    assert rest
    assert all(level.cost < first.cost for level in rest)


def test_an_embedding_model_gets_cosines_and_no_thresholds(embedder, photos, tmp_path):
    bundle = BundleFolder.open(shutil.copytree(embedder[1], tmp_path / "bundle"))
    found = read_calibration(calibrate(bundle, load_samples(photos, bundle.manifest, 6)))
    level = found.levels[-1]
    assert level.quality.lower < level.quality.agreement < 1
    assert level.quality.loss == pytest.approx(1 - level.quality.agreement)
    assert (level.top1, found.cascades) == (None, ())


def test_one_block_calibrates_and_survives_another_export(photos, tmp_path):
    model = kj.ViT((16, 16, 3), 4, 1, 2, 8, num_classes=3)
    bundle = BundleFolder.open(kj.export_bundle(model, tmp_path, quantize=None))
    accuracy = read_calibration(calibrate(bundle, load_samples(photos, bundle.manifest, 4)))
    assert accuracy.levels[-1].quality.images
    assert (
        read_calibration(BundleFolder.open(kj.export_bundle(model, tmp_path, quantize=None)))
        == accuracy
    )

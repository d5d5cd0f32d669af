import shutil
from dataclasses import replace

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import read_accuracy, read_tables, with_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.writing import updating
from keras_janus.codecs.registry import IMAGE_CODECS
from keras_janus.core.plan import Plan
from keras_janus.core.quality import Level, Quality
from keras_janus.core.schedule import capped
from keras_janus.datasets.image_lists import load_samples
from keras_janus.measuring import calibrate as calibration
from keras_janus.measuring.calibrate import calibrate
from keras_janus.measuring.codec_trials import codec_records, worth_trying
from keras_janus.measuring.levels import Score, image_plans
from keras_janus.measuring.measure import Bench
from keras_janus.wire.packet import Packets


def test_the_levels_descend_count_every_image_and_reach_the_device(calibrated):
    manifest, accuracy = calibrated.manifest, read_accuracy(calibrated)
    first, *rest = accuracy.levels
    costs = [level.cost for level in rest]
    assert first == Level(manifest.schedule, Quality(), 1)
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] <= 0.3
    for level in rest:
        assert capped(level.schedule, manifest.geometry_of(level.variant)) == level.schedule
        assert (level.quality.images, len(level.thresholds)) == (12, 6)
        assert level.quality.lower < 0.82  # Twelve images prove little, even if all agree.
    assert rest[0].quality.loss < rest[-1].quality.loss
    assert read_accuracy(Bundle.open(calibrated.folder.parent / "d")) == accuracy


def test_every_image_codec_is_recorded_with_its_packets_size(calibrated, bench, samples):
    records = {x.codec: x for x in read_accuracy(calibrated).codecs if x.point == 0}
    assert records.keys() == IMAGE_CODECS.keys() >= {"webp90", "avif90"}
    plan, frame = Plan(0, bench.manifest.schedule, "webp90"), bench.manifest.frame
    sizes = [len(bench.packets.write(plan, x.pixels, frame(x.pixels))) for x in samples]
    assert records["webp90"].size == pytest.approx(np.mean(sizes))
    assert records["jpeg50"].quality.loss > records["jpeg95"].quality.loss > 0
    assert records["lzw"].quality == Quality()


def test_fitted_rates_trade_bytes_for_error(calibrated, bench, samples):
    manifest, names = calibrated.manifest, ["pca-fine", "pca-medium", "pca-coarse"]
    fitted = Bench(manifest, bench.engine, Packets(manifest, read_tables(calibrated)))
    plans = [Plan(2, manifest.schedule, name) for name in names]
    whole, *coded = fitted.logits(samples, [bench.exported, *plans])
    errors = np.abs(coded - whole).mean(axis=(1, 2))
    assert 0 < errors[0] < errors[1] < errors[2] < 0.1
    records = {x.codec: x for x in read_accuracy(calibrated).codecs if x.point == 2}
    assert records[names[0]].size > records[names[1]].size > records[names[2]].size
    assert records[names[0]].quality.images == 6  # Not those that the tables were fitted to.


def test_a_point_that_is_not_tried_gets_its_worse_neighbour(bench):
    plans = [Plan(point, bench.manifest.schedule, "quant") for point in (1, 2, 3)]
    wide = [replace(plans[0], point=point) for point in (1, 2, 3, 5, 7, 9, 12)]
    assert [plan.point for plan in worth_trying(wide, (1, 2, 3, 5, 7, 9))] == [1, 5, 9, 12]
    scores = {plan: [Score(1, 0, 0, 0, 9)] for plan in image_plans(bench)}
    scores |= {plans[0]: [Score(1, 0.1, 0, 0, 370)], plans[2]: [Score(0, 0.3, 0, 0, 740)]}
    *_, between, last = codec_records(bench, plans, scores)
    assert (between.point, between.size, between.quality) == (2, 15, last.quality)


@pytest.mark.parametrize(("minutes", "tried"), [(0, 2), (60, 6)])
def test_minutes_cut_the_codec_trials_and_spare_a_small_set(
    bundle, samples, monkeypatch, minutes, tried
):
    monkeypatch.setattr(calibration, "_LEAST_CODEC_TRIALS", 2)
    monkeypatch.setattr(calibration, "_IMAGES_PER_STEP", 2)
    accuracy = read_accuracy(calibrate(bundle, samples, minutes, threads=1))
    counts = {x.codec: x.quality.images for x in accuracy.codecs}
    assert (counts["jpeg50"], counts["quant"], counts["webp90"]) == (tried, tried, 12)
    assert accuracy.levels[-1].quality.images == 12


@pytest.mark.parametrize(("minutes", "measured"), [(0, 8), (60, 12)])
def test_minutes_bound_a_large_set_and_each_figure_counts_what_it_saw(
    bundle, samples, monkeypatch, caplog, minutes, measured
):
    monkeypatch.setattr(calibration, "_LEAST_MEASURED", 8)
    monkeypatch.setattr(calibration, "_IMAGES_PER_STEP", 2)
    accuracy = read_accuracy(calibrate(bundle, samples, minutes, threads=1))
    assert {level.quality.images for level in accuracy.levels[1:]} == {measured}
    assert ("8 of 12 images" in caplog.text) == (measured == 8)


def test_a_stopped_run_resumes_to_the_same_figures(bundle, calibrated, samples, monkeypatch):
    scored, real_score = [], calibration.score

    def score(bench, sample, plans):
        scored.append(sample.name)
        if len(scored) == 8:
            raise KeyboardInterrupt
        return real_score(bench, sample, plans)

    monkeypatch.setattr(calibration, "score", score)
    with pytest.raises(KeyboardInterrupt):
        calibrate(bundle, samples, threads=1)
    assert Bundle.open(bundle.folder) == bundle
    assert read_accuracy(calibrate(bundle, samples, threads=1)) == read_accuracy(calibrated)
    assert len(scored) == 8 + 6
    assert not (bundle.folder / calibration.JOURNAL).exists()


def test_a_distilled_level_survives_and_is_measured_again(bundle, samples):
    # The model's own file stands in for a trained one.
    name, accuracy = next(iter(bundle.manifest.variants)), read_accuracy(bundle)
    schedule = kj.Schedule([2, 2, 0, 0])
    level = Level(schedule, Quality(0.123, 9, 500), bundle.manifest.cost(schedule, name), name)
    with updating(bundle) as (writer, manifest):
        manifest = replace(
            manifest,
            variants={name: replace(manifest.variants[name], distilled=True)},
            files=manifest.files | {"distilled": manifest.files["edge"]},
        )
        accuracy = replace(accuracy, levels=(*accuracy.levels, level))
        bundle = writer.commit(with_accuracy(writer, manifest, accuracy))
    (kept,) = (x for x in read_accuracy(calibrate(bundle, samples[:4])).levels if x.variant)
    assert (kept.schedule, kept.cost, kept.quality.images) == (schedule, level.cost, 4)
    assert kept.thresholds


def test_a_pruned_model_is_its_own_reference(bundle, samples):
    own = kj.Schedule([9, 9, 0, 0])
    with updating(bundle) as (writer, manifest):
        bundle = writer.commit(replace(manifest, schedule=own))
    first, *rest = read_accuracy(calibrate(bundle, samples[:4])).levels
    assert (first.schedule, first.quality) == (own, Quality())
    assert rest
    assert all(level.cost < first.cost for level in rest)


def test_an_embedding_model_gets_cosines_and_no_thresholds(embedder, photos, tmp_path):
    bundle = Bundle.open(shutil.copytree(embedder[1], tmp_path / "bundle"))
    level = read_accuracy(calibrate(bundle, load_samples(photos, bundle.manifest, 6))).levels[-1]
    assert level.quality.lower < level.quality.agreement < 1
    assert level.quality.loss == pytest.approx(1 - level.quality.agreement)
    assert (level.top1, level.thresholds) == (None, ())


def test_one_block_calibrates_and_survives_another_export(photos, tmp_path):
    model = kj.ViT((16, 16, 3), 4, 1, 2, 8, num_classes=3)
    bundle = Bundle.open(kj.export_bundle(model, tmp_path, quantize=None))
    accuracy = read_accuracy(calibrate(bundle, load_samples(photos, bundle.manifest, 4)))
    assert accuracy.levels[-1].quality.images
    assert read_accuracy(Bundle.open(kj.export_bundle(model, tmp_path, quantize=None))) == accuracy

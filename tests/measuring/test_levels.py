import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import rel_entr, softmax

import keras_janus as kj
from keras_janus.bundle.families import family_levels
from keras_janus.bundle.manifest import Variant
from keras_janus.core.defaults import default_levels, level_for_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import Plan
from keras_janus.core.quality import EXACT, Level, Quality
from keras_janus.measuring.levels import find_thresholds, image_plans, measure_levels
from keras_janus.measuring.measure import Bench
from keras_janus.measuring.resolutions import choose_resolutions

HARD = kj.Schedule([17, 9, 4, 0], method="weighted")


def test_shared_blocks_run_once_and_change_no_answer(bench, samples, monkeypatch):
    variant, pixels = next(iter(bench.manifest.variants)), samples[0].pixels
    plans = [
        bench.exported,
        bench.on_edge(kj.Schedule([0, 5, 0, 0])),
        bench.on_edge(kj.Schedule([0, 5, 3, 0])),
        bench.on_edge(kj.Schedule([0, 5, 3, 0], method="weighted")),
        bench.on_edge(kj.Schedule([0, 5, 3, 0], [0, 0, 2, 0])),
        bench.on_edge(bench.manifest.schedule, variant),
        Plan(2, kj.Schedule([0, 5, 3, 0]), "lzw"),
    ]
    alone = [
        bench.engine.run(bench.manifest.frame(pixels, p.variant), p.schedule, variant=p.variant)
        for p in plans
    ]
    stages, blocks = bench.engine.models[None][0], []
    attend = stages.attend
    monkeypatch.setattr(stages, "attend", lambda x, n: blocks.append(n) or attend(x, n))
    found = bench.run(pixels, plans)
    np.testing.assert_allclose([x.logits for x in found], [x.values for x in alone], atol=1e-6)
    assert len(blocks) == 4 + 3 + 2 + 3 + 2 + 4
    assert [x.size > 0 for x in found] == [False] * 6 + [True]


def test_a_level_and_its_thresholds_match_keras_and_pillow(bench, samples, tiny_model):
    def probabilities(model, pixels):
        return softmax(np.asarray(model(model.preprocessing.normalize(np.array(pixels)))), axis=1)

    def as_webp(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "WEBP", quality=90, method=2)
        return np.asarray(Image.open(buffer))

    rng = np.random.default_rng(0)  # Noise suffers from pruning and codecs, as the photos do not.
    pixels = list(rng.integers(0, 256, (25, *samples[0].pixels.shape), np.uint8))
    whole = probabilities(tiny_model, pixels)
    pruned = probabilities(kj.prune(tiny_model, schedule=HARD), pixels)
    coded = probabilities(tiny_model, list(map(as_webp, pixels)))
    labels = [*whole.argmax(1)[:10].tolist(), *[None] * 15]
    given = [replace(samples[0], pixels=x, label=y) for x, y in zip(pixels, labels, strict=True)]
    first, level = measure_levels(bench, given, [(bench.manifest.schedule, None), (HARD, None)])

    assert (first.quality, first.top1, first.thresholds) == (Quality(), 1, ())
    same, same_coded = (x.argmax(1) == whole.argmax(1) for x in (pruned, coded))
    assert 0 < same.mean() < 1
    assert (level.quality.agreement, level.quality.images) == (same.mean(), 25)
    assert level.quality.lower < level.quality.agreement
    assert level.quality.loss == pytest.approx(rel_entr(whole, pruned).sum(1).mean(), rel=1e-2)
    assert level.top1 == same[:10].mean()
    assert [x.share for x in level.thresholds] == pytest.approx(np.arange(1, 13) / 25)
    for threshold in level.thresholds:
        unsure = np.diff(np.sort(pruned)[:, -2:])[:, 0] < threshold.margin
        assert unsure.mean() == threshold.share
        assert threshold.agreement[EXACT] == threshold.agreement["lzw"] == (same | unsure).mean()
        assert threshold.agreement["webp90"] == np.where(unsure, same_coded, same).mean()


def test_a_codec_that_flips_unsure_frames_lowers_the_agreement_and_ties_stay_together():
    margins = np.array([0.1, 0.2, 0.2, 0.2, 0.6, 0.7, 0.8, 0.9, 1.0, 1.0])
    first, coarse = np.array([0, 1, 1, 1, 1, 1, 1, 1, 1, 0]), np.array([1, 0, 0, 0, *[1] * 6])
    found = find_thresholds(margins, first, {"coarse": coarse})
    assert [(x.share, x.agreement["coarse"]) for x in found] == [(0.1, 0.9), (0.4, 0.6), (0.5, 0.6)]
    assert find_thresholds(np.ones(10), first, {"coarse": coarse}) == ()


@pytest.mark.parametrize("below", [0, 0.5])
def test_a_lower_resolution_is_kept_only_where_it_loses_less(bench, samples, monkeypatch, below):
    def logits(samples, plans):
        errors = [
            (1 - plan.cost) if not plan.variant else 0.01 + 9 * (plan.cost > below)
            for plan in plans
        ]
        return np.array([[[error, 0.0]] * len(samples) for error in errors])

    monkeypatch.setattr(bench, "logits", logits)
    plans = choose_resolutions(bench, samples, lambda items, _: items)
    defaults = default_levels(bench.geometry)[1:]
    assert [bool(plan.variant) for plan in plans] == [level.cost <= below for level in defaults]
    assert all(plan.cost <= level.cost for plan, level in zip(plans, defaults, strict=True))


def test_one_image_does_not_decide_for_a_lower_resolution(bench, samples, monkeypatch):
    def logits(samples, plans):
        found = np.zeros((len(plans), len(samples), 2))
        for errors, plan in zip(found[..., 0], plans, strict=True):
            if plan.variant:
                errors[:] = 0.4
            elif plan != bench.exported:
                errors[0] = 3
        return found

    monkeypatch.setattr(bench, "logits", logits)
    plans = choose_resolutions(bench, samples, lambda items, _: items)
    assert {plan.variant for plan in plans} == {None}


def test_a_cost_takes_the_best_measured_level_or_else_its_own_schedule(bench):
    geometry, levels = bench.geometry, default_levels(bench.geometry)
    assert 0.72 < level_for_cost(levels, geometry, 0.75).cost <= 0.75
    distilled = Level(HARD, Quality(0.95, 0.02, 100), 0.3, "small")
    assert level_for_cost([*levels, distilled], geometry, 0.4) == distilled
    assert level_for_cost([*levels, distilled], geometry, 1) == levels[0]
    for cost in (0, 1.5, float("nan"), "0.5"):
        with pytest.raises(ValueError, match="`cost` must be from"):
            level_for_cost(levels, geometry, cost)


@pytest.mark.parametrize(
    ("architecture", "variants"),
    [
        ({"patch_size": 14}, [None] * 4),
        ({"patch_size": 14, "layer_scale": True}, [None, "196", "154", "154"]),
        ({"patch_size": 14, "pooling": "attention"}, [None, None, None, "154"]),
    ],
)
def test_a_family_that_minds_merging_defaults_to_a_lower_resolution(bench, architecture, variants):
    sides = {
        side: Geometry(12, 1 + (side // 14) ** 2, 1, 384, 1536, False) for side in (154, 196, 224)
    }
    manifest = replace(
        bench.manifest,
        architecture=architecture,
        geometry=sides.pop(224),
        schedule=kj.Schedule([0] * 12),
        variants={str(side): Variant((side, side, 3), x) for side, x in sides.items()},
    )
    levels, costs = family_levels(manifest), (0.7, 0.6, 0.5, 0.3)
    chosen = [level_for_cost(levels, manifest.geometry, cost) for cost in costs]
    assert [level.variant for level in chosen] == variants
    for level, cost in zip(chosen, costs, strict=True):
        assert cost - 0.04 < manifest.cost(level.schedule, level.variant) == level.cost <= cost
    assert [x.cost for x in levels] == sorted({x.cost for x in levels}, reverse=True)


def test_engines_side_by_side_answer_as_one_does_and_in_order(bundle, bench, samples):
    plans = [bench.exported, *image_plans(bench)[:1]]
    several = Bench.for_batches(bundle, "litert", threads=3)
    np.testing.assert_array_equal(several.logits(samples, plans), bench.logits(samples, plans))

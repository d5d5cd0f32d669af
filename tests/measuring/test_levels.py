import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import rel_entr, softmax

import keras_janus as kj
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.core.plan import Level, Plan, default_levels
from keras_janus.core.quality import EXACT
from keras_janus.datasets.samples import Sample
from keras_janus.evaluation.calibrate import (
    choose_resolutions,
    find_cascades,
    image_plans,
    measured,
    sweep,
)
from keras_janus.evaluation.evaluator import Evaluator, Score, Scores

HARD = kj.Schedule([17, 9, 4, 0], method="weighted")


def test_shared_blocks_run_once_and_change_no_answer(evaluator, samples, monkeypatch):
    (model, smaller, _), shot = evaluator.manifest.networks, samples[0].shot
    schedules = [
        kj.Schedule([0, 5, 0, 0]),
        kj.Schedule([0, 5, 3, 0]),
        kj.Schedule([0, 5, 3, 0], method="weighted"),
        kj.Schedule([0, 5, 3, 0], [0, 0, 2, 0]),
    ]
    plans = [evaluator.exported, *(Plan(Level.unmeasured(model, x)) for x in schedules)]
    plans += [Plan(Level.unmeasured(smaller)), evaluator.sent(2, "lzw", schedules[1])]
    alone = [
        evaluator.engine.run(shot.frame(x.level.network), x.schedule, network=x.variant)
        for x in plans
    ]
    stages, blocks = evaluator.engine.models[None][0], []
    attend = stages.attend
    monkeypatch.setattr(stages, "attend", lambda x, n: blocks.append(n) or attend(x, n))
    found = evaluator.run(shot, plans)
    np.testing.assert_allclose([x.logits for x in found], [x.values for x in alone], atol=1e-6)
    assert len(blocks) == 4 + 3 + 2 + 3 + 2 + 4
    assert [x.size > 0 for x in found] == [False] * 6 + [True]
    # Each plan has an answer of its own, so taking another's blocks would show above.
    gaps = np.abs([[x.logits - y.logits for x in found[:6]] for y in found[:6]]).max(axis=2)
    assert (gaps + np.eye(6) > 1e-5).all()


def test_levels_and_their_cascades_match_keras_and_pillow(evaluator, tiny_model):
    def probabilities(model, pixels):
        return softmax(np.asarray(model(model.preprocessing.normalize(np.array(pixels)))), axis=1)

    def as_webp(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "WEBP", quality=90, method=2)
        return np.asarray(Image.open(buffer))

    rng = np.random.default_rng(0)  # Noise suffers from pruning and codecs, as the photos do not.
    pixels = list(rng.integers(0, 256, (25, *tiny_model.image_shape), np.uint8))
    model, mild = evaluator.manifest.model, kj.prune(tiny_model, cost=0.7)
    whole = probabilities(tiny_model, pixels)
    pruned = probabilities(kj.prune(tiny_model, schedule=HARD), pixels)
    labels = [*whole.argmax(1)[:10].tolist(), *[None] * 15]
    given = [
        Sample("", DecodedImage(x, evaluator.manifest), y)
        for x, y in zip(pixels, labels, strict=True)
    ]
    levels = [
        evaluator.exported.level,
        *(Level.unmeasured(model, x) for x in (mild.schedule, HARD)),
    ]
    scores = evaluator.scores(given, [*map(Plan, levels), evaluator.sent(0, "webp90")])
    first, _, level = levels = [measured(evaluator, level, scores) for level in levels]

    assert (first.quality, first.top1) == (EXACT, 1)
    same = pruned.argmax(1) == whole.argmax(1)
    assert 0 < same.mean() < 1
    assert (level.quality.agreement, level.quality.images) == (same.mean(), 25)
    assert level.quality.lower < level.quality.agreement
    assert level.quality.loss == pytest.approx(rel_entr(whole, pruned).sum(1).mean(), rel=1e-2)
    assert level.top1 == same[:10].mean()

    coded = probabilities(tiny_model, list(map(as_webp, pixels)))
    seconds = {None: whole, "lzw": whole, "webp-exact": whole, "webp90": coded}
    cascades = [x for x in find_cascades(evaluator, levels, scores) if x.first == level]
    sent = [x.share for x in cascades if x.second.codec == "webp90"]
    assert sent == pytest.approx(np.arange(1, 13) / 25)
    assert {x.second.level for x in cascades} == set(levels[:2])
    for x in cascades:
        unsure = np.diff(np.sort(pruned)[:, -2:])[:, 0] < x.threshold
        second = seconds[x.second.codec] if x.second.cost == 1 else probabilities(mild, pixels)
        agreeing = np.where(unsure, second.argmax(1) == whole.argmax(1), same)
        assert (x.share, x.agreement, x.top1) == (
            unsure.mean(),
            agreeing.mean(),
            agreeing[:10].mean(),
        )


def test_a_codec_that_flips_unsure_frames_lowers_the_agreement_and_ties_stay_together(evaluator):
    def cascades(margins):
        first, coarse = [0, 1, 1, 1, 1, 1, 1, 1, 1, 0], [1, 0, 0, 0, *[1] * 6]
        own, theirs = (
            Scores([Score(x, 0, 0, y) for x, y in zip(each, margins, strict=True)])
            for each in (first, coarse)
        )
        found = sweep(
            evaluator.exported.level, own, evaluator.exported, theirs, np.arange(1, 26) / 50
        )
        return [(x.share, x.agreement) for x in found]

    margins = [0.1, 0.2, 0.2, 0.2, 0.6, 0.7, 0.8, 0.9, 1.0, 1.0]
    assert cascades(margins) == [(0.1, 0.9), (0.4, 0.6), (0.5, 0.6)]
    assert cascades([1.0] * 10) == []


def with_losses(evaluator, monkeypatch, losses):
    def scores(_samples, plans, _title):
        return {plan: Scores([Score(1, loss) for loss in losses(plan)]) for plan in plans}

    monkeypatch.setattr(evaluator, "scores", scores)
    return choose_resolutions(evaluator, [])


@pytest.mark.parametrize("below", [0, 0.5])
def test_a_lower_resolution_is_kept_only_where_it_loses_less(evaluator, monkeypatch, below):
    def losses(plan):
        return [0.01 + 9 * (plan.cost > below) if plan.variant else 1 - plan.cost]

    levels, defaults = (
        with_losses(evaluator, monkeypatch, losses),
        default_levels(evaluator.manifest.networks),
    )
    assert [bool(x.network.name) for x in levels] == [x.cost <= below for x in defaults[1:]]
    assert all(x.cost <= y.cost for x, y in zip(levels, defaults[1:], strict=True))


def test_one_image_does_not_decide_for_a_lower_resolution(evaluator, monkeypatch):
    levels = with_losses(
        evaluator, monkeypatch, lambda x: [0.02] * 12 if x.variant else [0.7, *[0] * 11]
    )
    assert {level.network.name for level in levels} == {None}


def test_engines_side_by_side_answer_as_one_does_and_in_order(bundle, evaluator, samples):
    plans = [Plan(replace(evaluator.exported.level, schedule=HARD)), *image_plans(evaluator)[:1]]
    several = Evaluator.for_batches(bundle, "litert", threads=3)
    found, wanted = (
        [x.loss for x in y.scores(samples, plans).values()] for y in (several, evaluator)
    )
    assert len(set(wanted[0])) == len(samples)
    np.testing.assert_array_equal(found, wanted)

"""Scoring plans image by image, and summing the scores up as levels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_janus.codecs.registry import IMAGE_CODECS
from keras_janus.core import outputs
from keras_janus.core.plan import Plan
from keras_janus.core.progress import Track, untracked
from keras_janus.core.quality import EXACT, Level, Quality, Threshold
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench

_UNSURE_SHARES = np.arange(1, 26) * 0.02


class Score(NamedTuple):
    """One plan on one image. `margin` and `correct` are NaN where they have no meaning."""

    agreement: float
    loss: float
    margin: float
    correct: float
    size: int


Scores = Mapping[Plan, Sequence[Score]]


def measure_levels(
    bench: Bench,
    samples: Sequence[Sample],
    levels: Sequence[tuple[Schedule, str | None]],
    track: Track = untracked,
) -> list[Level]:
    """Each capped schedule, on the model or on a variant, measured against the exported model."""
    wanted = [bench.on_edge(schedule, variant) for schedule, variant in levels]
    plans = [*wanted, *second_opinions(bench)]
    rows = bench.map(lambda x: score(bench, x, plans), samples, track, "Measuring levels")
    scores = dict(zip(plans, zip(*rows, strict=True), strict=True))
    return [level_of(bench, plan, scores) for plan in wanted]


def score(bench: Bench, sample: Sample, plans: Sequence[Plan]) -> list[Score]:
    """Compares tokens that were coded with the same tokens uncoded, and all else with the model."""
    kind = bench.manifest.output_kind
    references = [
        bench.on_edge(plan.schedule) if plan.codec and plan.point else bench.exported
        for plan in plans
    ]
    found = bench.run(sample.pixels, [*plans, *references])
    logits, wanted = np.split(np.array([outcome.logits for outcome in found], np.float64), 2)
    margins = correct = np.full(len(plans), math.nan)
    if kind != "embedding":
        margins = outputs.margin(logits, kind)
    if sample.label is not None and logits.shape[1] > 1:
        correct = (logits.argmax(axis=1) == sample.label).astype(float)
    columns = [outputs.agreement(logits, wanted, kind), outputs.divergence(logits, wanted, kind)]
    rows = np.transpose([*columns, margins, correct]).tolist()
    return [Score._make([*row, x.size]) for row, x in zip(rows, found, strict=False)]


def image_plans(bench: Bench) -> list[Plan]:
    """A plan for each codec in which the model's images can go to the server."""
    manifest = bench.manifest
    names = [name for name, codec in IMAGE_CODECS.items() if codec.fits(manifest.image_shape)]
    return [Plan(0, manifest.schedule, name) for name in names]


def second_opinions(bench: Bench) -> list[Plan]:
    """The lossy plans by which an unsure frame can go, and which thresholds are measured with."""
    if bench.manifest.output_kind == "embedding":
        return []
    codecs = {plan: IMAGE_CODECS[str(plan.codec)] for plan in image_plans(bench)}
    return [plan for plan, codec in codecs.items() if codec.fine and not codec.lossless]


def quality_of(bench: Bench, scores: Sequence[Score]) -> Quality:
    agreements, losses, *_ = np.transpose(scores)
    return Quality.of(agreements, losses, bench.manifest.output_kind == "embedding")


def level_of(bench: Bench, plan: Plan, scores: Scores) -> Level:
    """`scores` holds `plan` and the second opinions, all on the same images."""
    known = [found.correct for found in scores[plan] if not math.isnan(found.correct)]
    top1 = float(np.mean(known)) if known else None
    if plan == bench.exported:
        return Level(plan.schedule, Quality(), plan.cost, top1=top1)
    thresholds: tuple[Threshold, ...] = ()
    if bench.manifest.output_kind != "embedding":
        agreements, _, margins, *_ = np.transpose(scores[plan])
        exact = [str(p.codec) for p in image_plans(bench) if IMAGE_CODECS[str(p.codec)].lossless]
        second = {str(p.codec): np.transpose(scores[p])[0] for p in second_opinions(bench)}
        second |= dict.fromkeys([*exact, EXACT], np.ones(len(margins)))
        thresholds = find_thresholds(margins, agreements, second)
    quality = quality_of(bench, scores[plan])
    return Level(plan.schedule, quality, plan.cost, plan.variant, top1, thresholds)


def find_thresholds(
    margins: np.ndarray, first: np.ndarray, second: Mapping[str, np.ndarray]
) -> tuple[Threshold, ...]:
    """`first` and each of `second` say, for each image, whether that answer agreed."""
    ranked, found = np.sort(margins), {}
    for count in np.rint(_UNSURE_SHARES * len(ranked)).astype(int):
        if 0 < count < len(ranked):
            margin = float(ranked[count - 1 : count + 1].mean())
            unsure = margins < margin
            after = {name: float(np.where(unsure, x, first).mean()) for name, x in second.items()}
            found[unsure.sum()] = Threshold(margin, float(unsure.mean()), after)
    return tuple(threshold for count, threshold in found.items() if count)

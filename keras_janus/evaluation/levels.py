"""Summing scores up as levels, as routes to the server, and as the cascades between them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from keras_janus.core.network import Origin
from keras_janus.core.plan import (
    Cascade,
    Level,
    Plan,
    Route,
    default_levels,
    level_within,
    lower_resolutions,
)
from keras_janus.core.progress import track
from keras_janus.core.quality import EXACT
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.datasets.samples import Sample
from keras_janus.evaluation.evaluator import Evaluator, Scores
from keras_janus.runtime.codecs import IMAGE_CODECS, TOKEN_CODECS, codec_at
from keras_janus.teaching.heads import NO_MARGIN

# The shares of frames whose second opinion is tried through each codec, and on the edge.
_SENT_SHARES, _PASSED_SHARES = np.arange(1, 26) * 0.02, np.arange(1, 81) * 0.01
# A network is refused if it agrees on no more images than this, and closes no more than this share
# of the gap between chance and full agreement (Cohen's kappa).
_POOR_AGREEMENT, _POOR_KAPPA = 0.6, 0.25


def image_plans(evaluator: Evaluator) -> list[Plan]:
    """A plan for each codec in which the model's images can go to the server."""
    shape = evaluator.manifest.image_shape
    return [evaluator.sent(0, name) for name, codec in IMAGE_CODECS.items() if codec.fits(shape)]


def measured(evaluator: Evaluator, level: Level, scores: Mapping[Plan, Scores]) -> Level:
    """`level` with its figures. `scores` holds it and the exported model, on the same images."""
    own = scores[Plan(level)]
    if Plan(level) == evaluator.exported:
        return replace(evaluator.exported.level, top1=own.top1)
    if level.network.origin is Origin.ADDED and hardly_agrees(evaluator, level, scores):
        raise ValueError(
            f"The network {level.network} gives the model's answer for only "
            f"{own.agreement.mean():.0%} of {len(own.agreement)} images, hardly more than chance "
            "would. Its classes may be in another order, or its preprocessing wrong: add it again "
            "with `labels` or `preprocessing`, or take it out with `remove`"
        )
    return replace(level, quality=own.quality(evaluator.manifest.task), top1=own.top1)


def with_unknown_thresholds(evaluator: Evaluator, level: Level, own: Scores) -> Level:
    """`level` with thresholds for "unknown". Beside labelled photos, others may be of no class."""
    labelled = own.rank >= 0
    return evaluator.heads.refitted(
        level, own.distance[labelled] if labelled.any() else own.distance
    )


def find_cascades(
    evaluator: Evaluator, levels: Sequence[Level], scores: Mapping[Plan, Scores]
) -> list[Cascade]:
    """For measured `levels`, of which the first is the exported model's.

    Each other gets cascades to the exported model, through each codec that is lossless or was
    scored on all images, and those on the edge that no cheaper one matches.
    """
    if not evaluator.manifest.task.has_classes:
        return []
    whole, found = Plan(levels[0]), list[Cascade]()
    sent = {whole: scores[whole]}
    for plan in image_plans(evaluator):
        codec = IMAGE_CODECS[str(plan.codec)]
        if codec.lossless:
            sent[replace(plan, level=levels[0])] = scores[whole]
        elif codec.fine and plan in scores and len(scores[plan].loss) == len(scores[whole].loss):
            sent[replace(plan, level=levels[0])] = scores[plan]
    for first in levels[1:]:
        own = copy.copy(scores[Plan(first)])
        if (limit := evaluator.heads.threshold(first)) is not None:
            own.margin = np.where(own.distance > limit, NO_MARGIN, own.margin)
        for second, theirs in sent.items():
            found += sweep(first, own, second, theirs, _SENT_SHARES)
        seconds = [Plan(level) for level in levels if level.cost > 1.5 * first.cost]
        passes = [x for y in seconds for x in sweep(first, own, y, scores[y], _PASSED_SHARES)]
        best = first.quality.agreement
        for cascade in sorted(passes, key=lambda x: x.mean_cost):
            if (cascade.agreement or 0) > best:
                best = cascade.agreement or 0
                found.append(cascade)
    return found


def sweep(
    first: Level, own: Scores, second: Plan, theirs: Scores, shares: np.ndarray
) -> Iterator[Cascade]:
    """A cascade for each of `shares` that can be told apart. Equal margins stay together."""
    ranked, seen = np.sort(own.margin), {0}
    labelled = own.rank >= 0
    for count in np.rint(shares * len(ranked)).astype(int):
        if not 0 < count < len(ranked):
            continue
        unsure = own.margin < (threshold := max(float(ranked[count - 1 : count + 1].mean()), 0.0))
        if unsure.sum() not in seen:
            seen.add(unsure.sum())
            agreement = float(np.where(unsure, theirs.agreement, own.agreement).mean())
            right = np.where(unsure, theirs.rank, own.rank)[labelled] == 0
            top1 = float(right.mean()) if len(right) else None
            share = float(unsure.mean())
            yield Cascade(first, threshold, second, share, agreement, top1, len(ranked))


def hardly_agrees(evaluator: Evaluator, level: Level, scores: Mapping[Plan, Scores]) -> bool:
    """Whether a separate network's answers are little closer to the model's than chance is."""
    if not level.network.is_separate:
        return False
    both, single = (
        (scores[Plan(level)], scores[evaluator.exported]),
        evaluator.manifest.num_outputs == 1,
    )
    answers, wanted = (np.rint(x.probability).astype(int) if single else x.answer for x in both)
    classes = max(*answers, *wanted) + 1
    ours, theirs = (np.bincount(x, minlength=classes) / len(x) for x in (answers, wanted))
    chance = float(ours @ theirs)
    poor = min(_POOR_AGREEMENT, chance + _POOR_KAPPA * (1 - chance))
    return bool(np.mean(answers == wanted) <= poor)


def choose_resolutions(evaluator: Evaluator, samples: Sequence[Sample]) -> list[Level]:
    """For each default level below the first, the resolution that loses least at its cost.

    A low resolution pays only at low costs. So the costs are tried from the lowest, and a
    resolution that has lost to a higher one is not tried again.
    """
    networks, chosen = evaluator.manifest.networks, {}
    sizes = lower_resolutions(networks)
    for level in track(default_levels(networks[:1])[:0:-1], "Trying lower resolutions"):
        rivals = [level, *filter(None, (level_within(size, level.cost) for size in sizes))]
        if len(rivals) > 1:
            scores = evaluator.scores(samples, list(map(Plan, rivals)))
            # Without the root, one or two of so few images would decide.
            level = min(rivals, key=lambda x: np.sqrt(scores[Plan(x)].loss.clip(0)).mean())
            sizes = sizes[: sizes.index(level.network) + 1] if level.network in sizes else []
        chosen[level.key] = level
    return list(chosen.values())[::-1]


def token_plans(evaluator: Evaluator, schedule: Schedule) -> list[Plan]:
    """Each lossy token codec at each candidate point."""
    return [
        evaluator.sent(point, name, schedule)
        for point in evaluator.geometry.candidate_points()[1:-1]
        for name, codec in TOKEN_CODECS.items()
        if not codec.lossless
    ]


def measured_route(evaluator: Evaluator, plan: Plan, scores: Scores) -> Route:
    point, name = plan.point, str(plan.codec)
    tokens = engine_token_counts(plan.schedule, evaluator.geometry)[point] if point else 1
    quality = EXACT if codec_at(point, name).lossless else scores.quality(evaluator.manifest.task)
    return Route(point, name, quality, float(scores.size.mean()) / tokens)

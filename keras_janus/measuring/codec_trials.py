"""Which codecs calibration tries at which split points, and the records that come of it."""

from collections.abc import Collection, Sequence

import numpy as np

from keras_janus.codecs.registry import TOKEN_CODECS, codec_at
from keras_janus.core.plan import Plan
from keras_janus.core.quality import CodecRecord, Quality
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.measuring.levels import Scores, image_plans, quality_of
from keras_janus.measuring.measure import Bench


def token_plans(bench: Bench, schedule: Schedule, fitted: Collection[int]) -> list[Plan]:
    """Each lossy token codec at each candidate point. The `fitted` points have tables."""
    return [
        Plan(point, schedule, name)
        for point in bench.geometry.candidate_points()[1:-1]
        for name, codec in TOKEN_CODECS.items()
        if not codec.lossless and (point in fitted or not codec.fitted)
    ]


def worth_trying(plans: Sequence[Plan], fitted: Collection[int]) -> list[Plan]:
    """Those at the first, middle and last point with tables, and at any point without."""
    points = sorted(fitted)
    skipped = set(points[1:-1]) - set(points[len(points) // 2 :][:1])
    return [plan for plan in plans if plan.point not in skipped]


def codec_records(bench: Bench, tokens: Sequence[Plan], scores: Scores) -> tuple[CodecRecord, ...]:
    """A point that was not tried gets the worse quality of its two neighbours that were."""
    plans = [*image_plans(bench), *tokens]
    tried = {plan: _record(bench, plan, scores) for plan in plans if plan in scores}

    def between(plan: Plan) -> CodecRecord:
        known = [x for x in tried.values() if x.codec == plan.codec and x.point]
        points = [x.point for x in known]
        after = int(np.searchsorted(points, plan.point))
        qualities = [x.quality for x in known[after - 1 : after + 1]]
        size = float(np.interp(plan.point, points, [x.size or 0 for x in known]))
        worse = max(qualities, key=lambda quality: (-quality.agreement, quality.loss))
        return CodecRecord(plan.point, str(plan.codec), worse, size)

    return tuple(tried.get(plan) or between(plan) for plan in plans)


def _record(bench: Bench, plan: Plan, scores: Scores) -> CodecRecord:
    point, name = plan.point, str(plan.codec)
    tokens = engine_token_counts(plan.schedule, bench.geometry)[point] if point else 1
    quality = Quality() if codec_at(point, name).lossless else quality_of(bench, scores[plan])
    return CodecRecord(
        point, name, quality, float(np.mean([x.size for x in scores[plan]])) / tokens
    )

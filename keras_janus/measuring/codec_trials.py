"""Which codecs calibration tries at which split points, and the routes that come of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from keras_janus.codecs.registry import TOKEN_CODECS, codec_at
from keras_janus.core.plan import Plan, Route
from keras_janus.core.quality import EXACT
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.measuring.bench import Bench, Scores
from keras_janus.measuring.levels import image_plans


def token_plans(bench: Bench, schedule: Schedule) -> list[Plan]:
    """Each lossy token codec at each candidate point."""
    return [
        bench.sent(point, name, schedule)
        for point in bench.geometry.candidate_points()[1:-1]
        for name, codec in TOKEN_CODECS.items()
        if not codec.lossless
    ]


def worth_trying(bench: Bench, plans: Sequence[Plan]) -> list[Plan]:
    """Those at the first, middle and last point that patch tokens cross, and at any other."""
    geometry = bench.geometry
    last = geometry.num_layers - (not geometry.pools_patches)
    points = sorted({plan.point for plan in plans if plan.point <= last})
    skipped = set(points[1:-1]) - set(points[len(points) // 2 :][:1])
    return [plan for plan in plans if plan.point not in skipped]


def measured_routes(
    bench: Bench, tokens: Sequence[Plan], scores: Mapping[Plan, Scores]
) -> tuple[Route, ...]:
    """A point that was not tried borrows the worse quality of its two neighbours that were."""
    plans = [*image_plans(bench), *tokens]
    tried = {plan: _route(bench, plan, scores[plan]) for plan in plans if plan in scores}

    def between(plan: Plan) -> Route:
        known = [x for x in tried.values() if x.codec == plan.codec and x.point]
        points = [x.point for x in known]
        after = int(np.searchsorted(points, plan.point))
        qualities = [x.quality for x in known[after - 1 : after + 1]]
        size = float(np.interp(plan.point, points, [x.size or 0 for x in known]))
        worse = max(qualities, key=lambda quality: (-quality.agreement, quality.loss))
        return Route(plan.point, str(plan.codec), replace(worse, borrowed=True), size)

    return tuple(tried.get(plan) or between(plan) for plan in plans)


def _route(bench: Bench, plan: Plan, scores: Scores) -> Route:
    point, name = plan.point, str(plan.codec)
    tokens = engine_token_counts(plan.schedule, bench.geometry)[point] if point else 1
    quality = EXACT if codec_at(point, name).lossless else scores.quality(bench.manifest.task)
    return Route(point, name, quality, float(scores.size.mean()) / tokens)

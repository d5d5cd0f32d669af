"""Answering first: the first level, which of its answers get a second opinion, and from what."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from keras_janus.codecs.registry import codec_at
from keras_janus.core.calibration import Calibration, level_for_cost
from keras_janus.core.defaults import least_cost
from keras_janus.core.plan import Cascade, Level, Plan, Route
from keras_janus.core.profile import Profile
from keras_janus.core.quality import EXACT, share_interval
from keras_janus.planning.options import Allowed, Rules, allowed_plans, routes, standby_plan

DEFAULT_AGREEMENT = 0.96
_DEFAULT_COST = 0.5
# What ViT-B needs at half the work, for a level that has not been calibrated.
DEFAULT_THRESHOLD, _DEFAULT_CODEC = 0.3, "jpeg95"
# A second pass costs no bytes, so at the default target and above it serves up to this share of
# frames even where fewer would do.
_WORTH_A_SECOND_PASS = 0.14
# Uncalibrated, the first level takes at most this share of a mean cost.
_FIRST_SHARE = 0.75


def cascade_plans(
    calibration: Calibration,
    rules: Rules,
    codecs: Collection[str] | None = None,
    edge: Profile | None = None,
) -> tuple[Allowed, dict[Plan, tuple[Cascade, ...]]]:
    """The plans, and the cascades of each local one: for the server, if any, and for the edge.

    `local` holds the first level, and the cheaper ones that a deadline may force.
    """
    levels = allowed_plans(calibration, Rules(point=rules.point), None).local
    found = routes(calibration, rules, codecs or ())
    nearest = [route for route in found if route.point == found[0].point]
    target = agreement_target(rules)
    if rules.mean_cost is not None:
        on_edge = cascade_for_cost(calibration, rules.mean_cost, rules.cost)
        first, second = Plan(on_edge.first), on_edge.second
        # Any of the lossy codecs may be the best in the time left.
        ways = [x for x in nearest if not codec_at(x.point, x.codec).lossless] or nearest
        cascades: tuple[Cascade, ...] = (on_edge,)
    else:
        cost = max(_DEFAULT_COST, least_cost(levels[0].level.network.exported))
        asked = Rules(alpha=rules.alpha, cost=rules.cost if rules.fixes_level else cost)
        first, second = allowed_plans(calibration, asked, None).local[0], levels[0]
        cascades, ways = (_second_pass(calibration, first.level, target),), []
        if nearest and edge:
            asking = _cheapest_route(calibration, first.level, nearest, target, edge)
            cascades, ways = (asking, *cascades), [asking.second.route or nearest[0]]
    fixed = rules.fixes_level or rules.min_agreement is not None
    standby = standby_plan(calibration, rules, first)
    cheaper = [x for x in levels if x.cost < first.cost and (not fixed or x == standby)]
    # These stand in for the level that the threshold was chosen for.
    threshold = max(cascades[0].threshold, DEFAULT_THRESHOLD)
    after = {x: (Cascade(x.level, threshold, second),) for x in cheaper} | {first: cascades}
    local = (first, *(replace(plan, relaxed=False) for plan in cheaper))
    passes = [plan for plan in levels if plan.cost <= second.cost and plan != second]
    remote = tuple(levels[0].sent_by(route) for route in ways)
    return Allowed(local, remote, (second, *passes), standby), after


def agreement_target(rules: Rules) -> float:
    if rules.min_agreement is not None:
        return rules.min_agreement
    return DEFAULT_AGREEMENT if rules.mean_cost is None else 0.0


def least_agreement(cascade: Cascade) -> float | None:
    """What its agreement is at least, with 95% confidence, or None if it was not measured."""
    if cascade.agreement is None:
        return None
    if not cascade.share:
        return cascade.first.quality.at_least
    return share_interval(cascade.agreement, cascade.images)[0]


def cascade_for_cost(calibration: Calibration, mean_cost: float, cost: float | None) -> Cascade:
    """The measured cascade with the best agreement within `mean_cost`, or else a default one.

    `cost` bounds the first level.
    """
    levels, most = calibration.levels, min(mean_cost, cost or 1)
    firsts = [level for level in levels if level.cost <= most]
    if not firsts:
        least = math.ceil(1000 * min(level.cost for level in levels)) / 1000
        raise ValueError(
            f"This bundle's cheapest level costs {least}. `keras-janus add` and `distill` give it "
            f"cheaper ones. Received: mean_cost={mean_cost}" + f", cost={cost}" * bool(cost)
        )
    measured = [x for x in calibration.cascades if x.second.codec is None]
    tried = {x.first.network for x in measured}
    untried = [x for x in firsts if x.network.is_separate and x.network not in tried]
    within = [x for x in measured if x.first.cost <= most and x.mean_cost <= mean_cost]
    if firsts[0] is levels[0] or any(x.network in tried for x in firsts):
        within += [Cascade.alone(x, Plan(levels[0])) for x in firsts if x.quality.known]
        if within:
            return max(within, key=lambda x: (x.agreement, x.first.quality == EXACT, -x.mean_cost))
    modest = [x for x in firsts if x.cost <= _FIRST_SHARE * mean_cost] or firsts[-1:]
    first = min(untried or modest, key=lambda level: level.quality.loss)
    half = max(_DEFAULT_COST, least_cost(first.network.exported))
    second = level_for_cost(levels, half) if first.cost < half / 2 else levels[0]
    return Cascade(first, DEFAULT_THRESHOLD, Plan(second if second != first else levels[0]))


def _second_pass(calibration: Calibration, level: Level, target: float) -> Cascade:
    steps = _steps(calibration, level, Plan(calibration.levels[0]))
    needed = _least_share(steps, target)
    few = [x for x in steps if (x.share or 0) <= _WORTH_A_SECOND_PASS + 0.005]
    if target < DEFAULT_AGREEMENT or few[-1].threshold <= needed.threshold:
        return needed
    return few[-1]


def _cheapest_route(
    calibration: Calibration, level: Level, among: list[Route], target: float, edge: Profile
) -> Cascade:
    """The route that reaches `target` with the fewest bytes, or else comes closest to it."""
    seconds = [Plan(calibration.levels[0], route) for route in among]
    if not any(x.first.key == level.key for x in calibration.cascades):
        usual = [plan for plan in seconds if plan.codec == _DEFAULT_CODEC] or seconds
        return _steps(calibration, level, min(usual, key=lambda plan: plan.quality.loss))[0]

    def shortfall_and_bytes(cascade: Cascade) -> tuple[float, float]:
        route = cascade.second.route
        assert route is not None
        size = route.size or edge.codec(route.codec, route.point).size(1)
        return max(target - (least_agreement(cascade) or 0.0), 0.0), (cascade.share or 0) * size

    best = (_least_share(_steps(calibration, level, second), target) for second in seconds)
    return min(best, key=shortfall_and_bytes)


def _least_share(steps: Sequence[Cascade], target: float) -> Cascade:
    return max(steps, key=lambda x: (min(least_agreement(x) or 0.0, target), -(x.share or 0)))


def _steps(calibration: Calibration, level: Level, second: Plan) -> list[Cascade]:
    """The cascades from `level` to the exported model, by rising share. Uncalibrated there is one.

    For a route that thresholds were not measured with, all that it loses is laid on the unsure
    frames, and the figure is only as sure as the fewer of the two sets of images make it.
    """
    own = [x for x in calibration.cascades if x.first.key == level.key]
    steps = [replace(x, second=second) for x in own if x.second == second]
    if second.route and not steps:
        codec = second.route.quality
        steps = [
            replace(
                x,
                second=second,
                agreement=max((x.agreement or 0) - (1 - codec.agreement), 0.0),
                images=min(x.images, codec.images or x.images),
            )
            for x in own
            if x.second == Plan(second.level)
        ]
    if not steps and not (level.quality.known and level.quality.loss == 0):
        return [Cascade(level, DEFAULT_THRESHOLD, second)]
    return [Cascade.alone(level, second), *sorted(steps, key=lambda x: x.threshold)]

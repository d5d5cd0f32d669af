"""Answering first: the first level, and which of its answers get a second opinion, and how."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from keras_janus.core.defaults import least_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.profile import Profile
from keras_janus.core.quality import (
    EXACT,
    Accuracy,
    CodecRecord,
    Level,
    Quality,
    Threshold,
    share_interval,
)
from keras_janus.planning.options import Allowed, Option, Rules, allowed_options, routes

DEFAULT_AGREEMENT = 0.96
_DEFAULT_COST = 0.5
# What ViT-B needs at half the work, for a level that has not been calibrated.
DEFAULT_MARGIN, _DEFAULT_CODEC = 0.3, "jpeg95"
# A second pass costs no bytes, so at the default target and above it serves up to this share of
# frames even where fewer would do.
_WORTH_A_SECOND_PASS = 0.14
_LOSSLESS = Quality()


@dataclass(frozen=True)
class Margin:
    """A first answer whose margin is `under` this is unsure.

    `agreement` is a lower bound on what the second opinions then reach, or None if not measured.
    """

    under: float
    agreement: float | None = None


@dataclass(frozen=True)
class Margins:
    """The margins for asking the server, by the one remote option, and for a second pass."""

    target: float
    server: Margin | None
    edge: Margin


def unsure_options(
    geometry: Geometry,
    accuracy: Accuracy,
    rules: Rules,
    codecs: Collection[str] | None,
    edge: Profile,
) -> tuple[Allowed, Margins]:
    """`local` holds the first level, and the cheaper ones unless the rules fix it."""
    target = DEFAULT_AGREEMENT if rules.min_agreement is None else rules.min_agreement
    free = Rules(point=rules.point)
    levels = allowed_options(geometry, accuracy, free, None).local
    asked = replace(free, alpha=rules.alpha, cost=rules.cost)
    asked = (
        asked if rules.fixes_level else replace(free, cost=max(_DEFAULT_COST, least_cost(geometry)))
    )
    first = allowed_options(geometry, accuracy, asked, None).local[0]
    fixed = rules.fixes_level or rules.min_agreement is not None
    cheaper = [x for x in levels if x.level.cost < first.level.cost and not fixed]
    local = (first, *(replace(option, relaxed=False) for option in cheaper))
    on_edge = _second_pass(first.level, target)
    found = routes(geometry, accuracy, rules, codecs or ())
    if not found:
        return Allowed(local, (), levels), Margins(target, None, on_edge)
    nearest = [route for route in found if route.point == found[0].point]
    route, margin = _cheapest_route(first.level, nearest, target, edge)
    remote: tuple[Option, ...] = (levels[0].sent_by(route),)
    return Allowed(local, remote, levels), Margins(target, margin, on_edge)


def _second_pass(level: Level, target: float) -> Margin:
    if not level.thresholds:
        return _unmeasured(level)
    needed = _least_share(level, target, _bound_by(level, EXACT))[1]
    few = [x for x in level.thresholds if x.share <= _WORTH_A_SECOND_PASS + 0.005]
    if target < DEFAULT_AGREEMENT or not few or few[-1].margin <= needed.under:
        return needed
    return Margin(few[-1].margin, _bound_by(level, EXACT)(few[-1]))


def _cheapest_route(
    level: Level, among: list[CodecRecord], target: float, edge: Profile
) -> tuple[CodecRecord, Margin]:
    """The route that reaches `target` with the fewest bytes, or else comes closest to it."""
    if not level.thresholds:
        usual = [route for route in among if route.codec == _DEFAULT_CODEC] or among
        return min(usual, key=lambda route: route.quality.loss), _unmeasured(level)

    def judged(route: CodecRecord) -> tuple[tuple[float, float], CodecRecord, Margin]:
        if route.point == 0 and route.codec in level.thresholds[0].agreement:
            bound = _bound_by(level, route.codec)
        else:
            bound = _bound_by(level, EXACT, route.quality)
        share, margin = _least_share(level, target, bound)
        size = route.size or edge.codec(route.codec, route.point).size(1)
        return (max(target - (margin.agreement or 0.0), 0.0), share * size), route, margin

    return min(map(judged, among), key=lambda each: each[0])[1:]


def _least_share(
    level: Level, target: float, bound: Callable[[Threshold], float]
) -> tuple[float, Margin]:
    steps = [(0.0, Margin(0.0, level.quality.at_least))]
    steps += [(x.share, Margin(x.margin, bound(x))) for x in level.thresholds]
    return max(steps, key=lambda step: (min(step[1].agreement or 0.0, target), -step[0]))


def _bound_by(level: Level, key: str, codec: Quality = _LOSSLESS) -> Callable[[Threshold], float]:
    """The lower bound on a threshold's agreement under `key`.

    All that a further `codec` loses is laid on the unsure frames, and the bound is then only as
    sure as the fewer of the two sets of images make it.
    """
    images = min(level.quality.images, codec.images or level.quality.images)
    return lambda x: share_interval(max(x.agreement[key] - (1 - codec.agreement), 0.0), images)[0]


def _unmeasured(level: Level) -> Margin:
    exact = level.quality.known and level.quality.loss == 0
    return Margin(0.0, 1.0) if exact else Margin(DEFAULT_MARGIN)

"""What the user allows, and the plans and cascades that come of it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from keras_janus.core import checks
from keras_janus.core.defaults import least_cost, resolve_schedule
from keras_janus.core.plan import (
    DEFAULT_IMAGE_CODEC,
    DEFAULT_TOKEN_CODEC,
    Calibration,
    Cascade,
    Level,
    Plan,
    Route,
    level_for_cost,
)
from keras_janus.core.profile import Profile
from keras_janus.core.quality import EXACT, share_interval
from keras_janus.core.schedule import Schedule, alpha_grid, capped
from keras_janus.media.codecs import codec_at

# No frame is sent on a level that agrees on less than this, where another network does its cost.
RUINOUS_AGREEMENT = 0.5
DEFAULT_AGREEMENT = 0.96
_DEFAULT_COST = 0.5
# What ViT-B needs at half the work, for a level that has not been calibrated.
DEFAULT_THRESHOLD, DEFAULT_UNSURE_CODEC = 0.3, "jpeg95"
# A second pass costs no bytes, so at the default target and above it serves up to this share of
# frames even where fewer would do.
_WORTH_A_SECOND_PASS = 0.14
# Uncalibrated, the first level takes at most this share of a mean cost.
_FIRST_SHARE = 0.75
_CHOICES = {
    "policy": ("adaptive", "janus"),
    "codec": (None, DEFAULT_TOKEN_CODEC, "float32", "lzw"),
    "fallback": ("race", "on_failure"),
    "offload": ("auto", "unsure"),
}


@dataclass(frozen=True)
class Rules:
    """What the user allows. The names are `Client`'s."""

    policy: str = "adaptive"
    point: int | None = None
    alpha: float | None = None
    min_agreement: float | None = None
    allow_images: bool = True
    codec: str | None = None
    fallback: str = "race"
    cost: float | None = None
    offload: str = "auto"
    mean_cost: float | None = None
    own_cascade: bool = False  # Set by `for_bundle`, and not by the user.

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"`{name}` must be in {choices}. Received: {name}={value!r}")
        if self.min_agreement is not None:
            checks.share("min_agreement", self.min_agreement)
        for name in ("cost", "mean_cost"):
            if (value := getattr(self, name)) is None:
                continue
            if not (checks.is_number(value) and 0 < value <= 1):
                raise ValueError(
                    f"`{name}` must be above 0 and at most 1. Received: {name}={value!r}"
                )
            if self.alpha is not None:
                raise ValueError(
                    f"Give only one of `alpha` and `{name}`. "
                    f"Received: alpha={self.alpha}, {name}={value}"
                )
        if self.policy == "janus" and (self.min_agreement is not None or self.answers_first):
            raise ValueError(
                "The paper's rule knows no agreement, so `min_agreement`, `mean_cost` and "
                f"offload='unsure' need policy='adaptive'. Received: offload={self.offload!r}, "
                f"min_agreement={self.min_agreement}, mean_cost={self.mean_cost}, policy='janus'"
            )
        if self.point == 0 and not self.allow_images:
            raise ValueError("Point 0 sends the image. Received: point=0, allow_images=False")

    @property
    def fixes_level(self) -> bool:
        return self.alpha is not None or self.cost is not None

    @property
    def answers_first(self) -> bool:
        """Whether frames go through a cascade."""
        return self.offload == "unsure" or self.mean_cost is not None

    def for_bundle(self, calibration: Calibration) -> "Rules":
        """With the bundle's default cascade, if it has one and nothing here says what to run."""
        chosen = self.fixes_level or self.mean_cost or self.point is not None
        if calibration.default is None or chosen or self.policy == "janus":
            return self
        return replace(self, offload="unsure", own_cascade=True)


@dataclass(frozen=True)
class Allowed:
    """A frame may set out on a `local` or a `remote` plan, and fall back on `fallbacks`.

    Under a deadline the `standby` plan runs first, so that an answer is at hand.
    """

    local: tuple[Plan, ...]
    remote: tuple[Plan, ...]
    fallbacks: tuple[Plan, ...]
    standby: Plan | None = None


def allowed_plans(
    calibration: Calibration, rules: Rules, codecs: Collection[str] | None
) -> Allowed:
    """Pairs each allowed level with each point and codec. With no server, `codecs` is None."""
    model = calibration.levels[0].network
    point = None if rules.point is None else model.exported.check_point(rules.point)
    splits = codecs is not None and point not in (None, model.exported.edge_only)
    local = _local_plans(calibration, rules, to_cut=splits, alone=codecs is None)
    floor = 0.0 if splits else rules.min_agreement or 0.0
    remote = []
    for route in routes(calibration, rules, codecs or ()):
        usual = route.codec == _default_codec(route.point, rules)
        for base in (plan for plan in local if plan.level.network == model):
            plan = base.sent_by(route, base.relaxed and usual)
            if (route.quality if rules.fixes_level else plan.quality).at_least >= floor:
                remote.append(plan)
    standby = standby_plan(calibration, rules, local[0])
    if standby and standby not in local:
        local = (*local, standby)
    return Allowed(() if splits else local, tuple(remote), local, standby)


def standby_plan(calibration: Calibration, rules: Rules, first: Plan) -> Plan | None:
    """The cheapest of the small networks that the rules allow, if it is well under `first`."""
    floor = rules.min_agreement or 0.0
    small = [
        level
        for level in calibration.levels
        if level.network.is_separate and level.cost < first.cost / 2
        if level.quality.at_least >= floor
    ]
    if rules.policy == "janus" or not small:
        return None
    return Plan(min(small, key=lambda level: level.cost), relaxed=False)


def routes(calibration: Calibration, rules: Rules, codecs: Collection[str]) -> list[Route]:
    """The allowed ways to reach a server that reads `codecs`."""
    free_codec = rules.policy == "adaptive" and rules.point is None and rules.codec is None
    geometry, found = calibration.levels[0].network.exported, []
    for point in geometry.candidate_points() if rules.point is None else [int(rules.point)]:
        if point == geometry.edge_only or (point == 0 and not rules.allow_images):
            continue
        known = [route for route in calibration.routes if route.point == point]
        if not free_codec:
            name = _default_codec(point, rules)
            unmeasured = Route(point, name, codec_at(point, name).prior)
            known = [route for route in known if route.codec == name] or [unmeasured]
        found += [route for route in known if route.codec in codecs]
    return found


def _local_plans(
    calibration: Calibration, rules: Rules, to_cut: bool, alone: bool
) -> tuple[Plan, ...]:
    """The first is the one for a frame that has no deadline. A device `alone` has no server."""
    own = calibration.levels[0]
    model, geometry = own.network, own.network.exported
    plain = [level for level in calibration.levels if level.network == model]
    levels = plain if to_cut else calibration.levels

    def at_alpha(alpha: float, schedule: Schedule) -> Plan:
        level = next((level for level in plain if level.schedule == schedule), None)
        return Plan(level or Level.unmeasured(model, schedule), alpha=alpha)

    if rules.alpha is not None:
        schedule = resolve_schedule(geometry, rules.alpha, None, own.schedule)
        return (at_alpha(checks.plain(rules.alpha), schedule),)
    if rules.cost is not None:  # Only the model can be cut, so its own level stands beside another.
        first, others = Plan(level_for_cost(levels, rules.cost)), []
        if first.variant and not alone and model.schedule_for(rules.cost):
            beside = level_for_cost(plain, rules.cost)
            others = [Plan(beside)] * (beside.quality.agreement >= RUINOUS_AGREEMENT)
    else:
        # A model that was saved pruned may have been trained so: its own schedule comes first.
        first = Plan(own, alpha=None if own.schedule.prunes else 0.0)
        if rules.policy == "janus":
            alphas = {
                capped(Schedule.from_alpha(alpha, geometry.num_layers), geometry): alpha
                for alpha in alpha_grid(geometry)[:0:-1]
            }
            others = [at_alpha(alpha, schedule) for schedule, alpha in reversed(alphas.items())]
        else:
            floor = rules.min_agreement or 0.0
            others = [Plan(level) for level in levels[1:] if level.quality.at_least >= floor]
    return (first, *(replace(plan, relaxed=False) for plan in others))


def _default_codec(point: int, rules: Rules) -> str:
    if point == 0:
        return "lzw" if rules.codec in ("float32", "lzw") else DEFAULT_IMAGE_CODEC
    return rules.codec or DEFAULT_TOKEN_CODEC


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
    table, target = CascadeTable(calibration), agreement_target(rules)
    on_edge = calibration.default if rules.own_cascade else None
    if on_edge and rules.min_agreement is not None:
        on_edge = table.by_agreement(on_edge.first, on_edge.second, rules.min_agreement)
    if rules.mean_cost is not None:
        on_edge = table.by_cost(rules.mean_cost, rules.cost)
    if on_edge:
        first, second = Plan(on_edge.first), on_edge.second
        # Any of the lossy codecs may be the best in the time left.
        ways = [x for x in nearest if not codec_at(x.point, x.codec).lossless] or nearest
        cascades: tuple[Cascade, ...] = (on_edge,)
    else:
        cost = rules.cost if rules.fixes_level else _default_cost(levels[0].level)
        asked = Rules(alpha=rules.alpha, cost=cost)
        first, second = allowed_plans(calibration, asked, None).local[0], levels[0]
        cascades, ways = (table.by_agreement(first.level, second, target),), []
        if nearest and edge:
            asking = table.fewest_bytes(first.level, target, nearest, edge)
            cascades, ways = (asking, *cascades), [asking.second.route or nearest[0]]
    fixed = rules.fixes_level or rules.min_agreement is not None
    standby = standby_plan(calibration, rules, first)
    cheaper = [x for x in levels if x.cost < first.cost and (not fixed or x == standby)]
    # The cheaper levels replace the one that the threshold was chosen for.
    threshold = max(cascades[0].threshold, DEFAULT_THRESHOLD)
    after = {x: (Cascade(x.level, threshold, second),) for x in cheaper} | {first: cascades}
    local = (first, *(replace(plan, relaxed=False) for plan in cheaper))
    passes = [plan for plan in levels if plan.cost <= second.cost and plan != second]
    remote = tuple(levels[0].sent_by(route) for route in ways)
    return Allowed(local, remote, (second, *passes), standby), after


def agreement_target(rules: Rules) -> float:
    if rules.min_agreement is not None:
        return rules.min_agreement
    return 0.0 if rules.mean_cost or rules.own_cascade else DEFAULT_AGREEMENT


def least_agreement(cascade: Cascade) -> float | None:
    """What its agreement is at least, with 95% confidence, or None if it was not measured."""
    if cascade.agreement is None:
        return None
    if not cascade.share:
        return cascade.first.quality.at_least
    return share_interval(cascade.agreement, cascade.images)[0]


class CascadeTable:
    """A bundle's cascades, to be read by mean cost or by agreement.

    Where calibration has measured none, a reading gives one with the default threshold.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._levels, self._measured = calibration.levels, calibration.cascades
        self._whole = Plan(calibration.levels[0])

    def by_cost(self, mean_cost: float, first_cost: float | None = None) -> Cascade:
        """The best agreement on the edge within `mean_cost`, from a level within `first_cost`."""
        most = min(mean_cost, first_cost or 1)
        firsts = [level for level in self._levels if level.cost <= most]
        if not firsts:
            least = math.ceil(1000 * min(level.cost for level in self._levels)) / 1000
            raise ValueError(
                f"This bundle's cheapest level costs {least}. `keras-janus add` and `distill` give "
                f"it cheaper ones. Received: mean_cost={mean_cost}"
                + (f", cost={first_cost}" if first_cost else "")
            )
        on_edge = [x for x in self._measured if x.second.codec is None]
        tried = {x.first.network for x in on_edge}
        rows = [x for x in on_edge if x.first.cost <= most and x.mean_cost <= mean_cost]
        # Unknown and doubtful frames get a second pass at any threshold, so none is ever alone.
        least_passes = [x for x in on_edge if x.threshold == 0 and x.first.cost <= most]
        passing = {x.first.key for x in least_passes}
        alone = [x for x in firsts if x.quality.known and x.key not in passing]
        rows += [Cascade.alone(x, self._whole) for x in alone]
        rows = rows or sorted(least_passes, key=lambda x: x.mean_cost)[:1]
        if rows and (firsts[0] is self._levels[0] or any(x.network in tried for x in firsts)):
            return max(rows, key=lambda x: (x.agreement, x.first.quality == EXACT, -x.mean_cost))
        untried = [x for x in firsts if x.network.is_separate and x.network not in tried]
        modest = [x for x in firsts if x.cost <= _FIRST_SHARE * mean_cost] or firsts[-1:]
        first = min(untried or modest, key=lambda level: level.quality.loss)
        half = _default_cost(first)
        second = Plan(level_for_cost(self._levels, half)) if first.cost < half / 2 else self._whole
        return Cascade(first, DEFAULT_THRESHOLD, second if second.level != first else self._whole)

    def by_agreement(self, first: Level, second: Plan, target: float) -> Cascade:
        """The fewest second opinions that reach `target`, or else those that come closest."""
        rows = self._rows(first, second)
        needed = max(rows, key=lambda x: (min(least_agreement(x) or 0.0, target), -(x.share or 0)))
        if second.route or target < DEFAULT_AGREEMENT:
            return needed
        few = [x for x in rows if (x.share or 0) <= _WORTH_A_SECOND_PASS + 0.005]
        return max(needed, few[-1], key=lambda x: x.threshold)

    def fewest_bytes(
        self, first: Level, target: float, among: list[Route], edge: Profile
    ) -> Cascade:
        """`by_agreement`, on the route that reaches `target` with the fewest bytes."""
        if not any(x.first.key == first.key for x in self._measured):
            among = [route for route in among if route.codec == DEFAULT_UNSURE_CODEC] or among
            among = [min(among, key=lambda route: route.quality.loss)]

        def shortfall_and_bytes(route: Route) -> tuple[float, float]:
            found = self.by_agreement(first, self._whole.sent_by(route), target)
            size = route.size or edge.codec(route.codec, route.point).size(1)
            return max(target - (least_agreement(found) or 0.0), 0.0), (found.share or 0) * size

        best = min(among, key=shortfall_and_bytes)
        return self.by_agreement(first, self._whole.sent_by(best), target)

    def _rows(self, first: Level, second: Plan) -> list[Cascade]:
        """The cascades from `first` to `second`, by rising share.

        For a route that thresholds were not measured with, all that it loses is laid on the unsure
        frames, and the figure is only as sure as the fewer of the two sets of images make it.
        """
        own = [x for x in self._measured if x.first.key == first.key]
        rows = [replace(x, second=second) for x in own if x.second == second]
        if second.route and not rows:
            codec = second.route.quality
            rows = [
                replace(
                    x,
                    second=second,
                    agreement=max((x.agreement or 0) - (1 - codec.agreement), 0.0),
                    images=min(x.images, codec.images or x.images),
                )
                for x in own
                if x.second == self._whole
            ]
        if not rows and not (first.quality.known and first.quality.loss == 0):
            return [Cascade(first, DEFAULT_THRESHOLD, second)]
        return [Cascade.alone(first, second), *sorted(rows, key=lambda x: x.threshold)]


def _default_cost(level: Level) -> float:
    return max(_DEFAULT_COST, least_cost(level.network.exported))

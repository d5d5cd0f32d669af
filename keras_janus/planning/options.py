"""The plans from which a policy may choose."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from keras_janus.codecs.registry import codec_at
from keras_janus.core import checks
from keras_janus.core.calibration import Calibration, level_for_cost
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, DEFAULT_TOKEN_CODEC, Level, Plan, Route
from keras_janus.core.schedule import Schedule, alpha_grid, capped

# No frame is sent on a level that agrees on less than this, where another network does its cost.
RUINOUS_AGREEMENT = 0.5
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

"""The plans from which a policy may choose."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from keras_janus.core import checks
from keras_janus.core.defaults import estimated_level, least_cost, level_for_cost, resolve_schedule
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, DEFAULT_TOKEN_CODEC, Plan
from keras_janus.core.quality import Accuracy, CodecRecord, Level, Quality
from keras_janus.core.schedule import Schedule, alpha_grid, capped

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

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"`{name}` must be in {choices}. Received: {name}={value!r}")
        if self.min_agreement is not None:
            checks.share("min_agreement", self.min_agreement)
        if self.cost is not None and not (checks.is_number(self.cost) and 0 < self.cost <= 1):
            raise ValueError(f"`cost` must be above 0 and at most 1. Received: cost={self.cost!r}")
        if None not in (self.alpha, self.cost):
            raise ValueError(
                "Give only one of `alpha` and `cost`. "
                f"Received: alpha={self.alpha}, cost={self.cost}"
            )
        if self.policy == "janus" and (self.min_agreement is not None or self.offload == "unsure"):
            raise ValueError(
                "The paper's rule knows no agreement, so `min_agreement` and offload='unsure' need "
                f"policy='adaptive'. Received: min_agreement={self.min_agreement}, "
                f"offload={self.offload!r}, policy='janus'"
            )
        if self.point == 0 and not self.allow_images:
            raise ValueError("Point 0 sends the image. Received: point=0, allow_images=False")

    @property
    def fixes_level(self) -> bool:
        return self.alpha is not None or self.cost is not None


@dataclass(frozen=True)
class Option:
    """A plan at a `level`, and for one that sends, the `route`: its point and codec.

    The paper's rule prefers the lowest `rank`. Only `relaxed` options serve a frame that has no
    deadline.
    """

    plan: Plan
    level: Level
    route: CodecRecord | None = None
    rank: float = 0.0
    relaxed: bool = True

    @property
    def quality(self) -> Quality:
        return self.level.quality.then(self.route.quality if self.route else Quality())

    def sent_by(self, route: CodecRecord, relaxed: bool = True) -> "Option":
        plan = replace(self.plan, point=route.point, codec=route.codec)
        return Option(plan, self.level, route, self.rank, relaxed)


@dataclass(frozen=True)
class Allowed:
    """A frame may set out on a `local` or a `remote` option, and fall back on `fallbacks`."""

    local: tuple[Option, ...]
    remote: tuple[Option, ...]
    fallbacks: tuple[Option, ...]


def on_edge(level: Level, geometry: Geometry, alpha: float | None = None) -> Option:
    plan = Plan(geometry.edge_only, level.schedule, None, alpha, level.variant, level.cost)
    return Option(plan, level, rank=alpha or 0.0)


def allowed_options(
    geometry: Geometry, accuracy: Accuracy, rules: Rules, codecs: Collection[str] | None
) -> Allowed:
    """Pairs each allowed level with each point and codec. With no server, `codecs` is None."""
    point = None if rules.point is None else geometry.check_point(rules.point)
    splits = codecs is not None and point not in (None, geometry.edge_only)
    local = _local_options(
        geometry, accuracy, rules, with_variants=not splits, alone=codecs is None
    )
    floor = 0.0 if splits else rules.min_agreement or 0.0
    remote = []
    for route in routes(geometry, accuracy, rules, codecs or ()):
        usual = route.codec == _default_codec(route.point, rules)
        for base in (option for option in local if not option.level.variant):
            option = base.sent_by(route, base.relaxed and usual)
            if (route.quality if rules.fixes_level else option.quality).at_least >= floor:
                remote.append(option)
    return Allowed(() if splits else local, tuple(remote), local)


def routes(
    geometry: Geometry, accuracy: Accuracy, rules: Rules, codecs: Collection[str]
) -> list[CodecRecord]:
    """The allowed ways to reach a server that reads `codecs`."""
    free_codec = rules.policy == "adaptive" and rules.point is None and rules.codec is None
    found = []
    for point in geometry.candidate_points() if rules.point is None else [int(rules.point)]:
        if point == geometry.edge_only or (point == 0 and not rules.allow_images):
            continue
        records = [record for record in accuracy.codecs if record.point == point]
        if not free_codec:
            name = _default_codec(point, rules)
            unmeasured = CodecRecord(point, name, Quality())
            records = [record for record in records if record.codec == name] or [unmeasured]
        found += [record for record in records if record.codec in codecs]
    return found


def _local_options(
    geometry: Geometry, accuracy: Accuracy, rules: Rules, with_variants: bool, alone: bool
) -> tuple[Option, ...]:
    """The first is the one for a frame that has no deadline. A device `alone` has no server."""
    own, plain = accuracy.levels[0], [level for level in accuracy.levels if not level.variant]
    levels = list(accuracy.levels) if with_variants else plain

    def at_alpha(alpha: float, schedule: Schedule) -> Option:
        level = next((level for level in plain if level.schedule == schedule), None)
        return on_edge(level or estimated_level(schedule, geometry), geometry, alpha)

    if rules.alpha is not None:
        return (
            at_alpha(
                checks.plain(rules.alpha),
                resolve_schedule(geometry, rules.alpha, None, own.schedule),
            ),
        )
    if rules.cost is not None:  # A variant cannot be cut, so a plain level stands beside it.
        first = on_edge(level_for_cost(levels, geometry, rules.cost), geometry)
        others = []
        if first.level.variant and not alone and rules.cost >= least_cost(geometry):
            others.append(on_edge(level_for_cost(plain, geometry, rules.cost), geometry))
    else:
        # A model that was saved pruned may have been trained so: its own schedule comes first.
        first = on_edge(own, geometry, None if own.schedule.prunes else 0.0)
        if rules.policy == "janus":
            alphas = {
                capped(Schedule.from_alpha(alpha, geometry.num_layers), geometry): alpha
                for alpha in alpha_grid(geometry)[:0:-1]
            }
            others = [at_alpha(alpha, schedule) for schedule, alpha in reversed(alphas.items())]
        else:
            floor = rules.min_agreement or 0.0
            others = [on_edge(x, geometry) for x in levels[1:] if x.quality.at_least >= floor]
    return (first, *(replace(option, relaxed=False) for option in others))


def _default_codec(point: int, rules: Rules) -> str:
    if point == 0:
        return "lzw" if rules.codec in ("float32", "lzw") else DEFAULT_IMAGE_CODEC
    return rules.codec or DEFAULT_TOKEN_CODEC

"""The plans from which a policy may choose."""

from dataclasses import dataclass

from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, DEFAULT_TOKEN_CODEC, Plan
from keras_janus.core.quality import Accuracy, CodecRecord, Quality
from keras_janus.core.schedule import Schedule, alpha_grid, capped

POLICIES = ("adaptive", "janus")
_CODECS = (None, DEFAULT_TOKEN_CODEC, "float32", "lzw")


@dataclass(frozen=True)
class Option:
    """A plan, and its rank: of the plans that meet the deadline, the lowest rank wins.

    Only `relaxed` options serve a frame without a deadline. `size` is as in `CodecRecord`.
    """

    plan: Plan
    rank: float = 0.0
    relaxed: bool = True
    size: float | None = None


@dataclass(frozen=True)
class Rules:
    """What the user allows. The names are `Client`'s."""

    policy: str = "adaptive"
    point: int | None = None
    alpha: float | None = None
    min_agreement: float | None = None
    allow_images: bool = True
    codec: str | None = None

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise ValueError(f"`policy` must be in {POLICIES}. Received: policy={self.policy!r}")
        if self.codec not in _CODECS:
            raise ValueError(f"`codec` must be in {_CODECS}. Received: codec={self.codec!r}")
        floor = self.min_agreement
        if floor is not None and not (isinstance(floor, int | float) and 0 <= floor <= 1):
            raise ValueError(
                f"`min_agreement` must be a share from 0 to 1. Received: min_agreement={floor!r}"
            )
        if floor is not None and self.policy == "janus":
            raise ValueError(
                "The paper's rule knows no agreement, so `min_agreement` needs policy='adaptive'. "
                f"Received: min_agreement={floor}, policy='janus'"
            )
        if self.point == 0 and not self.allow_images:
            raise ValueError("Point 0 sends the image. Received: point=0, allow_images=False")


@dataclass(frozen=True)
class Menu:
    """`options` are what the scheduler weighs; `local` are the edge-only plans to fall back on."""

    options: tuple[Option, ...]
    local: tuple[Option, ...]


def build_menu(geometry: Geometry, own: Schedule, accuracy: Accuracy, rules: Rules) -> Menu:
    """Every allowed pairing of a schedule with a point and a codec. `own` is the model's."""
    floor = rules.min_agreement or 0.0
    forced_point = None if rules.point is None else geometry.check_point(rules.point)
    routes = _routes(geometry, accuracy, rules, forced_point)
    forced = forced_point is not None
    options, local = [], []
    for base, quality in _schedules(geometry, own, accuracy, rules):
        if quality.agreement < floor:
            continue
        local.append(base)
        if forced_point in (None, geometry.edge_only):
            options.append(base)
        for route in routes:
            both = quality.then(route.quality)
            if both.agreement < floor and not forced:
                continue
            plan = Plan(route.point, base.plan.schedule, route.codec, base.plan.alpha)
            rank = base.rank if rules.policy == "janus" else both.loss
            relaxed = base.relaxed and route.codec == _default_codec(route.point, rules)
            options.append(Option(plan, rank, relaxed, route.size))
    return Menu(tuple(options), tuple(local))


def _schedules(
    geometry: Geometry, own: Schedule, accuracy: Accuracy, rules: Rules
) -> list[tuple[Option, Quality]]:
    def local(schedule: Schedule, rank: float, relaxed: bool, alpha: float | None = None) -> Option:
        return Option(Plan(geometry.edge_only, schedule, None, alpha), rank, relaxed)

    if rules.alpha is not None:
        schedule = resolve_schedule(geometry, rules.alpha, None, own)
        return [(local(schedule, 0.0, True, rules.alpha), Quality())]
    # A model that was saved pruned may have been trained so: its own schedule comes first.
    first = [(local(own, 0.0, True, None if own.prunes else 0.0), Quality())]
    if rules.policy == "janus":
        levels: dict[Schedule, tuple[Option, Quality]] = {}
        for alpha in alpha_grid(geometry)[1:]:
            schedule = capped(Schedule.from_alpha(alpha, geometry.num_layers), geometry)
            levels.setdefault(schedule, (local(schedule, alpha, False, alpha), Quality()))
        return [*first, *levels.values()]
    rungs = [rung for rung in accuracy.ladder if rung.schedule.prunes and rung.schedule != own]
    return first + [(local(r.schedule, r.quality.loss, False), r.quality) for r in rungs]


def _routes(
    geometry: Geometry, accuracy: Accuracy, rules: Rules, forced_point: int | None
) -> list[CodecRecord]:
    points = geometry.candidate_points() if forced_point is None else [forced_point]
    free_codec = rules.policy == "adaptive" and forced_point is None and rules.codec is None
    routes = []
    for point in points:
        if point == geometry.edge_only or (point == 0 and not rules.allow_images):
            continue
        records = [record for record in accuracy.codecs if record.point == point]
        if not free_codec:
            name = _default_codec(point, rules)
            records = [r for r in records if r.codec == name] or [
                CodecRecord(point, name, Quality())
            ]
        routes += records
    return routes


def _default_codec(point: int, rules: Rules) -> str:
    if point == 0:
        return "lzw" if rules.codec in ("float32", "lzw") else DEFAULT_IMAGE_CODEC
    return rules.codec or DEFAULT_TOKEN_CODEC

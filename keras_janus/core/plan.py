"""What is done with one frame, and all that the planner knows of its accuracy."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from keras_janus.core.checks import is_number
from keras_janus.core.defaults import DEFAULT_COSTS, schedule_for_cost
from keras_janus.core.network import Network, Origin
from keras_janus.core.quality import EXACT, Quality
from keras_janus.core.schedule import Schedule

DEFAULT_TOKEN_CODEC = "quant"
DEFAULT_IMAGE_CODEC = "jpeg90"
_SAME_COST = 0.05  # The step between two default costs.


@dataclass(frozen=True)
class Level:
    """One way to answer: a network under a capped schedule. `top1` is measured on labels.

    `known` is how many times as far from their classes fresh photos lie at this level as the
    bundle's own examples do, at each share that a discriminant keeps a threshold for.
    """

    network: Network
    schedule: Schedule
    quality: Quality
    top1: float | None = None
    known: tuple[float, ...] = ()

    @classmethod
    def unmeasured(cls, network: Network, schedule: Schedule | None = None) -> "Level":
        schedule = schedule or network.schedule
        return cls(network, schedule, network.prior(schedule))

    @functools.cached_property
    def cost(self) -> float:
        """Its share of the unpruned exported model's work."""
        return self.network.cost(self.schedule)

    @property
    def key(self) -> tuple[str | None, Schedule]:
        """What tells it from other levels, whatever has been measured."""
        return self.network.name, self.schedule


@dataclass(frozen=True)
class Route:
    """A way to the server, and how it does. `size` is bytes a token, or bytes at point 0."""

    point: int
    codec: str
    quality: Quality
    size: float | None = None


@dataclass(frozen=True)
class Cut:
    """A plan as plain values, as packets, portable files and results have it. See `Plan`."""

    point: int
    schedule: Schedule
    codec: str | None = None
    alpha: float | None = field(default=None, compare=False)
    variant: str | None = None
    cost: float = field(default=1.0, compare=False)


@dataclass(frozen=True, eq=False)
class Plan:
    """A level, on the edge or by a `route`. Plans are equal if they compute the same.

    `alpha` is set where the schedule is one of the paper's. Only a `relaxed` plan serves a frame
    that has no deadline.
    """

    level: Level
    route: Route | None = None
    alpha: float | None = None
    relaxed: bool = True

    @property
    def point(self) -> int:
        """The blocks that the edge runs before it sends; one more than all if it sends nothing."""
        return self.route.point if self.route else self.level.network.exported.edge_only

    @property
    def codec(self) -> str | None:
        return self.route.codec if self.route else None

    @property
    def schedule(self) -> Schedule:
        return self.level.schedule

    @property
    def variant(self) -> str | None:
        """The name of the network that runs in the exported model's place."""
        return self.level.network.name

    @property
    def cost(self) -> float:
        return self.level.cost

    @functools.cached_property
    def flat(self) -> Cut:
        return Cut(self.point, self.schedule, self.codec, self.alpha, self.variant, self.cost)

    @property
    def quality(self) -> Quality:
        return self.level.quality.then(self.route.quality if self.route else EXACT)

    def sent_by(self, route: Route, relaxed: bool = True) -> "Plan":
        return replace(self, route=route, relaxed=relaxed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        return self.point, self.codec, *self.level.key


@dataclass(frozen=True)
class Cascade:
    """The `first` level answers, and `second` answers again if the margin is under `threshold`.

    That is the `share` of frames. It, and the `agreement` and `top1` of all frames, were measured
    on `images` images, or are None.
    """

    first: Level
    threshold: float
    second: Plan
    share: float | None = None
    agreement: float | None = None
    top1: float | None = None
    images: int = 0

    @classmethod
    def alone(cls, first: Level, second: Plan) -> "Cascade":
        """The cascade in which no frame gets a second opinion."""
        quality = first.quality
        agreement = quality.agreement if quality.known else None
        return cls(first, 0.0, second, 0.0, agreement, first.top1, quality.images)

    @property
    def mean_cost(self) -> float:
        """A second opinion counts as if the device ran it."""
        return self.first.cost + (self.share or 0.0) * self.second.cost


@dataclass(frozen=True)
class Calibration:
    """The exported model's level comes first, and then the others, costliest first.

    `trained_on` has the CRC-32 of the pixels of each image that version 0.2 distilled on.
    `default` is the cascade that a client runs unless it is told otherwise. It is never stored.
    """

    levels: tuple[Level, ...]
    routes: tuple[Route, ...]
    cascades: tuple[Cascade, ...] = ()
    trained_on: frozenset[int] = frozenset()
    default: Cascade | None = None

    def only(self, wanted: Callable[[Network], bool]) -> "Calibration":
        """Without what was measured of other networks."""
        cascades = [x for x in self.cascades if wanted(x.first.network)]
        return replace(
            self,
            levels=tuple(level for level in self.levels if wanted(level.network)),
            cascades=tuple(x for x in cascades if wanted(x.second.level.network)),
        )

    def plus(self, levels: Iterable[Level], cascades: Iterable[Cascade] = ()) -> "Calibration":
        """With more levels, or new figures for some, and cascades between those that it has."""
        own, *others = {level.key: level for level in (*self.levels, *levels)}.values()
        keys = {level.key for level in (own, *others)}
        return replace(
            self,
            levels=(own, *sorted(others, key=lambda level: -level.cost)),
            cascades=(*self.cascades, *(x for x in cascades if x.second.level.key in keys)),
        )


def default_levels(networks: Sequence[Network]) -> tuple[Level, ...]:
    """The exported model, which comes first, and a level for each default cost below its own.

    A level is at a lower resolution where the model's family minds that less than merging.
    """
    model, sizes = networks[0], lower_resolutions(networks)
    limits = list(zip(sizes, model.family.lower_costs(model.exported.num_tokens), strict=False))
    levels, least = [Level(model, model.schedule, EXACT)], model.own_cost
    for cost in DEFAULT_COSTS:
        if cost < least and (plain := level_within(model, cost)):
            least = plain.cost
            lower = (level_within(size, least) for size, most in limits[::-1] if least <= most)
            levels.append(next(filter(None, lower), plain))
    return tuple(levels)


def lower_resolutions(networks: Sequence[Network]) -> list[Network]:
    """The largest first."""
    found = [network for network in networks if network.origin is Origin.RESIZED]
    return sorted(found, key=lambda network: -network.cost(network.unpruned))


def level_within(network: Network, cost: float) -> Level | None:
    """`network` under the mildest schedule that costs at most `cost`, if there is one."""
    schedule = network.schedule_for(cost)
    return Level.unmeasured(network, schedule) if schedule else None


def below_measured(levels: Sequence[Level]) -> tuple[Level, ...]:
    """`levels`, with each default estimate worse than every measurement at its cost or above.

    Those are on ViT-B's scale, on which a model with a sharper head looks worse than it is.
    """

    def lowered(level: Level) -> Level:
        rivals = [x for x in levels if x.quality.known and x.cost > level.cost - _SAME_COST]
        if level.quality.known or level.quality.images or not rivals:
            return level
        estimate = level.network.prior(level.schedule)
        loss = estimate.loss + max(x.quality.loss for x in rivals)
        return replace(level, quality=replace(estimate, loss=loss))

    return tuple(map(lowered, levels))


def level_for_cost(levels: Sequence[Level], cost: float) -> Level:
    """The most accurate of `levels` that costs at most `cost`. The first is the exported model's.

    An unmeasured level of the model itself is fitted to just `cost`. If none is cheap enough, the
    network of the cheapest one that allows it is pruned further.
    """
    model = levels[0].network
    if is_number(cost) and 0 < cost <= 1:
        within = [level for level in levels if level.cost <= cost]
        best = min(within, key=lambda level: level.quality.loss, default=None)
        if best and (best.quality.known or best.network != model):
            return best
        networks = dict.fromkeys(x.network for x in sorted(levels, key=lambda x: x.cost))
        pruned = filter(None, (level_within(network, cost) for network in networks))
        if not best and (further := next(pruned, None)):
            return further
        if not best and len(networks) > 1:
            raise ValueError(
                f"No network of this bundle can be made that cheap. Its cheapest level costs "
                f"{min(level.cost for level in levels):.3g}. Received: cost={cost!r}"
            )
    return Level.unmeasured(model, schedule_for_cost(model.exported, cost))

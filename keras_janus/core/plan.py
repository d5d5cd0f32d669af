"""What is done with one frame."""

import functools
from dataclasses import dataclass, field, replace

from keras_janus.core.network import Network
from keras_janus.core.quality import EXACT, Quality
from keras_janus.core.schedule import Schedule

DEFAULT_TOKEN_CODEC = "quant"
DEFAULT_IMAGE_CODEC = "jpeg90"


@dataclass(frozen=True)
class Level:
    """One way to answer: a network under a capped schedule. `top1` is measured on labels.

    `known` is how many times as far from their classes fresh photos lie at this level as the
    bundle's own examples do, at each share that a discriminant keeps a limit for.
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
    """Where the exported model is split, under which schedule, and how what crosses is coded."""

    point: int
    schedule: Schedule
    codec: str | None = None


@dataclass(frozen=True)
class FlatPlan(Cut):
    """A plan as a result shows it. `Plan` describes each field."""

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
    def flat(self) -> FlatPlan:
        return FlatPlan(self.point, self.schedule, self.codec, self.alpha, self.variant, self.cost)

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

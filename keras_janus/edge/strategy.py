"""Every allowed plan's times, bytes and errors by the two profiles, as arrays."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from keras_janus.core.defaults import ERRORS_A_NAT
from keras_janus.core.plan import Calibration, Cascade, Level, Plan
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule, cap_counts, engine_token_counts, token_counts
from keras_janus.edge.options import Allowed, Rules, allowed_plans, cascade_plans

T = TypeVar("T")

_MAX_FALLBACKS = 12


@dataclass(frozen=True)
class Choice:
    """A plan with the profiles' figures for it, and what follows it.

    One that sends has its place among the remote ones as `row`, which leads to its fallbacks. One
    that answers first has `cascades`: the last is for a second pass on the edge, and one before
    it for the server.
    """

    plan: Plan
    edge_ms: float
    cloud_ms: float = 0.0
    size: float = 0.0
    row: int = -1
    cascades: tuple[Cascade, ...] = ()

    @functools.cached_property
    def error(self) -> float:
        """The share of the model's right answers that this is expected to lose."""
        return -math.expm1(-ERRORS_A_NAT * self.plan.quality.loss)

    @functools.cached_property
    def edge_cost(self) -> float:
        """The share of the unpruned model's work that the edge does, with all blocks alike."""
        if self.plan.codec is None:
            return self.plan.cost
        return self.plan.cost * self.plan.point / self.plan.level.network.exported.num_layers


class Columns:
    """Choices, and their figures side by side."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices
        rows = [(c.edge_ms, c.cloud_ms, c.size, c.error, c.plan.alpha or 0.0) for c in choices]
        columns = np.array(rows).reshape(-1, 5).T.copy()
        self.edge_ms, self.cloud_ms, self.size, self.error, self.alpha = columns
        # A network without tokens is one step, which nothing can interrupt.
        self.stoppable = np.array(
            [x.plan.level.network.geometry is not None for x in choices], bool
        )
        self.relaxed = np.array([choice.plan.relaxed for choice in choices], bool)

    def __len__(self) -> int:
        return len(self.choices)


class Strategy:
    """What a device may do with one server, under the user's `rules`.

    `restarts` are the ways for the edge to answer from the start, and `fallbacks[row]` those to
    finish a remote plan, fastest first. `cascades` follow the local plans.
    """

    def __init__(
        self,
        rules: Rules,
        allowed: Allowed,
        edge: Profile,
        cloud: Profile,
        cascades: Mapping[Plan, tuple[Cascade, ...]] | None = None,
    ) -> None:
        self.rules = rules
        self._geometry = geometry = allowed.fallbacks[0].level.network.exported
        self._edge, self._cloud = edge, cloud
        times = functools.cache(lambda s: [p.cumulative_ms(s, geometry) for p in (edge, cloud)])
        after = cascades or {}
        self.local = Columns([self._from_start(x, after.get(x, ())) for x in allowed.local])
        self.remote = Columns(
            [self._sent(x, row, *times(x.schedule)) for row, x in enumerate(allowed.remote)]
        )
        self.standby = self._from_start(allowed.standby) if allowed.standby else None
        self.codecs = list(dict.fromkeys(plan.codec for plan in allowed.remote))
        self.codec_index = np.array([self.codecs.index(x.codec) for x in allowed.remote], int)
        self.restarts = [self._from_start(plan) for plan in allowed.fallbacks]
        from_cut = functools.cache(lambda point, level: Columns(self._finishes(point, level)))
        self.fallbacks = [from_cut(plan.point, plan.level) for plan in allowed.remote]
        self.fallback_ms = _padded([each.edge_ms for each in self.fallbacks])
        self.fallback_error = _padded([each.error for each in self.fallbacks])

    @classmethod
    def of(
        cls,
        calibration: Calibration,
        rules: Rules,
        edge: Profile,
        cloud: Profile,
        codecs: Collection[str] | None,
    ) -> "Strategy":
        """`codecs` are those that the server reads, or None if there is no server."""
        if codecs is not None:
            ours, theirs = ({*side.image_codecs, *side.token_codecs} for side in (edge, cloud))
            codecs = ours & theirs & set(codecs)
        if rules.answers_first:
            allowed, cascades = cascade_plans(calibration, rules, codecs, edge)
            return cls(rules, allowed, edge, cloud, cascades)
        allowed = allowed_plans(calibration, rules, codecs)
        if not allowed.local and not allowed.remote:  # The server lacks the forced codec.
            allowed = allowed_plans(calibration, rules, None)
        return cls(rules, allowed, edge, cloud)

    @property
    def usual(self) -> Choice:
        """What the edge runs when time is no concern."""
        return (self.local.choices or self.restarts)[0]

    def _from_start(self, plan: Plan, cascades: tuple[Cascade, ...] = ()) -> Choice:
        return Choice(plan, max(self._edge.level_ms(plan.level), 1e-3), cascades=cascades)

    def _sent(self, plan: Plan, row: int, edge: list[float], cloud: list[float]) -> Choice:
        measured = plan.route.size if plan.route else None
        tokens = engine_token_counts(plan.schedule, self._geometry)[plan.point] if plan.point else 0
        sender, receiver = (p.codec(str(plan.codec), plan.point) for p in (self._edge, self._cloud))
        return Choice(
            plan,
            edge[plan.point] + sender.encode(tokens),
            receiver.decode(tokens) + cloud[-1] - cloud[plan.point],
            sender.size(tokens) if measured is None else measured * max(tokens, 1),
            row,
        )

    def _finishes(self, point: int, begun: Level) -> list[Choice]:
        """The model goes on from its cut, and another starts again. Beaten ways are left out."""
        same, ways = list[Choice](), list[Choice]()
        for way in self.restarts:
            (same if point and way.plan.variant == begun.network.name else ways).append(way)
        for target in _spread_over(same):
            plan = self._joined(begun, point, target.plan)
            times = self._edge.cumulative_ms(plan.schedule, self._geometry)
            ways.append(Choice(plan, max(times[-1] - times[point], 1e-3)))
        unbeaten: list[Choice] = []
        for way in sorted(ways, key=lambda way: (way.edge_ms, way.error)):
            if not unbeaten or way.error < unbeaten[-1].error:
                unbeaten.append(way)
        return _spread_over(unbeaten)

    def _joined(self, level: Level, point: int, target: Plan) -> Plan:
        """`level` up to its cut, and from there the quickest way down to `target`'s counts."""
        geometry, begun, goal = self._geometry, level.schedule, target.schedule
        alike = (begun.merge[:point], begun.drop[:point]) == (goal.merge[:point], goal.drop[:point])
        if alike and (begun.method == goal.method or not any(begun.merge[:point])):
            return target
        tokens = token_counts(begun, geometry)[point]
        merges, drops = list(begun.merge[:point]), list(begun.drop[:point])
        wanted = token_counts(goal, geometry)[1:]
        for count, dropping in zip(wanted[point:], goal.drop[point:], strict=True):
            excess = max(tokens - count, 0)
            drop = min(dropping, excess)
            merge, drop = cap_counts(tokens, geometry.num_special, excess - drop, drop)
            merges.append(merge)
            drops.append(drop)
            tokens -= merge + drop
        schedule = Schedule(merges, drops, begun.method if begun.prunes else goal.method)
        estimate = level.network.prior(schedule)
        worst = max(level.quality, target.quality, estimate, key=lambda each: each.loss)
        return Plan(Level(level.network, schedule, replace(worst, borrowed=True)))


def _spread_over(items: list[T]) -> list[T]:
    picks = np.linspace(0, len(items) - 1, min(len(items), _MAX_FALLBACKS)).round()
    return [items[int(index)] for index in picks]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """One array of `rows`, each lengthened with its last value."""
    places = np.arange(max(map(len, rows), default=1))
    return np.array([row.take(places, mode="clip") for row in rows]).reshape(-1, len(places))

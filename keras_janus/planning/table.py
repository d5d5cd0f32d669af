"""Every allowed option's times, bytes and errors by the two profiles, as arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from keras_janus.core.defaults import estimated_level
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import Plan
from keras_janus.core.profile import Profile
from keras_janus.core.quality import Quality
from keras_janus.core.schedule import (
    Schedule,
    cap_counts,
    engine_token_counts,
    token_counts,
)
from keras_janus.planning.options import Allowed, Option, on_edge

T = TypeVar("T")

_MAX_FALLBACKS = 12
# ViT-B on ImageNet loses about this share of its right answers for each nat of divergence.
_ERRORS_A_NAT = 0.25


@dataclass(frozen=True)
class Choice:
    """An option with the profiles' figures for it. `row` is its place among the remote ones."""

    option: Option
    edge_ms: float
    cloud_ms: float = 0.0
    size: float = 0.0
    row: int = -1

    @property
    def plan(self) -> Plan:
        return self.option.plan

    @functools.cached_property
    def error(self) -> float:
        """The share of the model's right answers that this is expected to lose."""
        return -math.expm1(-_ERRORS_A_NAT * self.option.quality.loss)


class Columns:
    """Choices, and their figures side by side."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices
        rows = [(c.edge_ms, c.cloud_ms, c.size, c.error, c.option.rank) for c in choices]
        columns = np.array(rows).reshape(-1, 5).T.copy()
        self.edge_ms, self.cloud_ms, self.size, self.error, self.rank = columns
        self.relaxed = np.array([choice.option.relaxed for choice in choices], bool)

    def __len__(self) -> int:
        return len(self.choices)


class PlanTable:
    """`fallbacks[row]` are the ways for the edge to finish a remote option, fastest first."""

    def __init__(self, geometry: Geometry, allowed: Allowed, edge: Profile, cloud: Profile) -> None:
        self._geometry, self._edge, self._cloud = geometry, edge, cloud
        times = functools.cache(lambda s: [p.cumulative_ms(s, geometry) for p in (edge, cloud)])
        self.local = Columns([self._from_start(option) for option in allowed.local])
        self.remote = Columns(
            [self._sent(x, row, *times(x.plan.schedule)) for row, x in enumerate(allowed.remote)]
        )
        self.codecs = list(dict.fromkeys(option.plan.codec for option in allowed.remote))
        self.codec_index = np.array([self.codecs.index(x.plan.codec) for x in allowed.remote], int)
        restarts = [self._from_start(option) for option in allowed.fallbacks]
        from_cut = functools.cache(lambda *cut: Columns(self._finishes(restarts, *cut)))
        self.fallbacks = [
            from_cut(x.plan.point, x.level.schedule, x.level.quality) for x in allowed.remote
        ]
        self.fallback_ms = _padded([each.edge_ms for each in self.fallbacks])
        self.fallback_error = _padded([each.error for each in self.fallbacks])

    def _from_start(self, option: Option) -> Choice:
        return Choice(option, max(self._edge.edge_only_ms(option.plan, self._geometry), 1e-3))

    def _sent(self, option: Option, row: int, edge: list[float], cloud: list[float]) -> Choice:
        plan, measured = option.plan, option.route.size if option.route else None
        tokens = engine_token_counts(plan.schedule, self._geometry)[plan.point] if plan.point else 0
        sender, receiver = (p.codec(str(plan.codec), plan.point) for p in (self._edge, self._cloud))
        return Choice(
            option,
            edge[plan.point] + sender.encode(tokens),
            receiver.decode(tokens) + cloud[-1] - cloud[plan.point],
            sender.size(tokens) if measured is None else measured * max(tokens, 1),
            row,
        )

    def _finishes(
        self, restarts: list[Choice], point: int, begun: Schedule, quality: Quality
    ) -> list[Choice]:
        """The model goes on from its cut, and a variant starts again. Beaten ways are left out."""
        ways = [way for way in restarts if point == 0 or way.plan.variant]
        if point:
            targets = [way.option for way in restarts if not way.plan.variant]
            for target in _spread_over(targets):
                option = self._joined(begun, quality, point, target)
                times = self._edge.cumulative_ms(option.plan.schedule, self._geometry)
                ways.append(Choice(option, max(times[-1] - times[point], 1e-3)))
        unbeaten: list[Choice] = []
        for way in sorted(ways, key=lambda way: (way.edge_ms, way.error)):
            if not unbeaten or way.error < unbeaten[-1].error:
                unbeaten.append(way)
        return _spread_over(unbeaten)

    def _joined(self, begun: Schedule, quality: Quality, point: int, target: Option) -> Option:
        """`begun` up to its cut, and from there the quickest way down to `target`'s counts."""
        geometry, goal = self._geometry, target.plan.schedule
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
        level = estimated_level(schedule, geometry)
        worst = max(quality, target.level.quality, level.quality, key=lambda each: each.loss)
        return on_edge(replace(level, quality=replace(worst, images=0)), geometry)


def _spread_over(items: list[T]) -> list[T]:
    picks = np.linspace(0, len(items) - 1, min(len(items), _MAX_FALLBACKS)).round()
    return [items[int(index)] for index in picks]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """One array of `rows`, each lengthened with its last value."""
    places = np.arange(max(map(len, rows), default=1))
    return np.array([row.take(places, mode="clip") for row in rows]).reshape(-1, len(places))

"""Choosing a plan. Pure: the same conditions and budget always give the same choice."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import Plan
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule, cap_counts, engine_token_counts, token_counts
from keras_janus.planning.options import Menu, Option

_MAX_RESCUES = 12


@dataclass(frozen=True)
class Conditions:
    """The link and the two machines, as estimated now.

    A pace is the time that work takes as a multiple of the profile's. `size_factors` does the
    same for each codec's packets. No bandwidth means no link.
    """

    bytes_per_ms: float = 0.0
    rtt_ms: float = 0.0
    queue_ms: float = 0.0
    edge_pace: float = 1.0
    cloud_pace: float = 1.0
    size_factors: Mapping[str | None, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    """A plan and its prediction. `edge_ms`, `cloud_ms` and `size` are the profiles' own figures."""

    plan: Plan
    rank: float
    total_ms: float
    remote_ms: float
    edge_ms: float
    cloud_ms: float
    size: float


@dataclass(frozen=True)
class Rescue:
    """A way to finish on the edge from a plan's cut, and its time by the profile."""

    plan: Plan
    edge_ms: float


class Scheduler:
    """Takes the lowest-ranked plan that is predicted to meet the budget, else the fastest.

    With alpha as the rank this is the Janus paper's rule; with measured loss it is ours.
    """

    def __init__(self, geometry: Geometry, menu: Menu, edge: Profile, cloud: Profile) -> None:
        self._geometry, self._menu, self._edge = geometry, menu, edge
        self._rescues: dict[tuple[int, Schedule], list[Rescue]] = {}
        times = {
            schedule: (
                edge.cumulative_ms(schedule, geometry),
                cloud.cumulative_ms(schedule, geometry),
                engine_token_counts(schedule, geometry),
            )
            for schedule in {option.plan.schedule for option in menu.options}
        }

        def costs(option: Option) -> tuple[float, float, float]:
            plan, (local, remote, counts) = option.plan, times[option.plan.schedule]
            if plan.codec is None:
                return local[-1], 0.0, 0.0
            tokens = counts[plan.point] if plan.point else 0
            sender, receiver = (side.codec(plan.codec, plan.point) for side in (edge, cloud))
            return (
                local[plan.point] + sender.encode(tokens),
                receiver.decode(tokens) + remote[-1] - remote[plan.point],
                sender.size(tokens) if option.size is None else option.size * max(tokens, 1),
            )

        self._edge_ms, self._cloud_ms, self._size = np.array([costs(o) for o in menu.options]).T
        self._rank = np.array([option.rank for option in menu.options])
        self._relaxed = np.array([option.relaxed for option in menu.options])
        codecs = [option.plan.codec for option in menu.options]
        self._codecs = list(dict.fromkeys(codecs))
        self._codec_index = np.array([self._codecs.index(codec) for codec in codecs])
        self._remote = np.array([codec is not None for codec in codecs])
        self._rescued_ms = self._edge_ms + [
            min(rescue.edge_ms for rescue in self.rescues(option.plan)) if remote else 0.0
            for option, remote in zip(menu.options, self._remote, strict=True)
        ]

    @property
    def has_remote(self) -> bool:
        return bool(self._remote.any())

    @property
    def has_local(self) -> bool:
        return not self._remote.all()

    def choose(
        self,
        now: Conditions,
        budget_ms: float | None,
        *,
        rescuable: bool = False,
        remote_only: bool = False,
    ) -> Choice:
        """Picks a plan for a frame that has `budget_ms` left; with None, the fastest relaxed one.

        With `rescuable`, and where an edge plan meets the budget, a plan qualifies only if the
        edge could still finish it in time alone.
        """
        factors = np.array([now.size_factors.get(codec, 1.0) for codec in self._codecs])
        sending = self._size * factors[self._codec_index] / max(now.bytes_per_ms, 1e-9)
        remote = self._remote * (
            now.rtt_ms + sending + now.queue_ms + self._cloud_ms * now.cloud_pace
        )
        total = self._edge_ms * now.edge_pace + remote
        usable = self._remote if remote_only else np.ones_like(self._remote)
        if budget_ms is None:
            pool = usable & self._relaxed
        else:
            pool = usable & (total <= budget_ms)
            if rescuable and (pool & ~self._remote).any():
                pool &= self._rescued_ms * now.edge_pace <= budget_ms
            if pool.any():
                pool &= self._rank == self._rank[pool].min()
        best = int(np.where(pool if pool.any() else usable, total, math.inf).argmin())
        figures = (self._rank, total, remote, self._edge_ms, self._cloud_ms, self._size)
        return Choice(self._menu.options[best].plan, *(float(x[best]) for x in figures))

    def rescues(self, plan: Plan) -> list[Rescue]:
        """The ways for the edge to finish from `plan`'s cut, most accurate first."""
        key = (plan.point, plan.schedule)
        if key not in self._rescues:
            local = sorted(self._menu.local, key=lambda option: option.rank)
            picks = np.unique(np.linspace(0, len(local) - 1, _MAX_RESCUES).round().astype(int))
            finishes = dict.fromkeys(self._joined(plan, local[i].plan) for i in picks)
            self._rescues[key] = [
                Rescue(finish, self._edge_ms_between(finish.schedule, plan.point))
                for finish in finishes
            ]
        return self._rescues[key]

    def _edge_ms_between(self, schedule: Schedule, start: int) -> float:
        times = self._edge.cumulative_ms(schedule, self._geometry)
        return times[-1] - times[start]

    def _joined(self, plan: Plan, target: Plan) -> Plan:
        """`plan` up to its cut, and from there the quickest way down to `target`'s counts."""
        geometry, first, point = self._geometry, plan.schedule, plan.point
        if point == 0 or first == target.schedule:
            return target
        tokens = token_counts(first, geometry)[point]
        merges, drops = list(first.merge[:point]), list(first.drop[:point])
        wanted = token_counts(target.schedule, geometry)[1:]
        for goal, dropping in zip(wanted[point:], target.schedule.drop[point:], strict=True):
            excess = max(tokens - goal, 0)
            drop = min(dropping, excess)
            merge, drop = cap_counts(tokens, geometry.num_special, excess - drop, drop)
            merges.append(merge)
            drops.append(drop)
            tokens -= merge + drop
        method = first.method if first.prunes else target.schedule.method
        return Plan(geometry.edge_only, Schedule(merges, drops, method))

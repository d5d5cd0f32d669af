"""What is used until something is measured: a schedule for any cost, and an estimate of its loss.

The schedules lie on a path through those that a search found for ViT-B/16. The estimates rank plans
sensibly, and are never reported. They are ViT-B/16's figures on ImageNet, the cosines between
other families' pruned and unpruned outputs, and a guess for a small network.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.core.checks import is_number
from keras_janus.core.geometry import Geometry
from keras_janus.core.quality import Quality
from keras_janus.core.schedule import Schedule, alpha_grid, cap_counts, capped, relative_cost

_PATCHES = 196
_STEPS = 256  # From one default schedule to the next.
_SEARCHED = (
    Schedule([0, 0, 0, 0, 0, 0, 0, 20, 22, 0, 38, 0]),
    Schedule([0, 0, 0, 0, 13, 15, 17, 15, 17, 0, 30, 0]),
    Schedule([0, 0, 0, 15, 24, 13, 15, 32, 12, 0, 21, 0]),
    Schedule([0, 0, 0, 15, 51, 11, 31, 22, 8, 0, 29, 0]),
    Schedule([0, 0, 24, 13, 45, 10, 27, 19, 7, 0, 25, 0]),
    Schedule([0, 0, 24, 42, 37, 8, 22, 16, 6, 0, 20, 0]),
    Schedule([0, 0, 24, 42, 63, 6, 16, 11, 4, 0, 15, 0]),
    Schedule([0, 0, 58, 34, 50, 5, 13, 9, 3, 0, 12, 0]),
    Schedule([21, 0, 52, 30, 45, 4, 12, 8, 12, 0, 6, 0]),
    Schedule([21, 0, 41, 24, 36, 3, 10, 6, 9, 4, 3, 0], [0, 36, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
)
DEFAULT_COSTS = (0.9, 0.8, 0.7, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3)

# ViT-B on ImageNet loses about this share of its right answers for each nat of divergence.
ERRORS_A_NAT = 0.25
# A small pretrained classifier beside ViT-B, on ImageNet.
OTHER_NETWORK = Quality(0.8, 0.6)
# ViT-B/16 on ImageNet: a cost, its agreement and its loss.
_VIT_B = (
    (0.0, 0.0, 8.0),
    (0.3, 0.76, 0.76),
    (0.35, 0.855, 0.4),
    (0.4, 0.915, 0.159),
    (0.45, 0.935, 0.072),
    (0.5, 0.955, 0.0295),
    (0.55, 0.96, 0.0145),
    (0.6, 0.96, 0.0104),
    (0.7, 0.97, 0.0054),
    (0.8, 0.99, 0.0016),
    (0.9, 0.99, 0.0002),
    (1.0, 1.0, 0.0),
)
_LEAST_TOKENS = 196  # No smaller model was measured.


def least_cost(geometry: Geometry) -> float:
    """The cost of keeping one patch."""
    return relative_cost(_following(_lone_patch(geometry), geometry), geometry)


def resolve_schedule(
    geometry: Geometry,
    alpha: float | None,
    schedule: Schedule | None,
    default: Schedule,
    cost: float | None = None,
) -> Schedule:
    """The capped schedule meant by an `alpha`, `schedule` or `cost` argument; else `default`."""
    arguments = {"alpha": alpha, "schedule": schedule, "cost": cost}
    given = [f"{name}={value}" for name, value in arguments.items() if value is not None]
    if len(given) > 1:
        raise ValueError(
            f"Give only one of `alpha`, `schedule` and `cost`. Received: {', '.join(given)}"
        )
    if cost is not None:
        return schedule_for_cost(geometry, cost)
    if alpha is not None:
        largest = alpha_grid(geometry)[-1]
        # The slack admits a float32 spelling of the largest alpha.
        if not is_number(alpha) or not 0 <= alpha <= largest + 1e-6:
            raise ValueError(
                f"`alpha` must be from 0 to {largest} for a model of {geometry.num_layers} blocks "
                f"and {geometry.num_tokens} tokens. Received: alpha={alpha!r}"
            )
        schedule = Schedule.from_alpha(round(float(alpha), 6), geometry.num_layers)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise ValueError(f"`schedule` must be a `Schedule`. Received: schedule={schedule!r}")
    return capped(schedule or default, geometry)


def schedule_for_cost(geometry: Geometry, cost: float) -> Schedule:
    """The mildest schedule that costs at most `cost`, on a path through the default ones."""
    depth, lone_patch = geometry.num_layers, _lone_patch(geometry)
    path = [
        0 * lone_patch,
        *(_removed(original, geometry) for original in _SEARCHED),
        lone_patch,
    ]

    def at(step: int) -> Schedule:
        leg, rest = divmod(step, _STEPS)
        removed = path[leg] + (path[leg + 1] - path[leg]) * rest / _STEPS if rest else path[leg]
        return _following(removed, geometry)

    steps = range(_STEPS * (len(path) - 1) + 1)
    least = least_cost(geometry)
    if not is_number(cost) or not least <= cost <= 1:
        raise ValueError(
            f"`cost` must be from {math.ceil(least * 1000) / 1000} to 1 for a model of {depth} "
            f"blocks and {geometry.num_tokens} tokens. Received: cost={cost!r}"
        )
    first = bisect_left(steps, True, key=lambda step: relative_cost(at(step), geometry) <= cost)
    return at(first) if first else Schedule([0] * depth)


def schedule_within(geometry: Geometry, cost: float, whole: Geometry) -> Schedule | None:
    """The mildest schedule that does at most `cost` of the work of `whole`, if there is one."""
    share = min(cost / relative_cost(Schedule([0] * geometry.num_layers), geometry, whole), 1)
    return schedule_for_cost(geometry, share) if share >= least_cost(geometry) else None


def _lone_patch(geometry: Geometry) -> np.ndarray:
    return np.array([[0.0], [geometry.num_tokens]]).repeat(geometry.num_layers, axis=1)


def _removed(original: Schedule, geometry: Geometry) -> np.ndarray:
    """The tokens merged, and dropped, up to each block: the same share by the same depth."""
    patches, depth = geometry.num_tokens - geometry.num_special, len(original.merge)
    ends = np.arange(1, geometry.num_layers + 1) * depth / geometry.num_layers
    totals = np.cumsum([[0, *original.merge], [0, *original.drop]], axis=1) * patches / _PATCHES
    removed = np.array([np.interp(ends, range(depth + 1), total) for total in totals])
    if not geometry.pools_patches:  # The runtimes skip the last block's patch tokens anyway.
        removed[:, -1] = removed[:, -2] if geometry.num_layers > 1 else 0
    return removed


def _following(removed: np.ndarray, geometry: Geometry) -> Schedule:
    """The capped schedule that keeps closest to these running totals."""
    merges: list[int] = []
    drops: list[int] = []
    for merged, dropped in removed.T:
        tokens = geometry.num_tokens - sum(merges) - sum(drops)
        wanted = round(merged) - sum(merges), round(dropped) - sum(drops)
        merge, drop = cap_counts(tokens, geometry.num_special, *wanted)
        merges.append(merge)
        drops.append(drop)
    if not geometry.pools_patches and geometry.num_layers > 1:
        merges[-1] = drops[-1] = 0
    return Schedule(merges, drops, "weighted")


@dataclass(frozen=True)
class Family:
    """How a kind of ViT takes to merging. It has the architecture's `traits`.

    `lower_up_to` gives the highest cost that each lower resolution serves, the largest first. At
    those costs merging alone leaves the `cosines`, by cost. A student merges down to `merged` of
    its own work, and a lower resolution saves the rest.
    """

    traits: tuple[tuple[str, object], ...] = ()
    lower_up_to: tuple[float, ...] = ()
    cosines: tuple[tuple[float, float], ...] = ()
    merged: float = 0.62

    def lower_costs(self, num_tokens: int) -> tuple[float, ...]:
        return self.lower_up_to if num_tokens >= _LEAST_TOKENS else ()

    def merging(self, cost: float, num_tokens: int) -> Quality:
        """The estimate for the model itself, pruned to `cost`."""
        usual = usual_quality(cost)
        if cost > max(self.lower_costs(num_tokens), default=0):
            return usual
        cosine = float(np.interp(cost, *np.transpose(self.cosines)))
        return Quality(cosine, max(-math.log(cosine) / ERRORS_A_NAT, usual.loss))


_DINOV2 = Family(
    (("layer_scale", True), ("patch_size", 14)),
    (0.6, 0.5),
    ((0.3, 0.09), (0.5, 0.78), (0.7, 0.98)),
    merged=0.9,
)
_SIGLIP = Family((("pooling", "attention"),), (0.0, 0.4), ((0, 0.01), (0.3, 0.66), (0.5, 0.94)))


def family_of(architecture: Mapping[str, Any]) -> Family:
    """No checkpoint or released file names its family, so its traits tell."""
    families = _DINOV2, _SIGLIP, Family()
    return next(x for x in families if all(architecture.get(k) == v for k, v in x.traits))


def usual_quality(cost: float) -> Quality:
    costs, *figures = np.transpose(_VIT_B)
    agreement, loss = (float(np.interp(cost, costs, each)) for each in figures)
    return Quality(agreement, loss)

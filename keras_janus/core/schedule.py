"""How many tokens each block removes."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from keras_janus.core.checks import is_number
from keras_janus.core.geometry import Geometry

ALPHA_STEPS_PER_UNIT = 100
METHODS = ("bipartite", "weighted")


@dataclass(frozen=True, init=False)
class Schedule:
    """The number of tokens that each block drops, then merges.

    Args:
        merge: Tokens merged into their most similar partner, one count a block.
        drop: Tokens discarded because the class token attends to them least, one count a block.
        method: How tokens are chosen for merging. "bipartite" is Token Merging's matching of even
            against odd positions. "weighted" compares all pairs and spares large or much-attended
            tokens, which loses less accuracy for the same counts.

    Either list may be left out. A count larger than a block can give is capped when the schedule
    meets a model.

    >>> Schedule.from_alpha(0.3, num_layers=12).merge
    (9, 8, 6, 5, 4, 3, 2, 2, 1, 1, 1, 1)
    """

    merge: tuple[int, ...]
    drop: tuple[int, ...]
    method: str

    def __init__(
        self,
        merge: Iterable[int] | None = None,
        drop: Iterable[int] | None = None,
        method: str = "bipartite",
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"`method` must be one of {METHODS}. Received: method={method!r}")
        merges, drops = _counts("merge", merge), _counts("drop", drop)
        depth = len(merges) or len(drops)
        if depth == 0 or (drops and len(drops) != depth):
            raise ValueError(
                "`merge` and `drop` must hold one count for each block. "
                f"Received: merge={list(merges)}, drop={list(drops)}"
            )
        object.__setattr__(self, "merge", merges or (0,) * depth)
        object.__setattr__(self, "drop", drops or (0,) * depth)
        object.__setattr__(self, "method", method)

    @classmethod
    def from_alpha(cls, alpha: float, num_layers: int) -> "Schedule":
        """The Janus paper's schedule: block l of N merges `floor(2 ** (alpha * (N - l)))`."""
        if not is_number(alpha) or not 0 <= alpha < math.inf:
            raise ValueError(f"`alpha` must be a number of at least 0. Received: alpha={alpha!r}")
        if alpha == 0:
            return cls([0] * num_layers)
        return cls(_floor_exp2(alpha * left) for left in reversed(range(num_layers)))

    @property
    def prunes(self) -> bool:
        """Whether any token is removed."""
        return any(self.merge) or any(self.drop)

    def get_config(self) -> dict[str, Any]:
        """JSON data from which `Schedule(**config)` rebuilds this schedule."""
        return {"merge": list(self.merge), "drop": list(self.drop), "method": self.method}


def cap_counts(tokens: int, special: int, merge: int, drop: int) -> tuple[int, int]:
    """Limits one block's counts: a patch survives the drop, and at most half the rest merge."""
    drop = min(drop, max(tokens - special - 1, 0))
    return min(merge, (tokens - drop - special) // 2), drop


def capped(schedule: Schedule, geometry: Geometry) -> Schedule:
    """The counts that `schedule` really removes from this model."""
    merge, drop = zip(*_capped_counts(schedule, geometry), strict=True)
    return Schedule(merge, drop, schedule.method)


@functools.lru_cache(maxsize=1024)  # Planning asks for the same few schedules thousands of times.
def _capped_counts(schedule: Schedule, geometry: Geometry) -> tuple[tuple[int, int], ...]:
    if len(schedule.merge) != geometry.num_layers:
        raise ValueError(
            f"The schedule must have one count for each of the model's {geometry.num_layers} "
            f"blocks. Received: {len(schedule.merge)} counts"
        )
    tokens, counts = geometry.num_tokens, []
    for wanted in zip(schedule.merge, schedule.drop, strict=True):
        counts.append(cap_counts(tokens, geometry.num_special, *wanted))
        tokens -= sum(counts[-1])
    return tuple(counts)


def token_counts(schedule: Schedule, geometry: Geometry) -> list[int]:
    """The tokens that enter the first block, then those that leave each block."""
    counts = [geometry.num_tokens]
    for merge, drop in _capped_counts(schedule, geometry):
        counts.append(counts[-1] - merge - drop)
    return counts


@functools.lru_cache(maxsize=1024)
def engine_token_counts(schedule: Schedule, geometry: Geometry) -> tuple[int, ...]:
    """As `token_counts`, less the last block's tokens that the head never reads."""
    counts = token_counts(schedule, geometry)
    return (*counts[:-1], counts[-1] if geometry.pools_patches else geometry.num_special)


def relative_cost(schedule: Schedule, geometry: Geometry, whole: Geometry | None = None) -> float:
    """The blocks' linear-layer work, as a share of the unpruned model's, or else of `whole`'s."""
    return _work(token_counts(schedule, geometry), geometry) / unpruned_work(whole or geometry)


def unpruned_work(geometry: Geometry) -> int:
    """The multiply-adds of the blocks' linear layers."""
    return _work([geometry.num_tokens] * (geometry.num_layers + 1), geometry)


def _work(counts: list[int], geometry: Geometry) -> int:
    products = 3 if geometry.gated_mlp else 2
    mlps = sum(width * count for width, count in zip(geometry.mlp_dims, counts[1:], strict=True))
    return geometry.hidden_dim * (4 * geometry.hidden_dim * sum(counts[:-1]) + products * mlps)


def alpha_grid(geometry: Geometry) -> list[float]:
    """Every multiple of 0.01 from 0 to the paper's largest alpha for this model."""

    def fits(alpha: float) -> bool:
        powers = range(1, geometry.num_layers + 1)
        return sum(_floor_exp2(alpha * power) for power in powers) <= geometry.num_tokens - 1

    grid = [0.0]
    while fits(alpha := len(grid) / ALPHA_STEPS_PER_UNIT):
        grid.append(alpha)
    return grid


def _floor_exp2(exponent: float) -> int:
    # Rounding keeps an exponent such as 0.29 * 100 from landing just under a whole number.
    return math.floor(2 ** min(round(exponent, 9), 62))


def _counts(name: str, values: Iterable[int] | None) -> tuple[int, ...]:
    if values is None:
        return ()
    counts = tuple(values) if isinstance(values, Iterable) else None
    kinds = set(map(type, counts or ()))
    if counts is None or not all(issubclass(x, Integral) for x in kinds) or min(counts or [0]) < 0:
        raise ValueError(
            f"`{name}` must be a list of whole numbers of at least 0, one for each block. "
            f"Received: {name}={values if counts is None else list(counts)!r}"
        )
    return tuple(map(int, counts))

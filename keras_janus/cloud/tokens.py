"""Tokens that come as plain tensors, from an edge whose own schedule the server is not told."""

from collections.abc import Mapping

import numpy as np

from keras_janus.core.activations import Activations
from keras_janus.core.errors import WireError
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import Schedule, capped, token_counts


def check_cut(point: int | None, count: int, geometry: Geometry) -> int:
    """Returns `point`, or raises unless an edge could leave `count` tokens there."""
    if point is None or not 1 <= point <= geometry.num_layers:
        raise WireError(
            "Tokens need the parameter `point`, the number of blocks that the edge ran: 1 to "
            f"{geometry.num_layers}. Received: point={point}"
        )
    fewest = geometry.num_special + (0 if geometry.special_only(point) else 1)
    if not fewest <= count <= geometry.num_tokens:
        raise WireError(
            f"This model has {fewest} to {geometry.num_tokens} tokens at point {point}. "
            f"Received: {count}"
        )
    return point


def remaining_schedule(wanted: Schedule, point: int, count: int, geometry: Geometry) -> Schedule:
    """A capped schedule that leaves `count` tokens at `point`, and then follows `wanted`.

    Each later block removes what `wanted` says, but never goes below the tokens that `wanted`
    leaves there. Otherwise an edge that pruned harder would be left with next to none.
    """
    counts = token_counts(wanted, geometry)
    if count == counts[point] or point == geometry.num_layers:
        return wanted
    # The edge's blocks do not run here, so any way of getting to `count` will do.
    merges, drops = [0] * point, [geometry.num_tokens - count] + [0] * (point - 1)
    for block in range(point, geometry.num_layers):
        spare = max(count - counts[block + 1], 0)
        drops.append(min(wanted.drop[block], spare))
        merges.append(min(wanted.merge[block], spare - drops[-1]))
        count -= drops[-1] + merges[-1]
    return capped(Schedule(merges, drops, wanted.method), geometry)


def cut_state(point: int, frame: Mapping[str, np.ndarray], geometry: Geometry) -> Activations:
    """One frame's finite float32 tensors, as the engines take them."""
    sizes = frame["sizes"]
    # Float16 rounds a size above 2048 by up to one part in 2048.
    if (
        (sizes < 1).any()
        or (sizes % 1).any()
        or sizes.sum(dtype=float) > geometry.num_tokens * 1.001
    ):
        raise WireError(
            "`sizes` must be whole numbers of at least 1 that add up to at most "
            f"{geometry.num_tokens}. Received: smallest {sizes.min():g}, "
            f"sum {sizes.sum(dtype=float):g}"
        )
    if "positions" in frame and np.abs(frame["positions"]).max() > 1:
        raise WireError(
            f"`positions` must be from -1 to 1. Received: {np.abs(frame['positions']).max():g}"
        )
    kept = slice(geometry.num_special if geometry.special_only(point) else None)
    positions = frame["positions"][kept] if "positions" in frame else None
    return Activations(point, frame["tokens"][kept], sizes[kept], positions)

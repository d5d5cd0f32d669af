"""The shape of a distilled model: how its cost is split between resolution and merging."""

import math
from dataclasses import replace

import numpy as np

from keras_janus.core.checks import is_number
from keras_janus.core.config import ViTConfig
from keras_janus.core.defaults import least_cost, schedule_for_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.priors import family_of
from keras_janus.core.schedule import Schedule, capped, relative_cost


def check_cost(config: ViTConfig, cost: float) -> float:
    if config.pooling == "flatten":
        raise ValueError(
            "A head that flattens the tokens needs all of them, so it cannot be distilled. "
            "Received: pooling='flatten'"
        )
    if not is_number(cost) or not 0 < cost < 1:
        raise ValueError(f"`cost` must be above 0 and under 1. Received: cost={cost!r}")
    layout(config, cost)
    return float(cost)


def layout(config: ViTConfig, cost: float) -> tuple[tuple[int, int], Schedule]:
    """The input size and the schedule that cost at most `cost`."""
    whole, unpruned = config.geometry, Schedule([0] * config.num_layers)
    merged = family_of(config.to_json()).merged
    # A shallow model has few blocks to merge in, and may need a lower resolution still.
    for zoom in np.linspace(min(math.sqrt(cost / merged), 1), 0, 50):
        height, width = (config.patch_size * max(round(zoom * n), 1) for n in config.grid)
        geometry = _geometry(config, (height, width))
        share = min(cost / relative_cost(unpruned, geometry, whole), 1)
        if share >= least_cost(geometry):
            return (height, width), _in_few_merges(geometry, share)
    raise ValueError(f"This model cannot be made that cheap. Received: cost={cost!r}")


def _in_few_merges(geometry: Geometry, cost: float) -> Schedule:
    """The default schedule, but merging only in every other block where `cost` allows that.

    With a student's few tokens, a small merge takes more time than it saves.
    """
    for asked in np.linspace(cost, max(0.85 * cost, least_cost(geometry)), 50):
        usual = schedule_for_cost(geometry, float(asked))
        merges = np.zeros(geometry.num_layers, int)
        merges[::2] = np.diff(np.cumsum(usual.merge)[::2], prepend=0)
        schedule = capped(Schedule(merges, usual.drop, usual.method), geometry)
        if relative_cost(schedule, geometry) <= cost:
            return schedule
    return schedule_for_cost(geometry, cost)


def _geometry(config: ViTConfig, size: tuple[int, int]) -> Geometry:
    shape = (*config.image_shape[:-3], *size, config.image_shape[-1])
    return replace(config, image_shape=shape, resize_to=None).geometry

"""The shape of a distilled model: how its cost is split between resolution and merging."""

import math
from dataclasses import replace

from keras_janus.core.checks import is_number
from keras_janus.core.config import ViTConfig
from keras_janus.core.defaults import least_cost, schedule_for_cost
from keras_janus.core.schedule import Schedule, relative_cost

# Merging loses little down to this share of the work. A lower resolution saves the rest.
_MERGED = 0.62


def check_cost(config: ViTConfig, cost: float) -> float:
    if config.pooling == "flatten":
        raise ValueError(
            "A head that flattens the tokens needs all of them, so it cannot be distilled. "
            "Received: pooling='flatten'"
        )
    least = math.ceil(1000 * least_cost(config.geometry)) / 1000
    if not is_number(cost) or not least <= cost < 1:
        raise ValueError(
            f"`cost` must be at least {least} and under 1 for this model. Received: cost={cost!r}"
        )
    return float(cost)


def layout(config: ViTConfig, cost: float) -> tuple[tuple[int, int], Schedule]:
    """The input size and the schedule that cost at most `cost`."""
    whole, unpruned = config.geometry, Schedule([0] * config.num_layers)
    zoom = min(math.sqrt(cost / _MERGED), 1)
    height, width = (config.patch_size * max(round(zoom * count), 1) for count in config.grid)
    shape = (*config.image_shape[:-3], height, width, config.image_shape[-1])
    geometry = replace(config, image_shape=shape, resize_to=None).geometry
    share = min(cost / relative_cost(unpruned, geometry, whole), 1)
    return (height, width), schedule_for_cost(geometry, max(share, least_cost(geometry)))

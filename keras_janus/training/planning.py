"""What a new network will be, known before Keras is loaded: its name, and a copy's shape."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_janus.core.checks import is_number
from keras_janus.core.config import ViTConfig
from keras_janus.core.defaults import family_of, least_cost, schedule_for_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Network, Origin
from keras_janus.core.schedule import Schedule, capped, relative_cost

if TYPE_CHECKING:
    from keras_janus.models.loading import Source


def replaced_by_distill(networks: Sequence[Network], student: "Source | None") -> list[Network]:
    """Those of a bundle's `networks` that `distill` would replace, with this `student` or none.

    A stopped run has stored nothing, so the answer is the same when it is resumed.
    """
    if student is None:
        return [network for network in networks if network.origin is Origin.DISTILLED]
    name = network_name(networks, Origin.STUDENT, student)
    return [network for network in networks if network.name == name]


def source_name(source: "Source") -> str:
    """A hub id, a file's or a folder's name, or a model's. No path is stored in a bundle."""
    if not isinstance(source, str | os.PathLike):
        return source.name
    name = Path(source).resolve().name if Path(source).exists() else os.fspath(source)
    return name.encode(errors="replace").decode()


def network_name(networks: Sequence[Network], origin: Origin, source: "Source") -> str:
    """The name of a separate network from `source`, in a bundle that has `networks`."""
    stem = re.sub(r"(?i)\.keras$", "", source_name(source).rpartition("/")[2])
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:60] or "network"
    if origin is Origin.STUDENT:
        return f"student_{name}"
    taken = {str(network) for network in networks if not network.is_separate}
    return f"added_{name}" if name in taken else name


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
    """The input size and the schedule of a copy that costs at most `cost`."""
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

"""Levels at a lower resolution, and the families that have them by default."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.defaults import default_levels, least_cost, schedule_for_cost
from keras_janus.core.quality import Level
from keras_janus.core.schedule import Schedule

_LEAST_TOKENS = 196  # No smaller model was measured.


def lower_resolutions(manifest: Manifest) -> list[str]:
    """The names of the untrained variants, the largest first."""
    names = [name for name, variant in manifest.variants.items() if not variant.distilled]
    return sorted(names, key=lambda name: -math.prod(manifest.variants[name].image_shape))


def variant_schedule(manifest: Manifest, variant: str, cost: float) -> Schedule | None:
    """The mildest schedule under which `variant` costs at most `cost`, if there is one."""
    geometry = manifest.geometry_of(variant)
    share = min(cost / manifest.cost(Schedule([0] * geometry.num_layers), variant), 1)
    return schedule_for_cost(geometry, share) if share >= least_cost(geometry) else None


def family_levels(manifest: Manifest) -> tuple[Level, ...]:
    """The default levels, at a lower resolution where this family minds that less than merging."""
    first, *rest = default_levels(manifest.geometry, manifest.schedule)
    limits = dict(zip(lower_resolutions(manifest), _highest_costs(manifest), strict=False))

    def lowered(level: Level) -> Level:
        for name in reversed(limits):
            if level.cost <= limits[name] and (x := variant_schedule(manifest, name, level.cost)):
                return replace(level, schedule=x, cost=manifest.cost(x, name), variant=name)
        return level

    return (first, *map(lowered, rest))


def is_dinov2(architecture: Mapping[str, Any]) -> bool:
    return bool(architecture.get("layer_scale")) and architecture.get("patch_size") == 14


def _highest_costs(manifest: Manifest) -> tuple[float, ...]:
    """Up to which cost each lower resolution serves. docs/calibration.md has the figures."""
    architecture = manifest.architecture
    if manifest.geometry.num_tokens < _LEAST_TOKENS:
        return ()
    if is_dinov2(architecture):
        return 0.6, 0.5
    return (0.0, 0.4) if architecture.get("pooling") == "attention" else ()  # SigLIP

"""Choosing, for each default cost, between the model and its lower resolutions."""

import math
from collections.abc import Sequence

from keras_janus.core.defaults import default_levels, least_cost, schedule_for_cost
from keras_janus.core.outputs import divergence
from keras_janus.core.plan import Plan
from keras_janus.core.progress import Track
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench


def choose_resolutions(bench: Bench, samples: Sequence[Sample], track: Track) -> list[Plan]:
    """For each default level below the first, the resolution that loses least at its cost.

    A low resolution pays only at low costs. So the costs are tried from the lowest, and a
    resolution that has lost to a higher one is not tried again.
    """
    manifest, geometry = bench.manifest, bench.geometry
    plans = [bench.on_edge(x.schedule) for x in default_levels(geometry, manifest.schedule)[1:]]
    names = [name for name, variant in manifest.variants.items() if not variant.distilled]
    names.sort(key=lambda name: -math.prod(manifest.variants[name].image_shape))
    if not names:
        return plans
    reference, chosen = bench.logits(samples, [bench.exported]), []
    for plan in track(plans[::-1], "Trying lower resolutions"):
        rivals = [plan, *filter(None, (_at_cost(bench, name, plan.cost) for name in names))]
        if len(rivals) > 1:
            losses = divergence(bench.logits(samples, rivals), reference, manifest.output_kind)
            plan = rivals[losses.mean(axis=1).argmin()]
            names = names[: names.index(plan.variant) + 1] if plan.variant else []
        chosen.append(plan)
    return list(dict.fromkeys(chosen[::-1]))


def _at_cost(bench: Bench, variant: str, cost: float) -> Plan | None:
    geometry = bench.manifest.geometry_of(variant)
    share = min(cost / bench.manifest.cost(Schedule([0] * geometry.num_layers), variant), 1)
    if share < least_cost(geometry):
        return None
    return bench.on_edge(schedule_for_cost(geometry, share), variant)

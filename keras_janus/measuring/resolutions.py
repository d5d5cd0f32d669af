"""Choosing, for each default cost, between the model and its lower resolutions."""

from collections.abc import Sequence

import numpy as np

from keras_janus.bundle.families import lower_resolutions, variant_schedule
from keras_janus.core.defaults import default_levels
from keras_janus.core.outputs import divergence
from keras_janus.core.plan import Plan
from keras_janus.core.progress import Track
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench


def choose_resolutions(bench: Bench, samples: Sequence[Sample], track: Track) -> list[Plan]:
    """For each default level below the first, the resolution that loses least at its cost.

    A low resolution pays only at low costs. So the costs are tried from the lowest, and a
    resolution that has lost to a higher one is not tried again.
    """
    manifest, geometry = bench.manifest, bench.geometry
    plans = [bench.on_edge(x.schedule) for x in default_levels(geometry, manifest.schedule)[1:]]
    names = lower_resolutions(manifest)
    if not names:
        return plans
    reference, chosen = bench.logits(samples, [bench.exported]), []
    for plan in track(plans[::-1], "Trying lower resolutions"):
        schedules = {name: variant_schedule(manifest, name, plan.cost) for name in names}
        rivals = [plan, *(bench.on_edge(x, name) for name, x in schedules.items() if x)]
        if len(rivals) > 1:
            losses = divergence(bench.logits(samples, rivals), reference, manifest.output_kind)
            # Without the root, one or two of so few images would decide.
            plan = rivals[np.sqrt(losses.clip(0)).mean(axis=1).argmin()]
            names = names[: names.index(plan.variant) + 1] if plan.variant else []
        chosen.append(plan)
    return list(dict.fromkeys(chosen[::-1]))

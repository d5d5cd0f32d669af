"""Choosing, for each default cost, between the model and its lower resolutions."""

from collections.abc import Sequence

import numpy as np

from keras_janus.core.plan import Level, Plan, default_levels, level_within, lower_resolutions
from keras_janus.core.progress import track
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.bench import Bench


def choose_resolutions(bench: Bench, samples: Sequence[Sample]) -> list[Level]:
    """For each default level below the first, the resolution that loses least at its cost.

    A low resolution pays only at low costs. So the costs are tried from the lowest, and a
    resolution that has lost to a higher one is not tried again.
    """
    networks, chosen = bench.manifest.networks, {}
    sizes = lower_resolutions(networks)
    for level in track(default_levels(networks[:1])[:0:-1], "Trying lower resolutions"):
        rivals = [level, *filter(None, (level_within(size, level.cost) for size in sizes))]
        if len(rivals) > 1:
            scores = bench.scores(samples, list(map(Plan, rivals)))
            # Without the root, one or two of so few images would decide.
            level = min(rivals, key=lambda x: np.sqrt(scores[Plan(x)].loss.clip(0)).mean())
            sizes = sizes[: sizes.index(level.network) + 1] if level.network in sizes else []
        chosen[level.key] = level
    return list(chosen.values())[::-1]

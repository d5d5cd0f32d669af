"""Fitting the token codec's transform and entropy model."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_janus.codecs.quantizer import Transform, robust_deviation
from keras_janus.core.progress import track
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.bench import Bench

_IMAGES_FOR_CENTRE = 16


def fit_transforms(
    bench: Bench, samples: Sequence[Sample], schedules: Sequence[Schedule]
) -> dict[int, Transform]:
    """Principal axes of the patch tokens at each candidate point, over all of `schedules`."""
    geometry = bench.geometry
    last = geometry.num_layers - (not geometry.pools_patches)
    points = [point for point in geometry.candidate_points() if 1 <= point <= last]

    def patch_tokens(index: int) -> Iterator[np.ndarray]:
        state = samples[index].shot.frame(bench.manifest.model)
        for point in points:
            state = bench.engine.run(state, schedules[index % len(schedules)], point)
            yield state.values[geometry.num_special :]

    first = [list(patch_tokens(i)) for i in range(min(len(samples), _IMAGES_FOR_CENTRE))]
    centres = [np.median(np.vstack(tokens), axis=0) for tokens in zip(*first, strict=True)]
    moments = np.zeros((len(points), geometry.hidden_dim, geometry.hidden_dim))
    counts = np.zeros(len(points))
    for index in track(range(len(samples)), "Fitting the codec"):
        for slot, tokens in enumerate(patch_tokens(index)):
            # Outliers stay in: left out, the rotation would smear each over every component.
            centred = tokens - centres[slot]
            scaled = centred / robust_deviation(centred)[:, None]
            moments[slot] += scaled.T @ scaled
            counts[slot] += len(scaled)
    transforms = {}
    for point, centre, moment, count in zip(points, centres, moments, counts, strict=True):
        variances, axes = np.linalg.eigh(moment / count)
        tables = centre, axes[:, ::-1], np.sqrt(variances[::-1].clip(0))
        transforms[point] = Transform(*(np.ascontiguousarray(t, np.float32) for t in tables))
    return transforms

"""A picture of which patches have merged."""

import io

import numpy as np
from matplotlib.figure import Figure

from keras_janus.core.schedule import Schedule
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench


def patch_groups(bench: Bench, sample: Sample, schedule: Schedule, point: int) -> np.ndarray:
    """For each patch, the token that holds it after block `point`, or -1 if it was dropped."""
    moves: list = []
    bench.engine.run(bench.frame(sample), schedule, point, on_moves=moves.append)
    groups = np.arange(bench.geometry.num_tokens)
    for kept, merged, partners in moves:
        # One spare slot at the end, so that -1 stays -1.
        destination = np.full(bench.geometry.num_tokens + 1, -1)
        destination[kept], destination[merged] = np.arange(len(kept)), partners
        groups = destination[groups]
    return groups[bench.geometry.num_special :]


def draw_merges(bench: Bench, sample: Sample, schedule: Schedule, points: list[int]) -> bytes:
    """A PNG of the image at each point, with merged patches in their mean colour, outlined."""
    side, pixels = bench.manifest.architecture["patch_size"], sample.pixels
    figure = Figure(figsize=(3.2 * (len(points) + 1), 3.5), layout="constrained")
    first, *others = figure.subplots(1, len(points) + 1)
    first.imshow(pixels)
    first.set_title(f"Input: {bench.geometry.num_tokens} tokens")
    for axes, point in zip(others, points, strict=True):
        groups = patch_groups(bench, sample, schedule, point)
        owner = groups.reshape(pixels.shape[0] // side, -1).repeat(side, 0).repeat(side, 1)
        picture = pixels.copy()
        for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
            if count > 1 or group < 0:
                picture[owner == group] = pixels[owner == group].mean(axis=0) * (group >= 0)
        picture[1:][owner[1:] != owner[:-1]] = 255
        picture[:, 1:][owner[:, 1:] != owner[:, :-1]] = 255
        axes.imshow(picture)
        tokens = len(set(groups[groups >= 0])) + bench.geometry.num_special
        axes.set_title(f"After block {point}: {tokens} tokens")
    for axes in (first, *others):
        axes.set_axis_off()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()

"""The ladder and codec figures of a bundle that has not been calibrated.

They are what calibration found for ViT-B/16 on ImageNet. They rank plans sensibly for other models;
only `keras-janus calibrate` makes them true.
"""

import numpy as np

from keras_janus.planning.geometry import Geometry
from keras_janus.planning.plan import DEFAULT_TOKEN_CODEC
from keras_janus.planning.quality import Accuracy, CodecRecord, Quality, Rung
from keras_janus.planning.schedule import Schedule, cap_counts

_PATCHES = 196
_LADDER = (
    (Schedule([0, 0, 0, 0, 0, 0, 0, 20, 22, 0, 38, 0]), Quality(0.99, 0.0002)),
    (Schedule([0, 0, 0, 0, 13, 15, 17, 15, 17, 0, 30, 0]), Quality(0.99, 0.0016)),
    (Schedule([0, 0, 0, 15, 24, 13, 15, 32, 12, 0, 21, 0]), Quality(0.97, 0.0054)),
    (Schedule([0, 0, 0, 15, 51, 11, 31, 22, 8, 0, 29, 0]), Quality(0.96, 0.0104)),
    (Schedule([0, 0, 24, 13, 45, 10, 27, 19, 7, 0, 25, 0]), Quality(0.96, 0.0145)),
    (Schedule([0, 0, 24, 42, 37, 8, 22, 16, 6, 0, 20, 0]), Quality(0.955, 0.0295)),
    (Schedule([0, 0, 24, 42, 63, 6, 16, 11, 4, 0, 15, 0]), Quality(0.935, 0.072)),
    (Schedule([0, 0, 58, 34, 50, 5, 13, 9, 3, 0, 12, 0]), Quality(0.915, 0.159)),
    (Schedule([21, 0, 52, 30, 45, 4, 12, 8, 12, 0, 6, 0]), Quality(0.855, 0.4)),
    (
        Schedule([21, 0, 41, 24, 36, 3, 10, 6, 9, 4, 3, 0], [0, 36, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        Quality(0.76, 0.76),
    ),
)
_JPEG = {
    "jpeg95": Quality(0.99, 0.0012),
    "jpeg90": Quality(0.975, 0.014),
    "jpeg75": Quality(0.97, 0.035),
    "jpeg50": Quality(0.95, 0.068),
}
_TOKENS = Quality(0.975, 0.005)


def default_accuracy(geometry: Geometry) -> Accuracy:
    """The default ladder, scaled to the model's depth and token count, and the unfitted codecs."""
    ladder = {Schedule([0] * geometry.num_layers): Quality()}
    for original, quality in _LADDER:
        if (schedule := _scaled(original, geometry)).prunes:
            ladder.setdefault(schedule, quality)
    codecs = [CodecRecord(0, name, quality) for name, quality in _JPEG.items()]
    points = range(1, geometry.edge_only)
    codecs += [CodecRecord(point, DEFAULT_TOKEN_CODEC, _TOKENS) for point in points]
    return Accuracy(tuple(Rung(*rung) for rung in ladder.items()), tuple(codecs))


def _scaled(original: Schedule, geometry: Geometry) -> Schedule:
    """Removes the same share of the patches by the same share of the depth."""
    patches, depth = geometry.num_tokens - geometry.num_special, len(original.merge)
    ends = np.arange(1, geometry.num_layers + 1) * depth / geometry.num_layers
    merged, dropped = (
        np.interp(ends, range(depth + 1), np.cumsum([0, *counts])) * patches / _PATCHES
        for counts in (original.merge, original.drop)
    )
    merges: list[int] = []
    drops: list[int] = []
    for by_merging, by_dropping in zip(merged, dropped, strict=True):
        tokens = geometry.num_tokens - sum(merges) - sum(drops)
        wanted = round(by_merging) - sum(merges), round(by_dropping) - sum(drops)
        merge, drop = cap_counts(tokens, geometry.num_special, *wanted)
        merges.append(merge)
        drops.append(drop)
    if not geometry.pools_patches:
        merges[-1] = drops[-1] = 0  # The engines skip the last block's patch tokens anyway.
    return Schedule(merges, drops, "weighted")

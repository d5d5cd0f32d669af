"""The ladder and codec figures of a bundle that has not been calibrated.

The qualities are priors, measured once on ViT-B/16 and ImageNet. They rank plans sensibly for
other models; only `keras-janus calibrate` makes them true.
"""

import numpy as np

from keras_janus.planning.geometry import Geometry
from keras_janus.planning.plan import DEFAULT_TOKEN_CODEC
from keras_janus.planning.quality import Accuracy, CodecRecord, Quality, Rung
from keras_janus.planning.schedule import Schedule, cap_counts

# The share of the patch tokens that is left at each of these shares of the depth.
_DEPTHS = (0, 1 / 12, 3 / 12, 5 / 12, 7 / 12, 9 / 12, 11 / 12)
_RUNGS = (
    ((1, 1.00, 1.00, 0.95, 0.85, 0.65, 0.35), Quality(0.99, 0.002)),
    ((1, 0.97, 0.92, 0.84, 0.68, 0.46, 0.24), Quality(0.98, 0.008)),
    ((1, 0.92, 0.80, 0.66, 0.50, 0.33, 0.17), Quality(0.97, 0.02)),
    ((1, 0.86, 0.68, 0.52, 0.38, 0.24, 0.12), Quality(0.95, 0.05)),
    ((1, 0.80, 0.56, 0.40, 0.28, 0.17, 0.09), Quality(0.92, 0.1)),
    ((1, 0.70, 0.44, 0.28, 0.19, 0.12, 0.06), Quality(0.87, 0.3)),
)
_JPEG = {
    "jpeg95": Quality(0.98, 0.005),
    "jpeg90": Quality(0.97, 0.015),
    "jpeg75": Quality(0.955, 0.04),
    "jpeg50": Quality(0.94, 0.07),
}
_TOKENS = Quality(0.97, 0.01)


def default_accuracy(geometry: Geometry) -> Accuracy:
    """The default ladder, scaled to the model's depth and token count, and the unfitted codecs."""
    ladder = {Schedule([0] * geometry.num_layers): Quality()}
    depths = np.arange(1, geometry.num_layers + 1) / geometry.num_layers
    for shares, quality in _RUNGS:
        schedule = schedule_keeping(np.interp(depths, _DEPTHS, shares).tolist(), geometry)
        if schedule.prunes:
            ladder.setdefault(schedule, quality)
    codecs = [CodecRecord(0, name, quality) for name, quality in _JPEG.items()]
    points = range(1, geometry.edge_only)
    codecs += [CodecRecord(point, DEFAULT_TOKEN_CODEC, _TOKENS) for point in points]
    return Accuracy(tuple(Rung(*rung) for rung in ladder.items()), tuple(codecs))


def schedule_keeping(shares: list[float], geometry: Geometry) -> Schedule:
    """Merges so that about `shares[i]` of the patch tokens leave block i + 1."""
    tokens, special, merges = geometry.num_tokens, geometry.num_special, []
    for share in shares:
        wanted = special + max(round(share * (geometry.num_tokens - special)), 1)
        merges.append(cap_counts(tokens, special, max(tokens - wanted, 0), 0)[0])
        tokens -= merges[-1]
    if not geometry.pools_patches:
        merges[-1] = 0  # The engines skip the last block's patch tokens anyway.
    return Schedule(merges, method="weighted")

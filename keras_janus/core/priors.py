"""What is assumed of a level until it is measured.

The figures rank plans sensibly, and are never reported. docs/calibration.md says where they come
from.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.core.quality import Quality

# ViT-B on ImageNet loses about this share of its right answers for each nat of divergence.
ERRORS_A_NAT = 0.25
# A small pretrained classifier beside ViT-B, on ImageNet.
OTHER_NETWORK = Quality(0.8, 0.6)
# ViT-B/16 on ImageNet: a cost, its agreement and its loss.
_VIT_B = (
    (0.0, 0.0, 8.0),
    (0.3, 0.76, 0.76),
    (0.35, 0.855, 0.4),
    (0.4, 0.915, 0.159),
    (0.45, 0.935, 0.072),
    (0.5, 0.955, 0.0295),
    (0.55, 0.96, 0.0145),
    (0.6, 0.96, 0.0104),
    (0.7, 0.97, 0.0054),
    (0.8, 0.99, 0.0016),
    (0.9, 0.99, 0.0002),
    (1.0, 1.0, 0.0),
)
_LEAST_TOKENS = 196  # No smaller model was measured.


@dataclass(frozen=True)
class Family:
    """How a kind of ViT takes to merging. It has the architecture's `traits`.

    `lower_up_to` gives the highest cost that each lower resolution serves, the largest first. At
    those costs merging alone leaves the `cosines`, by cost. A student merges down to `merged` of
    its own work, and a lower resolution saves the rest.
    """

    traits: tuple[tuple[str, object], ...] = ()
    lower_up_to: tuple[float, ...] = ()
    cosines: tuple[tuple[float, float], ...] = ()
    merged: float = 0.62

    def lower_costs(self, num_tokens: int) -> tuple[float, ...]:
        return self.lower_up_to if num_tokens >= _LEAST_TOKENS else ()

    def merging(self, cost: float, num_tokens: int) -> Quality:
        """The prior for the model itself, pruned to `cost`."""
        usual = usual_quality(cost)
        if cost > max(self.lower_costs(num_tokens), default=0):
            return usual
        cosine = float(np.interp(cost, *np.transpose(self.cosines)))
        return Quality(cosine, max(-math.log(cosine) / ERRORS_A_NAT, usual.loss))


_DINOV2 = Family(
    (("layer_scale", True), ("patch_size", 14)),
    (0.6, 0.5),
    ((0.3, 0.09), (0.5, 0.78), (0.7, 0.98)),
    merged=0.9,
)
_SIGLIP = Family((("pooling", "attention"),), (0.0, 0.4), ((0, 0.01), (0.3, 0.66), (0.5, 0.94)))


def family_of(architecture: Mapping[str, Any]) -> Family:
    """No checkpoint or released file names its family, so its traits tell."""
    families = _DINOV2, _SIGLIP, Family()
    return next(x for x in families if all(architecture.get(k) == v for k, v in x.traits))


def usual_quality(cost: float) -> Quality:
    costs, *figures = np.transpose(_VIT_B)
    agreement, loss = (float(np.interp(cost, costs, each)) for each in figures)
    return Quality(agreement, loss)

"""One frame, part of the way through the model."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Activations:
    """What crosses split point `point` for one frame, with no batch axis.

    `values` is the normalised image at point 0, the logits at the last point, and otherwise the
    tokens, each standing for `sizes` patches. With rotary positions, `positions` has each token's
    (row, column), from -1 to 1. Beside the logits are the `features` that the classifier read,
    unless the network's file is older than they are.
    """

    point: int
    values: np.ndarray
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    positions: np.ndarray | None = None
    features: np.ndarray | None = None

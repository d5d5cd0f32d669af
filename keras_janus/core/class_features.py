"""What a classifier saw in photos of its own classes."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class ClassFeatures:
    """A row at length 1 for each photo. They hold only for the weights of `model_hash`."""

    rows: np.ndarray
    classes: np.ndarray
    held_out: np.ndarray
    model_hash: str


def unit(features: np.ndarray) -> np.ndarray:
    """At length 1, and in the precision in which features are stored."""
    lengths = np.linalg.norm(np.asarray(features, np.float32), axis=-1, keepdims=True)
    return (features / np.maximum(lengths, 1e-30)).astype(np.float16)

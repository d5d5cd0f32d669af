"""Classes as prototypes in a space where photos of one class spread equally in all directions."""

from dataclasses import dataclass

import numpy as np

# The shares of known photos for which a limit on the distance is kept.
SHARES = np.linspace(0.5, 1, 51)


@dataclass(frozen=True)
class Examples:
    """Features at length 1, and their classes. The first `own_rows` are of the model's own classes.

    The others are lessons. `held_out` marks rows that the network was not trained on.
    """

    rows: np.ndarray
    classes: np.ndarray
    held_out: np.ndarray
    own_rows: int
    own_classes: int
    num_classes: int


@dataclass(frozen=True)
class Discriminant:
    means: np.ndarray
    known: np.ndarray
    confused: np.ndarray

    def answer(self, features: np.ndarray, own: np.ndarray | None) -> tuple[np.ndarray, float]:
        distances = np.square(self.means - features / np.linalg.norm(features)).sum(axis=1)
        return -50 * distances, float(distances.min())

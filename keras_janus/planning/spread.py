"""How far times have lately strayed from their predictions."""

from dataclasses import dataclass

import numpy as np

_LOG_RATIOS = np.concatenate([np.arange(-6, -1, 0.1), np.arange(-1, 1, 0.01), np.arange(1, 6, 0.1)])
_RATIOS = np.exp(_LOG_RATIOS)


@dataclass(frozen=True)
class Prior:
    """What is assumed before anything is observed, as logistic laws of log(time / prediction).

    Most times have the scale `usual`, and a share `rare` of them the scale `wide`. The assumption
    counts as `weight` observations. An observation is blurred by `blur`, and fades over about
    `memory` later ones.
    """

    usual: float
    rare: float
    wide: float
    weight: float
    blur: float
    memory: float


# Chosen on the even-numbered runs of the traces that docs/simulation.md names.
EDGE = Prior(usual=0.04, rare=0.04, wide=0.15, weight=16, blur=0.015, memory=200)
LINK = Prior(usual=0.08, rare=0.1, wide=1.0, weight=4, blur=0.05, memory=50)


class Spread:
    """The chance that a time exceeds a multiple of its prediction."""

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        usual, wide = (_logistic_tail(0.0, scale) for scale in (prior.usual, prior.wide))
        self._assumed = self._tail = (1 - prior.rare) * usual + prior.rare * wide
        self._observed, self._count = np.zeros_like(self._tail), 0.0

    def beyond(self, ratios: np.ndarray | float) -> np.ndarray:
        return np.interp(ratios, _RATIOS, self._tail, left=1.0)

    def exceeded_by(self, chance: float) -> float:
        """The multiple that only this share of times exceed."""
        return float(np.interp(-chance, -self._tail, _RATIOS))

    def observe(self, ratio: float) -> None:
        self._add(_logistic_tail(np.log(max(ratio, 1e-9)), self._prior.blur))

    def observe_at_least(self, ratio: float) -> None:
        """Counts a wait that was given up, as the times that are longer than it."""
        self._add(np.minimum((self._tail + 1e-9) / (self.beyond(ratio) + 1e-9), 1.0))

    def _add(self, tail: np.ndarray) -> None:
        kept, weight = 1 - 1 / self._prior.memory, self._prior.weight
        self._observed, self._count = kept * self._observed + tail, kept * self._count + 1
        self._tail = (self._observed + weight * self._assumed) / (self._count + weight)


def _logistic_tail(centre: float, scale: float) -> np.ndarray:
    return 0.5 - 0.5 * np.tanh((_LOG_RATIOS - centre) / (2 * scale))

"""A link whose rate and round-trip time vary."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BYTES_PER_MS_PER_MBPS = 125.0


class Run(NamedTuple):
    """Samples that follow one another. `number` is the run's own, or its place from 1."""

    spans_ms: np.ndarray
    mbps: np.ndarray
    number: int = 1


class ParsedTrace(NamedTuple):
    """What the reader of a format found in a file."""

    format: str
    runs: list[Run]
    warnings: list[str]


class Trace:
    """Sample i lasts `spans_ms[i]`, at `mbps[i]` up and with `rtts_ms[i]`. The trace repeats."""

    def __init__(
        self,
        spans_ms: Sequence[float] | np.ndarray,
        mbps: Sequence[float] | np.ndarray,
        rtts_ms: Sequence[float] | np.ndarray,
    ) -> None:
        spans, self.mbps, self.rtts_ms = (np.asarray(x, float) for x in (spans_ms, mbps, rtts_ms))
        self._spans = spans
        self._edges: list[float] = [0.0, *np.cumsum(spans).tolist()]
        carried = np.cumsum(spans * self.mbps * BYTES_PER_MS_PER_MBPS)
        self._carried: list[float] = [0.0, *carried.tolist()]
        self.duration_ms = self._edges[-1]
        self.mean_mbps = self._carried[-1] / self.duration_ms / BYTES_PER_MS_PER_MBPS
        self.dead_share = float(spans[self.mbps == 0].sum() / self.duration_ms)

    @classmethod
    def steady(cls, mbps: float, rtt_ms: float) -> "Trace":
        return cls([1000.0], [mbps], [rtt_ms])

    @classmethod
    def joined(cls, traces: Sequence["Trace"]) -> "Trace":
        """The traces, one after another."""
        parts = [(trace._spans, trace.mbps, trace.rtts_ms) for trace in traces]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def mbps_at(self, time_ms: float) -> float:
        return float(self.mbps[self._index(time_ms)])

    def rtt_at(self, time_ms: float) -> float:
        return float(self.rtts_ms[self._index(time_ms)])

    def sent_at(self, start_ms: float, size: float) -> float:
        """When the last of `size` bytes has left, integrating the rate. Infinite if never."""
        per_lap = self._carried[-1]
        if per_lap == 0:
            return math.inf
        laps, offset = divmod(start_ms, self.duration_ms)
        index = self._index(offset)
        rate = self.mbps[index] * BYTES_PER_MS_PER_MBPS
        more_laps, goal = divmod(
            self._carried[index] + (offset - self._edges[index]) * rate + size, per_lap
        )
        if goal == 0:  # The bytes end with a lap's last live sample, not at the next lap's start.
            more_laps, goal = more_laps - 1, per_lap
        index = bisect_left(self._carried, goal) - 1
        within = (goal - self._carried[index]) / (self.mbps[index] * BYTES_PER_MS_PER_MBPS)
        return float((laps + more_laps) * self.duration_ms + self._edges[index] + within)

    def _index(self, time_ms: float) -> int:
        return min(bisect_right(self._edges, time_ms % self.duration_ms), len(self.mbps)) - 1

"""Timing one frame against its deadline."""

import math
import time
from numbers import Real


def check_deadline(deadline_ms: float | None) -> float | None:
    if deadline_ms is None:
        return None
    if not isinstance(deadline_ms, Real) or not 0 < float(deadline_ms) < math.inf:
        raise ValueError(
            f"`deadline_ms` must be a positive number. Received: deadline_ms={deadline_ms!r}"
        )
    return float(deadline_ms)


def now_ms() -> float:
    return time.perf_counter() * 1e3


class Stopwatch:
    """Starts when made, and records each stage's time under its name."""

    def __init__(self, deadline_ms: float | None = None) -> None:
        self.deadline_ms = deadline_ms
        self.stages_ms: dict[str, float] = {}
        self._start = self._last = now_ms()

    @property
    def elapsed_ms(self) -> float:
        return now_ms() - self._start

    @property
    def left_ms(self) -> float | None:
        return None if self.deadline_ms is None else self.deadline_ms - self.elapsed_ms

    def lap(self, stage: str) -> float:
        """Ends `stage`, and returns how long it took."""
        earlier, self._last = self._last, now_ms()
        self.stages_ms[stage] = self._last - earlier
        return self.stages_ms[stage]

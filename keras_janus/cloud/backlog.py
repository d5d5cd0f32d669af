"""Which waiting frames run next. It reads no clock and takes no lock."""

import math
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar


class Waiting(Protocol):
    """Frames of equal `shape` can share a batch."""

    expires_ms: float

    @property
    def shape(self) -> Hashable: ...

    @property
    def predicted_ms(self) -> float: ...


W = TypeVar("W", bound=Waiting)


def next_batch(waiting: Sequence[W], now_ms: float, limit: int) -> list[W]:
    """The oldest frame that can still be in time, and as many of its shape as make nobody late.

    Serving strictly in order would, under overload, finish every frame just too late. A frame that
    looks hopeless still runs when no other waits, since the prediction may be wrong.
    A batch is taken to cost the sum of its frames.
    """
    timely = [job for job in waiting if now_ms + job.predicted_ms <= job.expires_ms]
    candidates = timely or waiting
    batch: list[W] = []
    ends_ms, latest_ms, passed_ms = now_ms, math.inf, 0.0
    for job in candidates:
        cost_ms = job.predicted_ms
        fits = ends_ms + cost_ms <= min(latest_ms, job.expires_ms)
        if not batch or (job.shape == batch[0].shape and fits):
            batch.append(job)
            ends_ms, latest_ms = ends_ms + cost_ms, min(latest_ms, job.expires_ms)
            if len(batch) == limit:
                break
        else:  # Later frames overtake this one, so they must leave it time to run.
            passed_ms += cost_ms
            latest_ms = min(latest_ms, job.expires_ms - passed_ms)
    return batch

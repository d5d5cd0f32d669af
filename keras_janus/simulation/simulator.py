"""Replaying a trace through the client's own controller, on a simulated clock.

Frames come at fixed times, so every policy meets the same link. Each finds the device and the link
idle: a late frame does not hold up the next, which flatters the policies that are often late.
"""

import heapq
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from keras_janus.core.plan import Plan
from keras_janus.datasets.trace import BYTES_PER_MS_PER_MBPS, Trace
from keras_janus.planning.controller import PROBE_BYTES, PROBE_TIMEOUT_MS, Controller, Exchange
from keras_janus.planning.scheduler import Choice, Scheduler
from keras_janus.simulation.outcomes import Outcomes
from keras_janus.simulation.policies import Policy

EPISODE_FRAMES = 50
LOST_AFTER_MS = 10_000.0
_HTTP_BYTES = 300
_READING_AGES_MS = (100, 200, 300, 400, 500)
_LEAD_MS = 2 * PROBE_TIMEOUT_MS


@dataclass(frozen=True)
class Frame:
    """`answer` is the plan that gave the result, or None if none had come by `LOST_AFTER_MS`."""

    start_ms: float
    image: int
    plan: Plan
    answer: Plan | None
    latency_ms: float
    bytes_sent: int


def frame_times(trace: Trace, frames: int, deadline_ms: float) -> list[np.ndarray]:
    """Episodes of consecutive frames, spread evenly over the trace. Ten a second at the most."""
    period, episodes = max(deadline_ms, 100.0), -(-frames // EPISODE_FRAMES)
    counts = np.diff(np.linspace(0, frames, episodes + 1).round()).astype(int)
    # A whole number of laps ahead, so that the first probe has time before the first frame.
    origin = np.ceil(_LEAD_MS / trace.duration_ms) * trace.duration_ms
    starts = origin + np.arange(episodes) * trace.duration_ms / episodes
    return [start + period * np.arange(n) for start, n in zip(starts, counts, strict=True)]


@dataclass(frozen=True)
class Simulator:
    """One policy on one trace at one deadline."""

    policy: Policy
    scheduler: Scheduler
    outcomes: Outcomes
    trace: Trace
    deadline_ms: float
    preprocess_ms: float

    def run(self, episodes: list[np.ndarray]) -> list[Frame]:
        images, frames = itertools.cycle(range(len(self.outcomes.samples))), []
        for times in episodes:
            episode = _Episode(self, float(times[0]))
            frames += [episode.frame(float(time), next(images)) for time in times]
        return frames


class _Episode:
    """A newly started client. It learns of an event only once the clock has passed it."""

    def __init__(self, setup: Simulator, start_ms: float) -> None:
        self._setup, self._trace = setup, setup.trace
        insured = setup.policy.name == "adaptive"
        self._controller = Controller(setup.scheduler, race=True, insured=insured)
        self._news: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        if setup.policy.falls_back:
            self._probe(start_ms - _LEAD_MS)

    def frame(self, start_ms: float, image: int) -> Frame:
        setup, controller = self._setup, self._controller
        now, due = start_ms + setup.preprocess_ms, start_ms + setup.deadline_ms
        while self._news and self._news[0][0] <= now:
            heapq.heappop(self._news)[2]()
        choice = self._choose(now, due - now)
        if setup.policy.falls_back and controller.start_probe(now, choice, due - now):
            self._probe(now)
        now, plan = now + choice.edge_ms, choice.plan
        if plan.codec is None:
            return Frame(start_ms, image, plan, plan, now - start_ms, 0)
        size = setup.outcomes.size(image, plan)
        network_ms = self._round_trip_ms(now, size)
        end, answer = now + network_ms + choice.cloud_ms, plan
        if setup.policy.falls_back:
            fallback = controller.fallback(choice, due - now)
            limit, instead = now + fallback.wait_ms + fallback.rescue.edge_ms, fallback.rescue.plan
        else:
            limit, instead = start_ms + max(LOST_AFTER_MS, 2 * setup.deadline_ms), None
        if end > limit:
            self._at(limit, partial(controller.unanswered, limit))
            return Frame(start_ms, image, plan, instead, limit - start_ms, size)
        exchange = Exchange(size, network_ms, choice.cloud_ms)
        self._at(end, partial(controller.answered, end, choice, exchange))
        return Frame(start_ms, image, plan, answer, end - start_ms, size)

    def _choose(self, now: float, budget_ms: float) -> Choice:
        if self._setup.policy.falls_back:
            return self._controller.choose(budget_ms)
        # A baseline is told how the link has just been. The client's small probes could not show
        # it that its raw pixels would fit, and it would never leave the edge.
        past = [now - age for age in _READING_AGES_MS]
        mbps = statistics.harmonic_mean([self._trace.mbps_at(time) for time in past])
        told = replace(
            self._controller.estimate(),
            bytes_per_ms=mbps * BYTES_PER_MS_PER_MBPS,
            rtt_ms=statistics.median(self._trace.rtt_at(time) for time in past),
        )
        return self._setup.scheduler.choose(told, budget_ms)

    def _probe(self, now: float) -> None:
        times = []
        for size in (0, PROBE_BYTES):
            times.append(self._round_trip_ms(now, size))
            now += min(times[-1], PROBE_TIMEOUT_MS)
            if times[-1] > PROBE_TIMEOUT_MS:
                return self._at(now, partial(self._controller.probe_failed, now))
        padded = Exchange(PROBE_BYTES, times[1])
        return self._at(now, partial(self._controller.probed, now, times[0], padded))

    def _round_trip_ms(self, now: float, size: int) -> float:
        return self._trace.sent_at(now, size + _HTTP_BYTES) - now + self._trace.rtt_at(now)

    def _at(self, time_ms: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._news, (time_ms, next(self._order), event))

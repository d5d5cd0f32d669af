"""One device's decisions over time: which plan, when to stop waiting, when to probe.

It reads no clock and does no I/O, so the live client and the simulator run this same code.
"""

import heapq
import math
import statistics
from collections import deque
from dataclasses import dataclass, replace

from keras_janus.planning.link import LinkEstimate
from keras_janus.planning.scheduler import Choice, Conditions, Rescue, Scheduler

FALLBACKS = ("race", "on_failure")
PROBE_BYTES = 8192
PROBE_TIMEOUT_MS = 1000.0
_PROBE_INTERVAL_MS = 1000.0

# What is held back from a deadline for waking a thread and handing over the result.
_RESERVE_MS = 1.5
_COMPUTE_HEADROOM = 1.1
# An edge whose speed has lately jumped by more gets that much headroom, up to this.
_MOST_EDGE_HEADROOM = 1.5
_SENDING_HEADROOM = 1.5
_RTT_HEADROOM = 1.15
# The last of the speed costs much accuracy. This share of the budget is not worth saving.
_SLACK = 0.05
# The server is "well past" its prediction at this multiple of it, plus a grace.
_PATIENCE, _GRACE_MS, _GRACE_WITHOUT_DEADLINE_MS = 2.5, 100.0, 2000.0


@dataclass(frozen=True)
class Fallback:
    """Start `rescue` if the server has not answered `wait_ms` after the send."""

    wait_ms: float
    rescue: Rescue


@dataclass(frozen=True)
class Exchange:
    """A finished round trip. `network_ms` leaves out the server's time."""

    size: int
    network_ms: float
    compute_ms: float = 0.0
    queue_ms: float = 0.0


class Controller:
    """Feeds a `Scheduler` with what has been observed. Not safe across threads.

    `insured` limits the choice to plans that the edge could still finish in time alone.
    """

    def __init__(
        self, scheduler: Scheduler, *, race: bool, insured: bool, link: LinkEstimate | None = None
    ) -> None:
        self.scheduler, self.link = scheduler, link or LinkEstimate()
        self.link_up = False
        self._race, self._insured = race, insured and race
        self._edge_paces: deque[float] = deque([1.0], maxlen=24)
        self._edge_jumps: deque[float] = deque([1.0, 1.0], maxlen=256)
        self._cloud_paces: deque[float] = deque([1.0], maxlen=5)
        self._size_factors: dict[str | None, float] = {}
        self._queue_ms = 0.0
        self._failures = 0
        self._next_probe_ms = -math.inf

    def estimate(self) -> Conditions:
        """The likeliest conditions, with no headroom."""
        return Conditions(
            self.link.bytes_per_ms,
            self.link.rtt_ms,
            self._queue_ms,
            statistics.median(self._edge_paces),
            statistics.median(self._cloud_paces),
            self._size_factors,
        )

    def choose(self, budget_ms: float | None) -> Choice:
        """The plan for a frame that has `budget_ms` left."""
        scheduler, careful, budget = self.scheduler, self._careful(), _less_reserve(budget_ms)
        now = careful if self.link_up or not scheduler.has_local else _offline(careful)
        choice = scheduler.choose(now, budget, rescuable=self._insured)
        if budget is None or not scheduler.has_remote:
            return choice
        safe, stays = choice.total_ms <= budget, choice.plan.codec is None
        if safe and stays:
            return choice
        # An edge plan that lacks only its headroom gives way to nothing but a safe, better plan.
        alone = choice if stays else scheduler.choose(_offline(careful), budget)
        likely_ms = alone.edge_ms * statistics.median(self._edge_paces)
        better = safe and (choice.rank < alone.rank or choice.total_ms < likely_ms)
        if alone.plan.codec is None and likely_ms <= budget and not better:
            return alone
        if safe:
            return choice
        # Nothing is safely in time. Where the edge is sure to be late, sending costs no deadline.
        if scheduler.choose(_ideal(careful), budget).total_ms <= budget:
            fastest = scheduler.choose(careful, budget, remote_only=True)
            if not self._insured:
                return fastest
            return scheduler.choose(careful, fastest.total_ms + _SLACK * budget, remote_only=True)
        return choice

    def fallback(self, choice: Choice, budget_ms: float | None) -> Fallback:
        """What to do if the packet, sent with `budget_ms` left, gets no answer."""
        budget, pace = _less_reserve(budget_ms), self._careful().edge_pace
        if self._race and budget is not None:
            # Best is a rescue that need not start until the reply is overdue.
            for room in (budget - choice.remote_ms, budget):
                if rescue := self._best_within(choice, room):
                    return Fallback(budget - rescue.edge_ms * pace, rescue)
        rescue = self.rescue(choice, budget_ms)
        if budget is None:
            return Fallback(_PATIENCE * choice.remote_ms + _GRACE_WITHOUT_DEADLINE_MS, rescue)
        hopeless = not self.link_up or choice.remote_ms > max(budget, rescue.edge_ms * pace)
        last_chance = self._race and rescue.edge_ms * self.estimate().edge_pace <= budget
        if last_chance or (self.scheduler.has_local and hopeless):
            return Fallback(0.0, rescue)
        return Fallback(_PATIENCE * choice.remote_ms + _GRACE_MS, rescue)

    def rescue(self, choice: Choice, budget_ms: float | None) -> Rescue:
        """The most accurate way to finish on the edge in `budget_ms`, or else the fastest."""
        budget = _less_reserve(budget_ms)
        best = self._best_within(choice, math.inf if budget is None else budget)
        return best or min(self.scheduler.rescues(choice.plan), key=lambda r: r.edge_ms)

    def start_probe(self, now_ms: float, choice: Choice, budget_ms: float | None) -> bool:
        """Whether to probe now. If so, `probed` or `probe_failed` must follow."""
        if now_ms < self._next_probe_ms or not self.scheduler.has_remote:
            return False
        if self.link_up:
            if choice.plan.codec is not None:
                return False  # The frames themselves measure the link.
            wished = self.scheduler.choose(_ideal(self._careful()), _less_reserve(budget_ms))
            if wished.plan.codec is None:
                return False  # No link would change the plan.
        self._next_probe_ms = math.inf
        return True

    def probed(self, now_ms: float, ping_ms: float, padded: Exchange) -> None:
        self.link.observe_ping(ping_ms)
        self._cloud_paces.append(1.0)
        self._heard(now_ms, padded)
        self._next_probe_ms = now_ms + _PROBE_INTERVAL_MS

    def probe_failed(self, now_ms: float) -> None:
        self.link_up = False
        self._next_probe_ms = now_ms + _PROBE_INTERVAL_MS / 4

    def answered(self, now_ms: float, choice: Choice, exchange: Exchange) -> None:
        """The server answered a frame."""
        self._failures = 0
        self._cloud_paces.append(exchange.compute_ms / max(choice.cloud_ms, 1e-3))
        factor = self._size_factors.get(choice.plan.codec, 1.0)
        self._size_factors[choice.plan.codec] = 0.75 * factor + 0.25 * exchange.size / choice.size
        self._heard(now_ms, exchange)

    def unanswered(self, now_ms: float) -> None:
        """The server failed a frame, or lost the race."""
        self.link_up = False
        if self._next_probe_ms < math.inf:
            # A server that answers probes but not frames is tried less and less often.
            self._next_probe_ms = now_ms + min(50.0 * (2 ** min(self._failures, 6) - 1), 2000.0)
        self._failures += 1

    def computed(self, predicted_ms: float, actual_ms: float) -> None:
        """The edge did work that its profile puts at `predicted_ms`."""
        self._note_pace(actual_ms / max(predicted_ms, 1e-3))

    def idled(self) -> None:
        """The edge ran no block for a frame, so an old slow spell counts for a little less."""
        self._note_pace(1 + 0.9 * (statistics.median(self._edge_paces) - 1))

    def _note_pace(self, pace: float) -> None:
        self._edge_jumps.append(pace / max(self._latest_pace(), 1e-3))
        self._edge_paces.append(pace)

    def _latest_pace(self) -> float:
        return max(self._edge_paces[-1], statistics.median(self._edge_paces))

    def _heard(self, now_ms: float, exchange: Exchange) -> None:
        if not self.link_up:
            self.link.forget_bandwidth()
        self.link_up, self._queue_ms = True, exchange.queue_ms
        self.link.observe_transfer(now_ms, exchange.size, exchange.network_ms)

    def _careful(self) -> Conditions:
        likely, paces = self.estimate(), sorted(self._edge_paces)
        # The second largest, since one freak frame says nothing of the next.
        jump = min(heapq.nlargest(2, self._edge_jumps)[1], _MOST_EDGE_HEADROOM)
        return replace(
            likely,
            bytes_per_ms=likely.bytes_per_ms / _SENDING_HEADROOM,
            rtt_ms=likely.rtt_ms * _RTT_HEADROOM,
            edge_pace=max(
                paces[len(paces) * 7 // 8] * _COMPUTE_HEADROOM, self._latest_pace() * jump
            ),
            cloud_pace=likely.cloud_pace * _COMPUTE_HEADROOM,
        )

    def _best_within(self, choice: Choice, room_ms: float) -> Rescue | None:
        pace = self._careful().edge_pace
        rescues = self.scheduler.rescues(choice.plan)
        return next((rescue for rescue in rescues if rescue.edge_ms * pace <= room_ms), None)


def _less_reserve(budget_ms: float | None) -> float | None:
    return None if budget_ms is None else budget_ms - _RESERVE_MS


def _offline(now: Conditions) -> Conditions:
    return replace(now, bytes_per_ms=0.0)


def _ideal(now: Conditions) -> Conditions:
    return replace(now, bytes_per_ms=math.inf, rtt_ms=0.0, queue_ms=0.0, cloud_pace=1.0)

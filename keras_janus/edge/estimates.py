"""What a device has learnt of itself, its link and its server, and when it measures the link.

The caller supplies the clock.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from keras_janus.edge.strategy import Choice, Strategy

COLD_START_MBPS = 10.0
_WINDOW = 5
_MAX_AGE_MS = 2000.0
PROBE_TIMEOUT_MS = 1000.0
LEAST_PADDING, MOST_PADDING = 8192, 65_536
_INTERVAL_MS = 1000.0
_LOG_RATIOS = np.concatenate([np.arange(-6, -1, 0.1), np.arange(-1, 1, 0.01), np.arange(1, 6, 0.1)])
_RATIOS = np.exp(_LOG_RATIOS)


class Spread:
    """The chance that a time exceeds a multiple of its prediction.

    Before anything is observed, log(time / prediction) follows a logistic law of scale `usual`, and
    for a share `rare` of times one of scale `wide`. That counts as `weight` observations. An
    observation is blurred by `blur`, and fades over about `memory` later ones.
    """

    def __init__(
        self, usual: float, rare: float, wide: float, weight: float, blur: float, memory: float
    ) -> None:
        self._weight, self._blur, self._kept = weight, blur, 1 - 1 / memory
        self._assumed = (1 - rare) * _logistic_tail(0.0, usual) + rare * _logistic_tail(0.0, wide)
        self._tail = self._assumed
        self._observed, self._count = np.zeros_like(self._tail), 0.0

    def beyond(self, ratios: np.ndarray | float) -> np.ndarray:
        return np.interp(ratios, _RATIOS, self._tail, left=1.0)

    def exceeded_by(self, chance: float) -> float:
        """The multiple that only this share of times exceed."""
        return float(np.interp(-chance, -self._tail, _RATIOS))

    def observe(self, ratio: float) -> None:
        self._add(_logistic_tail(np.log(max(ratio, 1e-9)), self._blur))

    def observe_at_least(self, ratio: float) -> None:
        """Counts a wait that was given up, as the times that are longer than it."""
        self._add(np.minimum((self._tail + 1e-9) / (self.beyond(ratio) + 1e-9), 1.0))

    def _add(self, tail: np.ndarray) -> None:
        self._observed = self._kept * self._observed + tail
        self._count = self._kept * self._count + 1
        self._tail = (self._observed + self._weight * self._assumed) / (self._count + self._weight)


# Chosen on the even-numbered runs of the traces that benchmarks/README.md names.
edge_spread = partial(Spread, usual=0.04, rare=0.04, wide=0.15, weight=16, blur=0.015, memory=200)
link_spread = partial(Spread, usual=0.08, rare=0.1, wide=1.0, weight=4, blur=0.05, memory=50)


def _logistic_tail(centre: float, scale: float) -> np.ndarray:
    return 0.5 - 0.5 * np.tanh((_LOG_RATIOS - centre) / (2 * scale))


@dataclass
class _Transfer:
    at_ms: float
    rate: float
    is_bound: bool


class LinkEstimate:
    """Round-trip time and uplink bandwidth, from whole round trips.

    A send call returns once the kernel has the bytes, so its duration says nothing. What counts is
    the time until the reply, less the time that the server reports having spent.
    """

    def __init__(self, cold_start_mbps: float = COLD_START_MBPS) -> None:
        self._cold = cold_start_mbps * 125
        self._pings: deque[float] = deque(maxlen=_WINDOW)
        self._rates: deque[_Transfer] = deque(maxlen=_WINDOW)
        self.may_be_faster = True

    @property
    def rtt_ms(self) -> float:
        return statistics.median_low(self._pings) if self._pings else 0.0

    @property
    def jitter_ms(self) -> float:
        """The shortest transfer that can be told from the round trip's own variation."""
        return max(self.rtt_ms / 4, 0.5)

    @property
    def bytes_per_ms(self) -> float:
        """The harmonic mean of recent transfers."""
        if not self._rates:
            return self._cold
        return len(self._rates) / sum(1 / transfer.rate for transfer in self._rates)

    def observe_ping(self, network_ms: float) -> None:
        self._pings.append(max(network_ms, 0.0))

    def observe_transfer(self, now_ms: float, size: int, network_ms: float) -> None:
        """Records that `size` bytes went up, and a reply came back, in `network_ms`."""
        if network_ms < self.rtt_ms:
            self.observe_ping(network_ms)
        sending, noise = network_ms - self.rtt_ms, self.jitter_ms
        # A transfer lost in the round trip's jitter shows only that the link is at least so fast.
        self.may_be_faster = sending <= noise
        rate = max(size / noise, self.bytes_per_ms) if self.may_be_faster else size / sending
        while self._rates and now_ms - self._rates[0].at_ms > _MAX_AGE_MS:
            self._rates.popleft()
        for transfer in self._rates:
            if self.may_be_faster and transfer.is_bound:
                transfer.rate = max(transfer.rate, rate)
        self._rates.append(_Transfer(now_ms, rate, self.may_be_faster))

    def forget_bandwidth(self) -> None:
        """Drops transfers from before a failure, which say nothing of the link after it."""
        self._rates.clear()


@dataclass(frozen=True)
class Exchange:
    """A finished round trip. `server_ms` includes `compute_ms`, and `network_ms` is the rest."""

    size: int
    network_ms: float
    server_ms: float = 0.0
    compute_ms: float = 0.0
    queue_ms: float = 0.0


@dataclass(frozen=True)
class Conditions:
    """The likeliest state of the link and the two machines, and how wrong that has lately been.

    A slowdown is the time that work takes as a multiple of the profile's. `size_factors` does the
    same for each codec's packets. `late_loss` is what a frame loses if its plan is not in time.
    """

    bytes_per_ms: float
    rtt_ms: float
    link_up: bool = True
    queue_ms: float = 0.0
    edge_slowdown: float = 1.0
    cloud_slowdown: float = 1.0
    size_factors: Mapping[str | None, float] = field(default_factory=dict)
    edge: Spread = field(default_factory=edge_spread)
    link: Spread = field(default_factory=link_spread)
    late_loss: float = 1.0

    def reply_ms(self, size: float, cloud_ms: float) -> float:
        """The time from sending `size` bytes to having the answer."""
        sending_ms = size / max(self.bytes_per_ms, 1e-9)
        return sending_ms + cloud_ms * self.cloud_slowdown + (self.rtt_ms + self.queue_ms + 1e-3)

    def replies_ms(self, strategy: Strategy) -> np.ndarray:
        """`reply_ms` of every remote plan."""
        factors = np.array([self.size_factors.get(codec, 1.0) for codec in strategy.codecs])
        sizes = strategy.remote.size * factors[strategy.codec_index]
        return np.asarray(self.reply_ms(sizes, strategy.remote.cloud_ms))


class Estimates:
    """Turns observed times into `Conditions`. `resize_ms` is the last frame's resizing."""

    def __init__(self) -> None:
        self.link, self.link_up = LinkEstimate(), False
        self._edge_spread, self._link_spread = edge_spread(), link_spread()
        self._edge_slowdown = 1.0
        self._cloud_slowdowns: deque[float] = deque([1.0], maxlen=5)
        self._size_factors: dict[str | None, float] = {}
        self._queue_ms = self.resize_ms = 0.0

    def assume(self, mbps: float, rtt_ms: float, resize_ms: float) -> None:
        """Starts from figures that are given, in place of a probe's."""
        self.link, self.link_up, self.resize_ms = LinkEstimate(mbps), True, resize_ms
        self.link.observe_ping(rtt_ms)

    def conditions(self, standby: Choice | None = None) -> Conditions:
        return Conditions(
            self.link.bytes_per_ms,
            self.link.rtt_ms,
            self.link_up,
            self._queue_ms,
            self._edge_slowdown,
            statistics.median(self._cloud_slowdowns),
            self._size_factors,
            self._edge_spread,
            self._link_spread,
            standby.error if standby else 1.0,
        )

    def computed(self, choice: Choice, actual_ms: float) -> None:
        """The edge did its part of `choice`."""
        if choice.plan.point == 0:
            # No block ran, so nothing will show that a slow spell has ended: it fades by itself.
            self._edge_slowdown **= 0.98
            return
        ratio = max(actual_ms, 1e-3) / (choice.edge_ms * self._edge_slowdown)
        self._edge_spread.observe(ratio)
        self._edge_slowdown *= min(ratio, 4.0) ** 0.4

    def stopped(self, choice: Choice, after_ms: float) -> None:
        """The edge gave `choice` up, which shows only that it takes longer than this."""
        if after_ms > choice.edge_ms * self._edge_slowdown:
            self.computed(choice, after_ms)

    def answered(self, now_ms: float, choice: Choice, expected_ms: float, by: Exchange) -> None:
        if self.link_up:
            self._link_spread.observe((by.network_ms + by.server_ms) / expected_ms)
        self._cloud_slowdowns.append(by.compute_ms / max(choice.cloud_ms, 1e-3))
        factor = self._size_factors.get(choice.plan.codec, 1.0)
        self._size_factors[choice.plan.codec] = 0.75 * factor + 0.25 * by.size / max(choice.size, 1)
        self._heard(now_ms, by)

    def unanswered(self, waited_ms: float, expected_ms: float) -> None:
        if self.link_up:
            self._link_spread.observe_at_least(waited_ms / expected_ms)
        self.link_up = False

    def probed(self, now_ms: float, ping: Exchange, padded: Exchange | None) -> None:
        self.link.observe_ping(ping.network_ms)
        self._queue_ms = ping.queue_ms
        if padded:
            self._cloud_slowdowns.append(1.0)  # So that a slow spell of the server's fades too.
            self._heard(now_ms, padded)

    def _heard(self, now_ms: float, exchange: Exchange) -> None:
        if not self.link_up:
            self.link.forget_bandwidth()
        self.link_up, self._queue_ms = True, exchange.queue_ms
        self.link.observe_transfer(now_ms, exchange.size, exchange.network_ms)


class Probing:
    """When to measure the link, and with how many bytes. One probe at a time is under way.

    A probe is an empty round trip, and then a padded one unless the padding is 0.
    """

    def __init__(self) -> None:
        self.padding = LEAST_PADDING
        self._next_ms, self._failures = -math.inf, 0

    def due(self, now_ms: float, sending: bool = False) -> bool:
        """Frames that are `sending` measure all but the round trip, so fewer probes are needed."""
        return now_ms >= self._next_ms + _INTERVAL_MS * sending

    def started(self) -> None:
        self._next_ms = math.inf

    def put_off(self, now_ms: float) -> None:
        """A probe failed, or would be of no use now."""
        self._next_ms = now_ms + _INTERVAL_MS / 4

    def succeeded(self, now_ms: float, padded: Exchange | None, link: LinkEstimate) -> None:
        self._next_ms = now_ms + _INTERVAL_MS
        if padded:  # Padding that is lost in the jitter cannot show how fast the link is.
            jitters = (padded.network_ms - link.rtt_ms) / link.jitter_ms
            wanted = padded.size * (2 if jitters <= 1 else 1 if jitters <= 4 else 0)
            self.padding = min(max(wanted, LEAST_PADDING), MOST_PADDING)

    def frame_answered(self) -> None:
        self._failures = 0

    def frame_unanswered(self, now_ms: float) -> None:
        if self._next_ms < math.inf:
            # A server that answers probes but not frames is tried less and less often.
            self._next_ms = now_ms + min(50.0 * (2 ** min(self._failures, 6) - 1), 2000.0)
        self._failures += 1

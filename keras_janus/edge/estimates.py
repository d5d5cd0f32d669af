"""What a device has learnt of itself, its link and its server. The caller supplies the clock."""

import statistics
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from keras_janus.edge.strategy import Choice, Strategy

PROBE_TIMEOUT_MS = 1000.0
LEAST_PADDING, MOST_PADDING = 8192, 65_536
BYTES_PER_MS_PER_MBPS = 125.0
_COLD_START = 10.0 * BYTES_PER_MS_PER_MBPS
_MAX_AGE_MS = 2000.0
_WINDOW = 5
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


@dataclass(frozen=True)
class Exchange:
    """A finished round trip. `server_ms` includes `compute_ms`, and `network_ms` is the rest."""

    size: int
    network_ms: float
    server_ms: float = 0.0
    compute_ms: float = 0.0
    queue_ms: float = 0.0


@dataclass
class Conditions:
    """The likeliest state of the link and the two machines, and how wrong that has lately been.

    A slowdown is the time that work takes as a multiple of the profile's. `size_factors` does the
    same for each codec's packets. `late_loss` is what a frame loses if its plan is not in time,
    and `resize_ms` is the last frame's resizing.
    """

    bytes_per_ms: float = _COLD_START
    rtt_ms: float = 0.0
    link_up: bool = True
    queue_ms: float = 0.0
    edge_slowdown: float = 1.0
    cloud_slowdown: float = 1.0
    size_factors: dict[str | None, float] = field(default_factory=dict)
    edge: Spread = field(default_factory=edge_spread)
    link: Spread = field(default_factory=link_spread)
    late_loss: float = 1.0
    resize_ms: float = 0.0
    may_be_faster: bool = True
    _pings: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    _transfers: deque[_Transfer] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    _cloud_slowdowns: deque[float] = field(default_factory=lambda: deque([1.0], _WINDOW))

    @property
    def jitter_ms(self) -> float:
        """The shortest transfer that can be told from the round trip's own variation."""
        return max(self.rtt_ms / 4, 0.5)

    def conditions(self, held: Choice | None = None) -> "Conditions":
        """Those of a frame that has the answer of `held` at hand."""
        return replace(self, late_loss=held.error) if held else self

    def reply_ms(self, size: float, cloud_ms: float) -> float:
        """The time from sending `size` bytes to having the answer."""
        sending_ms = size / max(self.bytes_per_ms, 1e-9)
        return sending_ms + cloud_ms * self.cloud_slowdown + (self.rtt_ms + self.queue_ms + 1e-3)

    def replies_ms(self, strategy: Strategy) -> np.ndarray:
        """`reply_ms` of every remote plan."""
        factors = np.array([self.size_factors.get(codec, 1.0) for codec in strategy.codecs])
        sizes = strategy.remote.size * factors[strategy.codec_index]
        return np.asarray(self.reply_ms(sizes, strategy.remote.cloud_ms))

    def assume(self, mbps: float, rtt_ms: float, resize_ms: float) -> None:
        """Starts from figures that are given, in place of a probe's."""
        self.bytes_per_ms, self.rtt_ms = mbps * BYTES_PER_MS_PER_MBPS, rtt_ms
        self.link_up, self.resize_ms = True, resize_ms

    def computed(self, choice: Choice, actual_ms: float) -> None:
        """The edge did its part of `choice`."""
        if choice.plan.point == 0:
            # No block ran, so nothing will show that a slow spell has ended: it fades by itself.
            self.edge_slowdown **= 0.98
            return
        ratio = max(actual_ms, 1e-3) / (choice.edge_ms * self.edge_slowdown)
        self.edge.observe(ratio)
        self.edge_slowdown *= min(ratio, 4.0) ** 0.4

    def stopped(self, choice: Choice, after_ms: float) -> None:
        """The edge gave `choice` up, which shows only that it takes longer than this."""
        if after_ms > choice.edge_ms * self.edge_slowdown:
            self.computed(choice, after_ms)

    def pinged(self, network_ms: float) -> None:
        self._pings.append(max(network_ms, 0.0))
        self.rtt_ms = statistics.median_low(self._pings)

    def exchanged(self, now_ms: float, exchange: Exchange, cloud_slowdown: float = 1.0) -> None:
        """Learns the bandwidth, as the harmonic mean of recent transfers.

        A send call returns once the kernel has the bytes, so its duration says nothing. What counts
        is the time until the reply, less the server's own time and an empty round trip. A probe
        gives no `cloud_slowdown`, so that a slow spell of the server's fades too.
        """
        if not self.link_up:  # Transfers from before a failure say nothing of the link after it.
            self._transfers.clear()
            self.bytes_per_ms = _COLD_START
        self._cloud_slowdowns.append(cloud_slowdown)
        self.cloud_slowdown = statistics.median(self._cloud_slowdowns)
        self.link_up, self.queue_ms = True, exchange.queue_ms
        if exchange.network_ms < self.rtt_ms:
            self.pinged(exchange.network_ms)
        sending_ms, transfers = exchange.network_ms - self.rtt_ms, self._transfers
        while transfers and now_ms - transfers[0].at_ms > _MAX_AGE_MS:
            transfers.popleft()
        rate = exchange.size / max(sending_ms, self.jitter_ms)
        # A transfer lost in the round trip's jitter shows only that the link is at least so fast.
        self.may_be_faster = sending_ms <= self.jitter_ms
        if self.may_be_faster:
            rate = max(rate, self.bytes_per_ms)
            # Earlier bounds rise too, or a longer round trip would pass for a thin link.
            for bound in (x for x in transfers if x.is_bound):
                bound.rate = max(bound.rate, rate)
        transfers.append(_Transfer(now_ms, rate, self.may_be_faster))
        self.bytes_per_ms = len(transfers) / sum(1 / x.rate for x in transfers)

"""What a device has learnt of itself, its link and its server."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_janus.planning import spread
from keras_janus.planning.link import LinkEstimate
from keras_janus.planning.spread import Spread
from keras_janus.planning.table import Choice, PlanTable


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
    edge: Spread = field(default_factory=lambda: Spread(spread.EDGE))
    link: Spread = field(default_factory=lambda: Spread(spread.LINK))
    late_loss: float = 1.0

    def reply_ms(self, size: float, cloud_ms: float) -> float:
        """The time from sending `size` bytes to having the answer."""
        sending_ms = size / max(self.bytes_per_ms, 1e-9)
        return sending_ms + cloud_ms * self.cloud_slowdown + (self.rtt_ms + self.queue_ms + 1e-3)

    def replies_ms(self, table: PlanTable) -> np.ndarray:
        """`reply_ms` of every remote plan."""
        factors = np.array([self.size_factors.get(codec, 1.0) for codec in table.codecs])
        sizes = table.remote.size * factors[table.codec_index]
        return np.asarray(self.reply_ms(sizes, table.remote.cloud_ms))


class Estimates:
    """Turns observed times into `Conditions`. The caller supplies the clock.

    `resize_ms` is what resizing the last frame took.
    """

    def __init__(self) -> None:
        self.link, self.link_up = LinkEstimate(), False
        self._edge_spread, self._link_spread = Spread(spread.EDGE), Spread(spread.LINK)
        self._edge_slowdown = 1.0
        self._cloud_slowdowns: deque[float] = deque([1.0], maxlen=5)
        self._size_factors: dict[str | None, float] = {}
        self._queue_ms = self.resize_ms = 0.0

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

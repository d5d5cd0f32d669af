"""Estimating the link from whole round trips.

A send call returns once the kernel has the bytes, so its duration says nothing. What counts is the
time until the reply, less the time that the server reports having spent.
"""

import statistics
from collections import deque
from dataclasses import dataclass

COLD_START_MBPS = 10.0
_WINDOW = 5
_MAX_AGE_MS = 2000.0


@dataclass
class _Transfer:
    at_ms: float
    rate: float
    is_bound: bool


class LinkEstimate:
    """Round-trip time and uplink bandwidth. The caller supplies the clock."""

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

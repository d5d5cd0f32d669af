"""When to measure the link, and with how many bytes."""

import math

from keras_janus.planning.estimates import Exchange
from keras_janus.planning.link import LinkEstimate

PROBE_TIMEOUT_MS = 1000.0
LEAST_PADDING, MOST_PADDING = 8192, 65_536
_INTERVAL_MS = 1000.0


class Probing:
    """A probe is an empty round trip, and then a padded one unless the padding is 0.

    One probe at a time is under way.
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

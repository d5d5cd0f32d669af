"""Decoding a feed: a camera, a URL or a pipe."""

import logging
import threading
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from keras_janus.media.streams.addresses import Address
from keras_janus.media.streams.feed_packets import Packet, feed_packets
from keras_janus.media.streams.frames import TimedFrame
from keras_janus.media.streams.read_ahead import read_ahead
from keras_janus.media.video.decoder import VideoError, display_matrix, picture

logger = logging.getLogger("keras_janus")

# A live timestamp that gains this much on our own clock has jumped.
_JUMP_SECONDS = 5.0


def feed_frames(
    address: Address, live: bool | None, stop: threading.Event
) -> Generator[TimedFrame, None, None]:
    """Yields frames whose times start at 0 and rise, also across a reconnection."""
    clock, damaged, dropped = _Clock(), False, 0
    with closing(read_ahead(feed_packets(address, live, stop), stop)) as packets:
        for packet in packets:
            dropped += packet.dropped
            frames = _decode(packet)
            if frames is None and not damaged:
                damaged = True
                logger.warning("Damaged frames are skipped in %s", address.name)
            for frame in frames or ():
                if clock.last is None:
                    matrix = display_matrix(frame)
                load = partial(picture, frame, packet.connection.aspect, matrix)
                yield TimedFrame(
                    clock.time(frame, packet), load, packet.live, packet.arrived, dropped
                )
                dropped = 0
    if clock.last is None and not stop.is_set():
        raise VideoError(f"Cannot read {address.name}: it has no frames")


def _decode(packet: Packet) -> list[Any] | None:
    import av

    try:
        return packet.connection.codec.decode(packet.data)
    except av.FFmpegError:
        return None


class _Clock:
    """Follows the source's timestamps, and where they fail, the arrivals or the frame rate."""

    def __init__(self) -> None:
        self.last: Packet | None = None
        self._stamp: int | None = None
        self._seconds = 0.0

    def time(self, frame: Any, packet: Packet) -> float:
        if self.last is not None:
            self._seconds += self._step(frame, packet, self.last)
        self.last, self._stamp = packet, frame.pts
        return self._seconds

    def _step(self, frame: Any, packet: Packet, last: Packet) -> float:
        connection, stated = packet.connection, 0.0
        if connection is last.connection and None not in (frame.pts, self._stamp):
            stated = float((frame.pts - self._stamp) * connection.time_base)
        if not packet.live:
            return stated if stated > 0 else connection.frame_seconds
        passed = max(packet.arrived - last.arrived, 1e-3)
        return stated if connection.timed and 0 < stated < passed + _JUMP_SECONDS else passed

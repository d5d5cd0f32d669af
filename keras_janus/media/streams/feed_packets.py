"""The packets of a feed: a camera, a URL or a pipe. A lost camera is reconnected."""

import errno
import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

from keras_janus.media.images import MAX_PIXELS
from keras_janus.media.streams.addresses import Address
from keras_janus.media.streams.opening import open_address
from keras_janus.media.video.decoder import VideoError

logger = logging.getLogger("keras_janus")

SILENCE_SECONDS = 10.0
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 8.0
# A decoder that is this far behind skips to the next key frame, or in the end to any frame.
_BEHIND_SECONDS, _FAR_BEHIND_SECONDS = 0.25, 30.0
# No camera sends this many frames a second.
_RECORDING_FPS = 300
_RETRY_SECONDS = 0.005
_NO_LENGTHS = (2**31 - 1, 2**32 - 1)
_STILL = "%s is a still picture, and gives one frame. To follow a camera, use its RTSP or MJPEG URL"


@dataclass(frozen=True, eq=False)
class Connection:
    """What decoding needs, all of which outlives FFmpeg's container.

    `timed` is whether the timestamps are the source's own, and not made up by FFmpeg.
    """

    codec: Any
    aspect: Fraction | None
    time_base: Fraction
    frame_seconds: float
    timed: bool


@dataclass
class Packet:
    """`data` is PyAV's packet, or None for the end of a feed."""

    data: Any
    connection: Connection
    arrived: float
    live: bool = True
    dropped: int = 0

    def replaces(self, oldest: "Packet") -> bool:
        if self.data is None:
            return False
        limit = _BEHIND_SECONDS if self.data.is_keyframe else _FAR_BEHIND_SECONDS
        return self.arrived - oldest.arrived > limit


def feed_packets(
    address: Address, live: bool | None, stop: threading.Event
) -> Generator[Packet, None, None]:
    """Yields until a pipe or a recording ends, or `stop` is set.

    Only a feed that has worked is reconnected, so a wrong address or password raises at once.
    """
    try:
        import av
    except ImportError as error:
        raise ImportError("A stream needs the av package, PyAV (the `video` extra)") from error

    worked, wait = False, 0.0
    while not stop.wait(wait):
        images, ended = 0, False
        try:
            with open_address(address, SILENCE_SECONDS, stop) as container:
                packets = _demux(container, address, stop)
                if live is None and address.kind == "pipe":
                    live, packets = _is_live_pipe(packets, address.name)
                elif container.format.name == "hls" and not container.duration:
                    packets = _in_real_time(packets, stop)
                maybe_still = address.kind == "url" and not worked and _is_image(container)
                for packet in packets:
                    if packet.data is not None:
                        worked, wait = worked or packet.live, 0.0
                        images += maybe_still
                    packet.live = worked if live is None else live
                    yield packet
            cause, ended = "it ended", True
        except (av.ExitError, av.BlockingIOError):
            cause = f"it was silent for {SILENCE_SECONDS:g} s"
        except (av.FFmpegError, VideoError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            if getattr(error, "errno", None) == errno.EIO and address.encrypted:
                cause += ". Its certificate may not be trusted: see $SSL_CERT_FILE"
        if images == 1 and not stop.is_set():  # Without a length, its end looks like an error.
            logger.warning(_STILL, address.name)
            return
        if ended and (not worked or live is False):
            return
        if not worked:  # Raised out here, since PyAV's error holds the URL with its password.
            raise VideoError(f"Cannot read {address.name}: {cause}")
        if not wait and not stop.is_set():
            logger.warning("Lost %s (%s). Reconnecting until it is back", address.name, cause)
        wait = min(2 * wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)


def _is_image(container: Any) -> bool:
    """A snapshot has such a format, and so has a camera that sends bare JPEGs without end."""
    name = container.format.name
    return name in ("image2", "mjpeg", "gif") or name.endswith("_pipe")


def _has_a_length(container: Any) -> bool:
    size = container.size or 0
    # Some cameras state the largest length that they can, in place of none.
    return container.format.name != "mpjpeg" and 0 < size < 2**40 and size not in _NO_LENGTHS


def _has_an_end(container: Any, stream: Any) -> bool:
    if container.format.name == "hls":
        return bool(container.duration)
    if "mp4" in container.format.name and not _has_a_length(container):
        # An MP4 in fragments lists no frames, and its duration is only that of those seen so far.
        return stream.frames > 0
    # With a false length, the duration is FFmpeg's estimate from that.
    return _has_a_length(container) or bool(container.duration and (container.size or 0) <= 0)


def _demux(container: Any, address: Address, stop: threading.Event) -> Iterator[Packet]:
    """A packet is `live` if its source has no end."""
    import av

    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise VideoError("it has no video track that FFmpeg can decode")
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    stream.codec_context.thread_type = "SLICE"  # A thread for each frame would delay them all.
    kind = container.format
    untimed = kind.flags & av.format.Flags.no_timestamps.value or kind.name.endswith(
        ("mpjpeg", "_pipe")
    )
    connection = Connection(
        stream.codec_context,
        stream.sample_aspect_ratio,
        stream.time_base,
        float(1 / (stream.guessed_rate or 25)),
        not untimed,
    )
    index, reached, mp4 = stream.index_entries, -1, "mp4" in kind.name
    listed, started = len(index), False
    endless = address.kind != "pipe" and not _has_an_end(container, stream)
    may_grow = mp4 and address.kind != "pipe" and not _has_a_length(container)
    last = index[listed - 1].pos if mp4 and listed and not endless else -1
    # An MP4 tells where its last frame lies, so whatever stops it short of that has one message.
    with suppress(av.FFmpegError) if last > 0 else nullcontext():
        for data in _without_pauses(container, stop):
            if stop.is_set():
                return
            # A header may list the first fragment's frames, so that only the second one tells.
            endless = endless or (may_grow and len(index) > listed)
            if data.stream_index == stream.index and data.size:
                reached, started = max(reached, data.pos or 0), started or data.is_keyframe
                if started:
                    yield Packet(data, connection, time.monotonic(), endless)
    if reached < last:
        raise VideoError(
            "it is cut short, or is an MP4 with its index at the end, which needs a source "
            "that can seek"
        )
    yield Packet(None, connection, time.monotonic(), endless)


def _without_pauses(container: Any, stop: threading.Event) -> Iterator[Any]:
    """A camera on macOS does not wait for its next frame, but says "try again"."""
    import av

    heard = time.monotonic()
    while not stop.is_set():
        try:
            for data in container.demux():
                yield data
                heard = time.monotonic()
            return
        except av.BlockingIOError:
            if time.monotonic() - heard > SILENCE_SECONDS:
                raise
            stop.wait(_RETRY_SECONDS)


def _is_live_pipe(packets: Iterator[Packet], name: str) -> tuple[bool, Iterator[Packet]]:
    """Reads for up to a second, to tell a camera from a recording such as `cat` gives."""
    start, size, seen = time.monotonic(), 0, []
    for packet in packets:
        seen.append(packet)
        size += packet.data.size if packet.data else 0
        if packet.arrived - start > 1 or size > 2**26 or (size > 2**20 and len(seen) > 1000):
            # Under a megabyte may have piled up in the pipe before we came.
            if size < 2**20 or len(seen) < _RECORDING_FPS * (packet.arrived - start):
                logger.info("Reading %s as a camera, which may drop frames", name)
                return True, chain(iter(seen), packets)
            break
    logger.info("Reading %s as a recording, which drops no frame", name)
    return False, chain(iter(seen), packets)


def _in_real_time(packets: Iterator[Packet], stop: threading.Event) -> Iterator[Packet]:
    """HLS delivers seconds of video at once, of which only the last frame would be seen."""
    due = time.monotonic()
    for packet in packets:
        # A little fast, so that a delay is made up.
        due = max(due + 0.95 * packet.connection.frame_seconds, time.monotonic())
        stop.wait(due - time.monotonic())
        packet.arrived = time.monotonic()
        yield packet

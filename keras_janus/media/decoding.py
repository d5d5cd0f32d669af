"""The one reader of video, for files and feeds: FFmpeg's packets, as frames with times.

A `Track` gives the packets of one opened container. A `Decoder` turns them into frames, skips
damage and mends the clock. They are apart since a feed demuxes on one thread and decodes on
another, and since one decoder serves all the connections to a camera.
"""

import errno
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_janus.media.images import ImageError

logger = logging.getLogger("keras_janus")

SILENCE_SECONDS = 10.0
# Matroska rounds timestamps to the millisecond.
TIME_SLACK = 1e-3
_RETRY_SECONDS = 0.005
_MAX_BAD_READS = 100
# A live timestamp that gains this much on our own clock has jumped.
_JUMP_SECONDS = 5.0
# A live decoder that is this far behind skips to the next key frame, or in the end to any frame.
_BEHIND_SECONDS, _FAR_BEHIND_SECONDS = 0.25, 30.0


class VideoError(ImageError):
    """An input that is not a usable video."""


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("Video needs the av package, PyAV (the `video` extra)") from error
    return av


def open_container(source: Any, **arguments: Any) -> Any:
    """`av.open`, for reading. A title or a comment that is not UTF-8 does no harm."""
    av = import_av()
    if int(av.__version__.partition(".")[0]) < 19:  # Later ones accept any bytes, and have no flag.
        arguments["metadata_errors"] = "replace"
    # Which options apply shows only after any redirect, and the notice would print their values.
    warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)
    return av.open(source, "r", **arguments)


def size_options(max_pixels: int) -> dict[str, str]:
    """FFmpeg counts its padding against the limit, so the exact check is `Track.check_size`."""
    return {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}


@dataclass
class Packet:
    """`data` is PyAV's packet, or None after the last. The rest is as in `TimedFrame`."""

    data: Any
    track: "Track"
    arrived: float = field(default_factory=time.monotonic)
    live: bool = False
    dropped: int = 0

    def replaces(self, oldest: "Packet") -> bool:
        if self.data is None:
            return False
        limit = _BEHIND_SECONDS if self.data.is_keyframe else _FAR_BEHIND_SECONDS
        return self.arrived - oldest.arrived > limit


class Track:
    """A container's pictures. But for `container` and `stream`, it outlives their closing.

    `timed` is whether the timestamps are the source's own, and not made up by FFmpeg. `damaged`
    is whether `packets` has skipped anything.
    """

    def __init__(self, container: Any, max_pixels: int, *, is_feed: bool = False) -> None:
        av = import_av()
        if is_feed:  # It may offer several qualities.
            stream = container.streams.best("video")
        else:
            cover = av.stream.Disposition.attached_pic
            stream = next((x for x in container.streams.video if not x.disposition & cover), None)
        if stream is None or stream.codec_context is None:
            raise VideoError("it has no video track that FFmpeg can decode")
        self.container, self.stream, self._max_pixels = container, stream, max_pixels
        self.codec = stream.codec_context
        self.check_size(self.codec)
        self.codec.options = size_options(max_pixels)
        # A thread for each frame is faster, but would delay all of a feed's.
        self.codec.thread_type = "SLICE" if is_feed else "AUTO"
        self.format, self.aspect = container.format.name, stream.sample_aspect_ratio
        self.time_base, self.start = stream.time_base, stream.start_time or 0
        self._usual_ticks = round(1 / ((stream.guessed_rate or 25) * stream.time_base))
        unstamped = container.format.flags & av.format.Flags.no_timestamps.value
        self.timed = not unstamped and not self.format.endswith(("mpjpeg", "_pipe"))
        self.damaged = False

    def check_size(self, picture: Any) -> None:
        if picture.width * picture.height > self._max_pixels:
            raise VideoError(
                f"its frames of {picture.width} x {picture.height} pixels are past the limit of "
                f"{self._max_pixels:,}"
            )

    def seconds(self, ticks: int) -> Fraction:
        """A timestamp, counted from the track's start."""
        return (ticks - self.start) * self.time_base

    def length(self, ticks: int | None = None) -> Fraction:
        """How long a frame is shown: for the `ticks` that it states, or else as is usual."""
        return (ticks or self._usual_ticks) * self.time_base

    def packets(
        self,
        stop: threading.Event | None = None,
        *,
        from_key_frame: bool = False,
        skip_damage: bool = True,
    ) -> Iterator[Any]:
        """PyAV's packets, from where the container stands until its end or `stop`."""
        started, index = not from_key_frame, self.stream.index
        for data in self._demux(stop or threading.Event(), skip_damage):
            if data.stream_index == index and data.size:
                started = started or data.is_keyframe
                if started:
                    yield data

    def _demux(self, stop: threading.Event, skip_damage: bool) -> Iterator[Any]:
        av, heard, bad_reads = import_av(), time.monotonic(), 0
        while not stop.is_set():
            try:
                for data in self.container.demux():
                    if stop.is_set():
                        return
                    yield data
                    heard, bad_reads = time.monotonic(), 0
                return
            except av.BlockingIOError:  # A camera on macOS says "try again" between frames.
                if time.monotonic() - heard > SILENCE_SECONDS:
                    raise
                stop.wait(_RETRY_SECONDS)
            except av.InvalidDataError:
                if not skip_damage or bad_reads == _MAX_BAD_READS:
                    raise
                self.damaged, bad_reads = True, bad_reads + 1


class Frame(NamedTuple):
    """A frame that is shown from `seconds` to `end`. Only `load` converts it to RGB."""

    seconds: float
    end: float
    load: Callable[[], np.ndarray]


class Decoder:
    """Gives frames whose times rise, and warns once of damage in the source called `name`.

    It raises once it has decoded more than `pixel_budget` pixels.
    """

    def __init__(self, name: str) -> None:
        self.pixel_budget = float("inf")
        self.clock = _Clock()
        self._name, self._warned = name, False
        self._matrix: np.ndarray | None = None

    def decode(self, packet: Packet) -> list[Frame]:
        track, frames = packet.track, []
        for picture in self._pictures(packet):
            track.check_size(picture)
            self.pixel_budget -= picture.width * picture.height
            if self.pixel_budget < 0:
                raise VideoError("its key frames are too far apart: send a shorter video")
            if self._matrix is None:
                # Read once: side data ties its frame into a cycle that only the collector frees.
                data = picture.side_data.get("DISPLAYMATRIX")
                self._matrix = np.eye(3) if data is None else np.frombuffer(bytes(data), np.int32)
            load = partial(_as_displayed, picture, track.aspect, self._matrix)
            frames.append(Frame(*self.clock.times(picture, packet), load))
        return frames

    def _pictures(self, packet: Packet) -> list[Any]:
        pictures, damaged = [], packet.track.damaged
        try:
            pictures = packet.track.codec.decode(packet.data)
        except import_av().FFmpegError as error:
            # Each codec has its own code for bad data. These two are our limit, and the machine's.
            is_first = self._matrix is None and not packet.live
            if is_first and error.errno in (errno.EINVAL, errno.ENOMEM):
                raise
            damaged = True
        if damaged and not self._warned:
            logger.warning("Damaged frames are skipped in %s", self._name)
            self._warned = True
        return pictures


class _Clock:
    """Follows the timestamps. Where they fail, it follows the frame rate, or if live, arrivals."""

    def __init__(self) -> None:
        self._delay: int | None = None
        self.restart()

    def restart(self) -> None:
        """After a seek, the next timestamp is believed whatever came before."""
        self._last: Packet | None = None
        self._stamp: Fraction | None = None
        self._seconds: Fraction | float = Fraction(0)
        self._end: Fraction | float = Fraction(0)

    def times(self, picture: Any, packet: Packet) -> tuple[float, float]:
        """When the next picture is shown, and until when."""
        stamp = self._stamp_of(picture, packet.track)
        if packet.live and self._last:
            self._seconds += self._live_step(stamp, packet, self._last)
        elif stamp is not None and (self._last is None or stamp > self._seconds):
            self._seconds = stamp
        else:  # The source's clock is absent, has restarted, or stands still.
            self._seconds = self._end
        self._end = self._seconds + packet.track.length(picture.duration)
        self._last, self._stamp = packet, stamp
        return float(self._seconds), float(self._end)

    def _stamp_of(self, picture: Any, track: Track) -> Fraction | None:
        if self._delay is None:
            self._delay = 0 if picture.dts is None else picture.dts - track.start
        if picture.pts is not None and track.format != "avi":
            return track.seconds(picture.pts)
        # AVI stores no display times. They trail the decoding times by a fixed delay.
        return None if picture.dts is None else track.seconds(picture.dts - self._delay)

    def _live_step(self, stamp: Fraction | None, packet: Packet, last: Packet) -> float:
        passed = max(packet.arrived - last.arrived, 1e-3)
        comparable = packet.track is last.track and packet.track.timed
        if not comparable or stamp is None or self._stamp is None:
            return passed
        stated = float(stamp - self._stamp)
        return stated if 0 < stated < passed + _JUMP_SECONDS else passed


def _as_displayed(picture: Any, aspect: Fraction | None, matrix: np.ndarray) -> np.ndarray:
    """PyAV's frame as a player shows it: upright 8-bit RGB with square pixels."""
    pixels = picture.to_ndarray(format="rgb24")
    if aspect and aspect != 1 and 1 / 4 <= aspect <= 4:
        size = (max(round(picture.width * aspect), 1), picture.height)
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    a, b, _, c, d = matrix.ravel()[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

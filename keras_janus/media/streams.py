"""Whatever a user gives as a stream, as frames with times. A lost camera is reconnected."""

import errno
import io
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from keras_janus.core.checks import is_number
from keras_janus.core.files import write_atomically
from keras_janus.core.terminal import printable
from keras_janus.media import decoding
from keras_janus.media.decoding import Decoder, Packet, Track, VideoError, import_av
from keras_janus.media.frames import TimedFrame, held, read_ahead, thinned
from keras_janus.media.images import (
    ENCODED,
    MAX_PIXELS,
    Encoded,
    ImageError,
    ImageSource,
    is_open_file,
    load_image,
    naming_errors,
)
from keras_janus.media.opening import Address, address_of, binary_file, open_address
from keras_janus.media.preprocessing import Region, pixel_box
from keras_janus.media.video import read_frames

logger = logging.getLogger("keras_janus")

StreamSource = Encoded | int | IO[bytes] | Iterable[ImageSource | tuple[float, ImageSource]]
Frames = Generator[TimedFrame, None, None]

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 8.0
# No camera sends this many frames a second.
_RECORDING_FPS = 300
_NO_LENGTHS = (2**31 - 1, 2**32 - 1)
_STILL = "%s is a still picture, and gives one frame. To follow a camera, use its RTSP or MJPEG URL"
_PREVIEW_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_COLOURS = ("yellow", "cyan", "magenta", "lime", "orange")


@dataclass(frozen=True)
class Options:
    """As in `Client.stream`. With `every_frame`, `fps` only times an iterable's bare frames.

    `min_side` is asked before each JPEG is decoded, since the model may have changed.
    """

    fps: float | None = None
    live: bool | None = None
    min_side: Callable[[], int | None] = lambda: None
    every_frame: bool = False

    @property
    def wanted_fps(self) -> float | None:
        return None if self.every_frame else self.fps


def reader_of(source: StreamSource, options: Options) -> Callable[[threading.Event], Frames]:
    """Checks `source`. Nothing is opened until the reader is called and iterated."""
    item: Any = binary_file(source) if is_open_file(source) else source
    if address := address_of(item):
        all_frames = partial(_feed_frames, address, options.live)
    elif isinstance(item, ENCODED) or is_open_file(item):
        return partial(_file_frames, item, options)
    elif isinstance(item, Iterable) and (not isinstance(item, np.ndarray) or item.ndim == 4):
        all_frames = partial(_given_frames, item, options)
    else:
        raise VideoError(
            "A stream is a video, a camera's number, a URL, '-' or an iterable of frames. "
            f"Received: {type(item).__name__}"
            + (f" of shape {item.shape}" if isinstance(item, np.ndarray) else "")
        )

    def read(stop: threading.Event) -> Frames:
        with closing(all_frames(stop)) as frames:
            yield from thinned(frames, options.wanted_fps)

    return read


def _file_frames(source: Encoded, options: Options, stop: threading.Event) -> Frames:
    """A file that is called live plays at its own speed, as a stand-in for a camera."""
    start = None
    frames: Any = read_frames(source, options.wanted_fps)
    with closing(frames):
        for seconds, pixels in frames:
            start = start or time.monotonic() - seconds
            if stop.wait(start + seconds - time.monotonic() if options.live else 0):
                return
            yield TimedFrame(seconds, held(pixels), bool(options.live))


def _given_frames(items: Iterable[Any], options: Options, stop: threading.Event) -> Frames:
    start, last, skipped = None, -math.inf, 0
    with closing(items) if isinstance(items, Generator) else nullcontext():
        for index, item in enumerate(items):
            if stop.is_set():
                return
            now = time.monotonic()
            start = start or now
            timed = isinstance(item, tuple) and len(item) == 2
            if timed:
                seconds, item = item
                if not is_number(seconds) or not last <= seconds < math.inf:
                    raise VideoError(
                        "In pairs of (seconds, frame), the seconds must be numbers that never "
                        f"fall. Received: {seconds!r:.40} for frame {index}"
                    )
            else:
                seconds = index / options.fps if options.fps and not options.live else now - start
            try:  # This copies, since a camera's library may fill one buffer again and again.
                pixels = np.asarray(load_image(item, min_side=options.min_side()))
            except ImageError as error:
                if not isinstance(item, ENCODED):
                    raise
                logger.warning("Skipped. %s", error)
                skipped += 1
                continue
            live = bool(options.live)
            untimed = not (timed or live or options.fps)
            yield TimedFrame(float(seconds), held(pixels), live, now, skipped, untimed)
            last, skipped = seconds, 0


def _feed_frames(address: Address, live: bool | None, stop: threading.Event) -> Frames:
    """Yields frames whose times start at 0 and rise, also across a reconnection."""
    decoder, start, dropped = Decoder(address.name), None, 0
    with closing(read_ahead(_Feed(address, live, stop).packets(), stop)) as packets:
        for packet in packets:
            dropped += packet.dropped
            with naming_errors(address.name, VideoError):
                frames = decoder.decode(packet)
            for seconds, _, load in frames:
                start = seconds if start is None else start
                yield TimedFrame(seconds - start, load, packet.live, packet.arrived, dropped)
                dropped = 0
    if start is None and not stop.is_set():
        raise VideoError(f"Cannot read {address.name}: it has no frames")


class _Feed:
    """Only a feed that has worked is reconnected, so a wrong address or password raises at once."""

    def __init__(self, address: Address, live: bool | None, stop: threading.Event) -> None:
        self._address, self._live, self._stop = address, live, stop
        self._worked = False  # Whether it has given a packet, and has no end.
        self._wait = 0.0
        self._stills = 0  # The pictures of this connection, if it may be a snapshot.

    def packets(self) -> Generator[Packet, None, None]:
        """Yields until a pipe or a recording ends, or `stop` is set."""
        name, stop = self._address.name, self._stop
        while not stop.wait(self._wait):
            cause = yield from self._connect()
            if stop.is_set():
                return
            if self._stills == 1:  # Without a length, its end looks like an error.
                logger.warning(_STILL, name)
                return
            if cause is None and (not self._worked or self._live is False):
                return
            if not self._worked:  # Raised out here, since PyAV's error holds the URL's password.
                raise VideoError(f"Cannot read {name}: {cause}")
            if not self._wait:
                cause = cause or "it ended"
                logger.warning("Lost %s (%s). Reconnecting until it is back", name, cause)
            self._wait = min(2 * self._wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)

    def _connect(self) -> Generator[Packet, None, str | None]:
        """Yields the packets of one connection. Returns why it failed, or None if it ended."""
        av, self._stills = import_av(), 0
        try:
            with open_address(self._address, self._stop) as container:
                yield from self._packets_of(Track(container, MAX_PIXELS, is_feed=True))
        except (av.ExitError, av.BlockingIOError):
            return f"it was silent for {decoding.SILENCE_SECONDS:g} s"
        except (av.FFmpegError, VideoError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            encrypted = str(self._address.location).startswith(("https:", "rtsps:"))
            if getattr(error, "errno", None) == errno.EIO and encrypted:
                cause += ". Its certificate may not be trusted: see $SSL_CERT_FILE"
            return cause
        return None

    def _packets_of(self, track: Track) -> Iterator[Packet]:
        kind = self._address.kind
        packets = _until_the_end(track, kind == "pipe", self._stop)
        if self._live is None and kind == "pipe":
            self._live, packets = _is_live_pipe(packets, self._address.name)
        elif track.format == "hls" and not track.container.duration:
            packets = _in_real_time(packets, self._stop)
        # A snapshot has such a format, and so has a camera that sends bare JPEGs without end.
        is_image = track.format in ("image2", "mjpeg", "gif") or track.format.endswith("_pipe")
        may_be_still = kind == "url" and is_image and not self._worked
        for packet in packets:
            if packet.data is not None:
                self._worked, self._wait = self._worked or packet.live, 0.0
                self._stills += may_be_still
            packet.live = self._worked if self._live is None else self._live
            yield packet


def _until_the_end(track: Track, is_pipe: bool, stop: threading.Event) -> Iterator[Packet]:
    """The track's packets, which are `live` if it has no end. Raises if it is cut short."""
    index, is_mp4 = track.stream.index_entries, "mp4" in track.format
    listed, reached = len(index), -1
    endless = not is_pipe and not _has_an_end(track.container, track.stream)
    may_grow = is_mp4 and not is_pipe and not _has_a_length(track.container)
    last = index[listed - 1].pos if is_mp4 and listed and not endless else -1
    # An MP4 tells where its last frame lies, so whatever stops it short of that has one message.
    with suppress(import_av().FFmpegError) if last > 0 else nullcontext():
        # A camera that sends what cannot be demuxed is better reconnected.
        for data in track.packets(stop, from_key_frame=True, skip_damage=not endless):
            # A header may list the first fragment's frames, so that only the second one tells.
            endless = endless or (may_grow and len(index) > listed)
            reached = max(reached, data.pos or 0)
            yield Packet(data, track, live=endless)
    if reached < last:
        raise VideoError(
            "it is cut short, or is an MP4 with its index at the end, which needs a source "
            "that can seek"
        )
    yield Packet(None, track, live=endless)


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
                return True, itertools.chain(iter(seen), packets)
            break
    logger.info("Reading %s as a recording, which drops no frame", name)
    return False, itertools.chain(iter(seen), packets)


def _in_real_time(packets: Iterator[Packet], stop: threading.Event) -> Iterator[Packet]:
    """HLS delivers seconds of video at once, of which only the last frame would be seen."""
    due = time.monotonic()
    for packet in packets:
        # A little fast, so that a delay is made up.
        due = max(due + 0.95 * packet.track.length(), time.monotonic())
        stop.wait(due - time.monotonic())
        packet.arrived = time.monotonic()
        yield packet


def save_preview(source: StreamSource, regions: Mapping[str, Region], path: Path) -> None:
    """Saves the first frame with `regions` drawn on it, by which to place them."""
    if path.suffix.lower() not in _PREVIEW_FORMATS:
        raise ValueError(f"A frame is saved as {', '.join(_PREVIEW_FORMATS)}. Received: {path}")
    stop = threading.Event()
    with closing(read_ahead(reader_of(source, Options())(stop), stop)) as frames:
        if (frame := next(frames, None)) is None:
            raise VideoError("The stream has no frames")
        image = load_image(frame.load())
    _draw(image, regions)
    image.save(buffer := io.BytesIO(), _PREVIEW_FORMATS[path.suffix.lower()])
    write_atomically(path, buffer.getvalue())


def _draw(image: Image.Image, regions: Mapping[str, Region]) -> None:
    from PIL import ImageDraw  # With its fonts, it would slow every client's start.

    pen, line = ImageDraw.Draw(image), max(min(image.size) // 200, 1)
    for (name, region), colour in zip(regions.items(), itertools.cycle(_COLOURS)):
        left, top, right, bottom = pixel_box(region, image.size)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=line)
        corner, size = (left + 3 * line, top + 2 * line), max(10 * line, 12)
        pen.text(
            corner, printable(name), colour, font_size=size, stroke_width=line, stroke_fill="black"
        )

"""Clips and frames from a video file, in memory that does not grow with its length.

Frames are chosen by their timestamps, so a variable frame rate needs no special care.
"""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from keras_janus.core.checks import positive_integer, positive_number
from keras_janus.media import decoding, images
from keras_janus.media.decoding import TIME_SLACK, Decoder, Frame, Packet, Track, VideoError
from keras_janus.media.images import ENCODED, MAX_PIXELS, MJPEG_SUFFIXES, PATH, Encoded
from keras_janus.media.preprocessing import Preprocessing

# VideoMAE's Kinetics models saw every fourth frame of video at 30 frames a second.
CLIP_FPS = 7.5
# A few bytes can encode hours of decoding. This allows some 1,200 4K frames for each clip.
MAX_DECODED_PIXELS = 10**10
# A seek restarts at a key frame, which over a shorter gap may lie behind where we already are.
_SEEK_GAP_SECONDS = 5.0
# How far short of its target a seek aims where it cannot be exact.
_MARGIN_SECONDS = 2.0
# These have no index, and get joined end to end with `cat`, so their clocks may restart anywhere.
_UNINDEXED = ("mpeg", "mpegts")
_PROBED_PACKETS = 32

_HEADER_BYTES = 1024
# How each container starts, by FFmpeg's name for it.
_CONTAINERS = {
    # MP4's also holds photos (HEIF, AVIF, Canon raw) and music.
    "mov": rb"....ftyp(?!hei|hev|mif|msf|avif|avis|crx|M4A|M4B)|\0...(moov|mdat|wide|free)",
    "avi": rb"RIFF....AVI ",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "mpeg": rb"\0\0\x01\xba",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
}
# Bare streams, which open with a start code and their parameters or a delimiter.
_BARE_STREAMS = {
    "hevc": rb"\0{2,3}\x01[\x40\x46]\x01",
    "h264": rb"\0{2,3}\x01[\x27\x47\x67\x09\x06]",
}
_IMAGE_START = re.compile(rb"GIF8|BM|II\*|MM\0|P[56]|\x89PNG|\xff\xd8\xff|RIFF")


def is_video(source: Encoded) -> bool:
    """Whether a file, or encoded bytes, start as a video does. Animated images do not count."""
    if not isinstance(source, PATH):
        return _container_format(bytes(source[:_HEADER_BYTES])) is not None
    with suppress(OSError):
        if Path(source).is_file():  # A look into a pipe would use up its first bytes.
            with Path(source).open("rb") as file:
                return _container_format(file.read(_HEADER_BYTES), os.fspath(source)) is not None
    return False


def read_clips(
    source: Encoded,
    preprocessing: Preprocessing,
    num_frames: int,
    num_clips: int = 10,
    *,
    clip_fps: float = CLIP_FPS,
    max_pixels: int = MAX_PIXELS,
) -> Iterator[np.ndarray]:
    """Yields evenly spaced clips, resized, as uint8 of shape (frames, height, width, channels).

    A clip spans `num_frames / clip_fps` seconds. The first starts with the video and the last ends
    with it; a lone clip comes from the middle. A video no longer than that span gives just one
    clip, spread over its whole length. `max_pixels` limits the size of a frame.
    """
    positive_integer("num_frames", num_frames)
    positive_integer("num_clips", num_clips)
    positive_number("clip_fps", clip_fps)

    def clips() -> Iterator[np.ndarray]:
        with open_video(source, max_pixels) as video:
            times = _clip_times(video.duration(), num_frames, num_clips, clip_fps)
            if not isinstance(source, PATH):
                video.decoder.pixel_budget = MAX_DECODED_PIXELS * len(times)
            # Clips may overlap, so one pass in time order fills them all.
            unfinished: dict[int, list[np.ndarray]] = defaultdict(list)
            resized = None
            for position in times.argsort(axis=None, kind="stable"):
                video.advance(times.flat[position])
                if video.shown is not resized:
                    resized, pixels = video.shown, preprocessing.pixels(video.shown.load())
                clip = position // num_frames
                unfinished[clip].append(pixels)
                if len(unfinished[clip]) == num_frames:
                    yield np.stack(unfinished.pop(clip))

    return clips()


def read_frames(
    source: Encoded, fps: float | None = None, *, max_pixels: int = MAX_PIXELS
) -> Iterator[tuple[float, np.ndarray]]:
    """Yields `(seconds, frame)`: a timestamp, and upright uint8 RGB at full size.

    With `fps`, only the frames on display at 0, 1/fps, 2/fps... seconds, and none of them twice.
    """
    if fps is not None:
        positive_number("fps", fps)

    def frames() -> Iterator[tuple[float, np.ndarray]]:
        with open_video(source, max_pixels) as video:
            video.advance(-math.inf)
            while True:
                yield video.shown.seconds, video.shown.load()
                if video.upcoming is None:
                    return
                if fps is None:
                    video.step()
                    continue
                tick = math.ceil((video.upcoming.seconds - TIME_SLACK) * fps) / fps
                video.step()
                video.advance(tick)
                if video.upcoming is None and tick + TIME_SLACK >= video.shown.end:
                    return

    return frames()


def evenly(count: int, length: int) -> np.ndarray:
    """`count` places among `length` frames, which thin or repeat them evenly."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


def _clip_times(duration: float, num_frames: int, num_clips: int, clip_fps: float) -> np.ndarray:
    span = min(num_frames / clip_fps, duration)
    spare = duration - span
    several = num_clips > 1 and spare > TIME_SLACK
    starts = np.linspace(0, spare, num_clips) if several else np.array([spare / 2])
    return starts[:, None] + (np.arange(num_frames) + 0.5) * span / num_frames


@contextmanager
def open_video(source: Encoded, max_pixels: int) -> Iterator["VideoFile"]:
    """Opens a path, encoded bytes or a file that can seek. Any failure becomes a `VideoError`."""
    if not isinstance(source, ENCODED) and not images.is_open_file(source):
        raise VideoError(
            f"A video must be a path or encoded bytes. Received: {type(source).__name__}"
        )
    with (
        images.opened(source, VideoError) as file,
        closing(VideoFile(file, images.name_of(source), max_pixels)) as video,
    ):
        yield video


class VideoFile:
    """Moves forward through a file, by seeking where it can. Times count from its start.

    It holds two frames: `shown`, which is on display, and `upcoming`, which is None at the end.
    """

    def __init__(self, file: BinaryIO, name: str, max_pixels: int) -> None:
        file.seek(0)
        header = file.read(_HEADER_BYTES)
        self._format = _container_format(header, name)
        if self._format is None:
            raise VideoError("it is not a video in a known format" if header else "it is empty")
        self._file, self._max_pixels, self._size = file, max_pixels, file.seek(0, os.SEEK_END)
        self._container: Any = None
        self._frames: Iterator[Frame] = iter(())
        self.decoder = Decoder(name)
        self.shown: Any = None
        self.upcoming: Frame | None = None

    def close(self) -> None:
        self._frames = iter(())
        if self._container is not None:
            self._container.close()

    def advance(self, seconds: float) -> None:
        """Makes `shown` the frame on display at `seconds`, or the nearest one."""
        if self.shown is None:
            self._start_decoding(self._reopen())
        far = self.upcoming and seconds - self.upcoming.seconds > _SEEK_GAP_SECONDS
        if far and self._is_steady:
            self._jump(seconds)
        if self.shown is None:
            raise VideoError("it has no frames")
        while self.upcoming and self.upcoming.seconds <= seconds + TIME_SLACK:
            self.step()

    def step(self) -> None:
        """Moves on by one frame."""
        self.shown, self.upcoming = self.upcoming, next(self._frames, None)

    def duration(self) -> float:
        """The length of the picture track, in seconds. Ask before the first `advance`.

        It is read from the last packets: a header may state none, or the sound's.
        """
        is_steady, track = self._is_steady, self._reopen()
        if not is_steady:
            return float(sum(track.length(data.duration) for data in track.packets()))
        tail = (self._container.duration or 0) / 1e6 - _MARGIN_SECONDS
        end = _end_of_packets(track) if tail > 0 and self._seek(tail) else None
        if end is None and (end := _end_of_packets(self._reopen())) is None:
            raise VideoError("it has no frames")
        return end

    def decoding_bytes(self) -> int:
        """About the most memory that decoding takes, for frames of the size that is stated."""
        picture = self._reopen().codec
        bits = picture.format.padded_bits_per_pixel if picture.format else 48
        # Up to 16 reference frames, one for each thread, and the conversion to RGB.
        frames = 18 + min((os.cpu_count() or 1) + 1, 16)
        pixels = picture.width * picture.height or self._max_pixels
        return (frames * bits // 8 + 24) * pixels + 2**24

    def _reopen(self) -> Track:
        self.close()
        self._file.seek(0)
        # FFmpeg gets an open file, a demuxer of our choice and no protocols. So no playlist or
        # reference in the data can make it open anything else.
        self._container = decoding.open_container(
            self._file,
            format=self._format,
            options=decoding.size_options(self._max_pixels),
            container_options={"protocol_whitelist": "none"},
        )
        self._track = Track(self._container, self._max_pixels)
        index = self._track.stream.index_entries
        if len(index) and (last := index[len(index) - 1]).pos + last.size > self._size:
            raise VideoError("it is truncated")
        return self._track

    @cached_property
    def _is_steady(self) -> bool:
        """Whether timestamps rise through the file, and so give its length and allow seeks."""
        packets = self._reopen().packets()
        first = list(itertools.islice(packets, _PROBED_PACKETS))
        stamps = {data.dts if data.pts is None else data.pts for data in first}
        is_steady = 2 * len(stamps - {None}) > len(first) or not first
        if is_steady and self._format in _UNINDEXED:
            times = (data.dts for data in itertools.chain(first, packets) if data.dts is not None)
            is_steady = all(a <= b for a, b in itertools.pairwise(times))
        if self.shown is not None:  # Looking has lost the decoder its place.
            self._start_decoding(self._reopen())
        return is_steady

    def _seek(self, seconds: float) -> bool:
        track = self._track
        try:
            self._container.seek(int(seconds / track.time_base) + track.start, stream=track.stream)
        except decoding.import_av().FFmpegError:
            return False
        return True

    def _jump(self, seconds: float) -> None:
        # A container with no index may land past the target, so back off until it does not.
        margin = _MARGIN_SECONDS if self._format in _UNINDEXED else 0.0
        while margin < seconds and self._seek(seconds - margin):
            self._start_decoding(self._track, from_key_frame=True)
            if self.shown is not None and self.shown.seconds <= seconds + TIME_SLACK:
                return
            margin = 4 * margin or _MARGIN_SECONDS
        self._start_decoding(self._reopen())

    def _start_decoding(self, track: Track, from_key_frame: bool = False) -> None:
        self.decoder.clock.restart()
        packets = itertools.chain(track.packets(from_key_frame=from_key_frame), [None])
        self._frames = (x for data in packets for x in self.decoder.decode(Packet(data, track)))
        self.upcoming = next(self._frames, None)
        self.step()


def _end_of_packets(track: Track) -> float | None:
    ends = (
        float(track.seconds(ticks) + track.length(data.duration))
        for data in track.packets()
        if (ticks := data.dts if data.pts is None else data.pts) is not None and not data.is_discard
    )
    return max(ends, default=None)


def _container_format(header: bytes, file_name: str = "") -> str | None:
    """FFmpeg's name for the video container that starts with `header`, if it is one of ours."""
    if header.startswith(b"\xff\xd8\xff") and file_name.lower().endswith(MJPEG_SUFFIXES):
        return "mjpeg"
    # A capture may start inside a packet, with what looks like a bare stream.
    others = {"mpegts": b""} if _is_transport_stream(header) else _BARE_STREAMS
    starts = (_CONTAINERS | others).items()
    return next((name for name, start in starts if re.match(start, header, re.DOTALL)), None)


def _is_transport_stream(header: bytes) -> bool:
    """Each packet opens with a sync byte, "G". A capture may start inside one."""
    if _IMAGE_START.match(header) or header.count(b"G") > 64:
        return False
    return any(header[start::size][:4] == b"GGGG" for size in (188, 192) for start in range(size))

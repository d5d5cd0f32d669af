"""FFmpeg, through PyAV: which frame of a video is on display at a given time."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.media.images import ImageError
from keras_janus.media.video.track import MARGIN_SECONDS, UNINDEXED, Track

VideoSource = str | os.PathLike[str] | bytes | bytearray | memoryview

# Matroska rounds timestamps to the millisecond.
TIME_SLACK = 1e-3
# A seek restarts at a key frame, which over a shorter gap may lie behind where we already are.
_SEEK_GAP_SECONDS = 5.0


class VideoError(ImageError):
    """An input that is not a usable video."""


@contextmanager
def open_video(source: VideoSource, max_pixels: int) -> Iterator["Decoder"]:
    """Opens a path or encoded bytes. Whatever goes wrong in reading them becomes a `VideoError`."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise VideoError(
            f"A video must be a path or encoded bytes. Received: {type(source).__name__}"
        )
    name = (
        os.fspath(source)
        if isinstance(source, str | os.PathLike)
        else f"the {len(source)} bytes given"
    )
    try:
        with (
            Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source)
        ) as file:
            decoder = Decoder(Track(file, name, max_pixels))
            try:
                yield decoder
            finally:
                decoder.close()
    except Exception as error:  # PyAV has a class for each of FFmpeg's error codes.
        cause = getattr(error, "strerror", None) or error
        raise VideoError(f"Cannot read {name}: {cause}") from error


def display_matrix(frame: Any) -> np.ndarray:
    """Read it once a video: side data ties its frame into a cycle that only the collector frees."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(3) if data is None else np.frombuffer(bytes(data), np.int32)


def picture(frame: Any, aspect: Fraction | None, matrix: np.ndarray) -> np.ndarray:
    """PyAV's `frame` as a player shows it: upright 8-bit RGB with square pixels."""
    pixels = frame.to_ndarray(format="rgb24")
    if aspect and aspect != 1 and 1 / 4 <= aspect <= 4:
        size = (max(round(frame.width * aspect), 1), frame.height)
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    a, b, _, c, d = matrix.ravel()[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class Decoder:
    """Moves forward through a video, holding two frames. Times count from its start.

    `shown` is the frame on display and `upcoming` the one after it, or None at the end.
    """

    def __init__(self, track: Track) -> None:
        self.track = track
        self._matrix: np.ndarray | None = None
        self._frames: Iterator[Any] | None = None
        self._delay: int | None = None
        self.pixel_budget = float("inf")
        self.shown: Any = None
        self.upcoming: Any = None

    def close(self) -> None:
        self._frames = None
        self.track.close()

    def advance(self, seconds: float) -> None:
        """Makes `shown` the frame on display at `seconds`, or the nearest one."""
        if self._frames is None:
            self.track.reopen()
            self._start_decoding()
        far = (
            self.upcoming is not None and seconds - self.time_of(self.upcoming) > _SEEK_GAP_SECONDS
        )
        if far and self.track.steady is not False:
            self._jump(seconds)
        if self.shown is None:
            raise ValueError("it has no frames")
        while self.upcoming is not None and self.time_of(self.upcoming) <= seconds + TIME_SLACK:
            self.step()

    def step(self) -> None:
        """Moves on by one frame."""
        self.shown, self.upcoming = self.upcoming, next(self._frames or iter(()), None)

    def time_of(self, frame: Any) -> float:
        return self.track.seconds(frame.pts)

    def end_of(self, frame: Any) -> float:
        return self.track.seconds(frame.pts + (frame.duration or self.track.usual_duration))

    def pixels(self) -> np.ndarray:
        if self._matrix is None:
            self._matrix = display_matrix(self.shown)
        return picture(self.shown, self.track.stream.sample_aspect_ratio, self._matrix)

    def _jump(self, seconds: float) -> None:
        # A container with no index may land past the target, so back off until it does not.
        margin = MARGIN_SECONDS if self.track.format in UNINDEXED else 0.0
        while (
            self.track.has_steady_clock() and margin < seconds and self.track.seek(seconds - margin)
        ):
            self._start_decoding(wait_for_key_frame=True)
            if self.shown is not None and self.time_of(self.shown) <= seconds + TIME_SLACK:
                return
            margin = 4 * margin or MARGIN_SECONDS
        self.track.reopen()
        self._start_decoding()

    def _frames_of(self, packet: Any) -> list[Any]:
        import av

        try:
            return packet.decode()
        except av.FFmpegError as error:
            # Each codec has its own code for bad data. These two are our limit, and the machine's.
            if error.errno in (errno.EINVAL, errno.ENOMEM) and self.shown is None:
                raise
            self.track.warn_of_damage()
            return []

    def _start_decoding(self, wait_for_key_frame: bool = False) -> None:
        self._frames = self._decode(wait_for_key_frame)
        self.upcoming = next(self._frames, None)
        self.step()

    def _decode(self, waiting: bool) -> Iterator[Any]:
        expected, last = self.track.stream.start_time or 0, None
        for packet in self.track.packets():
            waiting = waiting and not packet.is_keyframe
            for frame in () if waiting else self._frames_of(packet):
                self.track.check_size(frame)
                self.pixel_budget -= frame.width * frame.height
                if self.pixel_budget < 0:
                    raise ValueError("its key frames are too far apart: send a shorter video")
                if self._delay is None:
                    self._delay = 0 if frame.dts is None else frame.dts - expected
                # AVI stores no display times. They trail the decoding times by a fixed delay.
                if self.track.format == "avi" or frame.pts is None:
                    frame.pts = expected if frame.dts is None else frame.dts - self._delay
                if last is not None and frame.pts <= last:  # The clock restarted, or stands still.
                    frame.pts = expected
                last = frame.pts
                expected = last + (frame.duration or self.track.usual_duration)
                yield frame

"""FFmpeg, through PyAV: which frame of a video is on display at a given time."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from keras_janus.media.images import ImageError

VideoSource = str | os.PathLike[str] | bytes | bytearray | memoryview

HEADER_BYTES = 1024
# Matroska rounds timestamps to the millisecond.
TIME_SLACK = 1e-3
# A seek restarts at a key frame, which over a shorter gap may lie behind where we already are.
_SEEK_GAP_SECONDS = 5.0
# How far short of its target a seek aims where it cannot be exact.
_MARGIN_SECONDS = 2.0
# MP4's container also holds photos (HEIF, AVIF, Canon raw) and music.
_NOT_VIDEO_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avif", b"avis", b"crx", b"M4A", b"M4B")
_SIGNATURES = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"\x00\x00\x01\xba": "mpeg",
    b"\x30\x26\xb2\x75\x8e\x66\xcf\x11": "asf",
    b"FLV\x01": "flv",
}


class VideoError(ImageError):
    """An input that is not a usable video."""


def container_format(header: bytes) -> str | None:
    """FFmpeg's name for the video container that starts with `header`, if it is one of ours."""
    if header[4:8] == b"ftyp":
        return None if header[8:12].startswith(_NOT_VIDEO_BRANDS) else "mov"
    if header[:1] == b"\0" and header[4:8] in (b"moov", b"mdat", b"wide", b"free"):
        return "mov"
    if header[:4] == b"RIFF" and header[8:12] == b"AVI ":
        return "avi"
    # A transport stream has a sync byte, "G", at the head of each packet.
    if b"GGGG" in (header[::188][:4], header[4::192][:4]) and not header.startswith(b"GIF8"):
        return "mpegts"
    return next((name for start, name in _SIGNATURES.items() if header.startswith(start)), None)


@contextmanager
def open_video(source: VideoSource, max_pixels: int) -> Iterator["Decoder"]:
    """Opens a path or encoded bytes. Whatever goes wrong in reading them becomes a `VideoError`."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise VideoError(
            f"A video must be a path or encoded bytes. Received: {type(source).__name__}"
        )
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    try:
        with (
            Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source)
        ) as file:
            decoder = Decoder(file, max_pixels)
            try:
                yield decoder
            finally:
                decoder.close()
    except Exception as error:  # PyAV has a class for each of FFmpeg's error codes.
        if not isinstance(source, str | os.PathLike):
            name = f"the {len(source)} bytes given"
        cause = getattr(error, "strerror", None) or error
        raise VideoError(f"Cannot read {name}: {cause}") from error


class Decoder:
    """Moves forward through a video, holding two frames. Times count from its start.

    `shown` is the frame on display and `upcoming` the one after it, or None at the end.
    """

    def __init__(self, file: BinaryIO, max_pixels: int) -> None:
        header = file.read(HEADER_BYTES)
        self._format = container_format(header)
        if self._format is None:
            raise ValueError("it is not a video in a known format" if header else "it is empty")
        self._file, self._max_pixels = file, max_pixels
        self._size = file.seek(0, os.SEEK_END)
        self._container: Any = None
        self._matrix: np.ndarray | None = None
        self._frames: Iterator[Any] | None = None
        self._delay: int | None = None
        self.pixel_budget = float("inf")
        self.shown: Any = None
        self.upcoming: Any = None

    def close(self) -> None:
        self._frames = None
        if self._container is not None:
            self._container.close()

    def duration(self) -> float:
        """The length of the picture track, in seconds.

        It is read from the last packets: a header may state none, or the sound's.
        """
        self._reopen()
        end = None
        tail = (self._container.duration or 0) / 1e6 - _MARGIN_SECONDS
        if tail > 0 and self._seek(tail):
            end = self._end_of_packets()
        if end is None:
            self._reopen()
            end = self._end_of_packets()
        if end is None:
            raise ValueError("it has no frames")
        return end

    def decoding_bytes(self) -> int:
        """About the most memory that decoding takes, for frames of the size that is stated."""
        self._reopen()
        return 64 * self._stream.codec_context.width * self._stream.codec_context.height

    def advance(self, seconds: float) -> None:
        """Makes `shown` the frame on display at `seconds`, or the nearest one."""
        if self._frames is None:
            self._reopen()
            self._start_decoding()
        if self.upcoming is not None and seconds - self.time_of(self.upcoming) > _SEEK_GAP_SECONDS:
            self._jump(seconds)
        if self.shown is None:
            raise ValueError("it has no frames")
        while self.upcoming is not None and self.time_of(self.upcoming) <= seconds + TIME_SLACK:
            self.step()

    def step(self) -> None:
        """Moves on by one frame."""
        self.shown, self.upcoming = self.upcoming, next(self._frames or iter(()), None)

    def time_of(self, frame: Any) -> float:
        return self._seconds(frame.pts)

    def end_of(self, frame: Any) -> float:
        return self._seconds(frame.pts + (frame.duration or self._usual_duration))

    def pixels(self) -> np.ndarray:
        """`shown` as a player shows it: upright 8-bit RGB with square pixels."""
        pixels = self.shown.to_ndarray(format="rgb24")
        aspect = self._stream.sample_aspect_ratio
        if aspect and aspect != 1 and 1 / 4 <= aspect <= 4:
            size = (max(round(self.shown.width * aspect), 1), self.shown.height)
            pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
        if self._matrix is None:
            # Read once: side data ties its frame into a cycle that only the collector frees.
            data = self.shown.side_data.get("DISPLAYMATRIX")
            self._matrix = np.eye(3) if data is None else np.frombuffer(bytes(data), np.int32)
        a, b, _, c, d = self._matrix.ravel()[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

    def _reopen(self) -> None:
        try:
            import av
        except ImportError as error:
            raise ImportError("video needs the av package, PyAV (the `video` extra)") from error
        self.close()
        self._file.seek(0)
        # FFmpeg counts its padding against the limit, so the exact check is ours.
        limit = {"max_pixels": str(min(2 * self._max_pixels + 2**16, 2**31 - 1))}
        # FFmpeg gets an open file, a demuxer of our choice and no protocols. So no playlist or
        # reference in the data can make it open anything else.
        self._container = av.open(
            self._file,
            "r",
            format=self._format,
            options=limit,
            container_options={"protocol_whitelist": "none"},
            metadata_errors="replace",
        )
        cover = av.stream.Disposition.attached_pic
        tracks = [s for s in self._container.streams.video if not s.disposition & cover]
        if not tracks or tracks[0].codec_context is None:
            raise ValueError("it has no video track that FFmpeg can decode")
        self._stream = stream = tracks[0]
        self._check_size(stream.codec_context)
        stream.codec_context.options = limit
        stream.thread_type = "AUTO"
        index = stream.index_entries
        if len(index) and (last := index[len(index) - 1]).pos + last.size > self._size:
            raise ValueError("it is truncated")
        self._usual_duration = round(1 / ((stream.guessed_rate or 25) * stream.time_base))

    def _check_size(self, picture: Any) -> None:
        if picture.width * picture.height > self._max_pixels:
            raise ValueError(
                f"its frames of {picture.width} x {picture.height} pixels are past the limit of "
                f"{self._max_pixels:,}"
            )

    def _seconds(self, ticks: int) -> float:
        return float((ticks - (self._stream.start_time or 0)) * self._stream.time_base)

    def _seek(self, seconds: float) -> bool:
        import av

        ticks = int(seconds / self._stream.time_base) + (self._stream.start_time or 0)
        try:
            self._container.seek(ticks, stream=self._stream)
        except av.FFmpegError:
            return False
        return True

    def _jump(self, seconds: float) -> None:
        # A container with no index may land past the target, so back off until it does not.
        margin = _MARGIN_SECONDS if self._format in ("mpeg", "mpegts") else 0.0
        while margin < seconds and self._seek(seconds - margin):
            self._start_decoding(wait_for_key_frame=True)
            if self.shown is not None and self.time_of(self.shown) <= seconds + TIME_SLACK:
                return
            margin = 4 * margin or _MARGIN_SECONDS
        self._reopen()
        self._start_decoding()

    def _end_of_packets(self) -> float | None:
        ends = (
            ticks + (packet.duration or self._usual_duration)
            for packet in self._container.demux(self._stream)
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None
            and not packet.is_discard
        )
        end = max(ends, default=None)
        return None if end is None else self._seconds(end)

    def _start_decoding(self, wait_for_key_frame: bool = False) -> None:
        self._frames = self._decode(wait_for_key_frame)
        self.upcoming = next(self._frames, None)
        self.step()

    def _decode(self, waiting: bool) -> Iterator[Any]:
        expected = self._stream.start_time or 0
        for packet in self._container.demux(self._stream):
            waiting = waiting and not packet.is_keyframe
            for frame in () if waiting else packet.decode():
                self._check_size(frame)
                self.pixel_budget -= frame.width * frame.height
                if self.pixel_budget < 0:
                    raise ValueError("its key frames are too far apart: send a shorter video")
                if self._delay is None:
                    self._delay = 0 if frame.dts is None else frame.dts - expected
                # AVI stores no display times. They trail the decoding times by a fixed delay.
                if self._format == "avi" or frame.pts is None:
                    frame.pts = expected if frame.dts is None else frame.dts - self._delay
                expected = frame.pts + (frame.duration or self._usual_duration)
                yield frame

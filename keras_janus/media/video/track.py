"""FFmpeg's demuxer, through PyAV: the packets and the clock of a video's picture track."""

import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from keras_janus.media.video.containers import HEADER_BYTES, container_format
from keras_janus.media.video.ffmpeg import open_container

logger = logging.getLogger("keras_janus")

# How far short of its target a seek aims where it cannot be exact.
MARGIN_SECONDS = 2.0
# These have no index, and get joined end to end with `cat`, so their clocks may restart anywhere.
UNINDEXED = ("mpeg", "mpegts")
_PROBED_PACKETS = 32
_MAX_BAD_READS = 100


class Track:
    """`steady` is None until `has_steady_clock` has looked. Times count from the track's start."""

    def __init__(self, file: BinaryIO, name: str, max_pixels: int) -> None:
        header = file.read(HEADER_BYTES)
        self.format = container_format(header)
        if self.format is None:
            raise ValueError("it is not a video in a known format" if header else "it is empty")
        self._file, self._name, self._max_pixels = file, name, max_pixels
        self._size = file.seek(0, os.SEEK_END)
        self._container: Any = None
        self._damaged = False
        self.steady: bool | None = None

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    def duration(self) -> float:
        """The length of the picture track, in seconds.

        It is read from the last packets: a header may state none, or the sound's.
        """
        if not self.has_steady_clock():
            self.reopen()
            ticks = sum(p.duration or self.usual_duration for p in self.packets() if p.size)
            return float(ticks * self.stream.time_base)
        self.reopen()
        end = None
        tail = (self._container.duration or 0) / 1e6 - MARGIN_SECONDS
        if tail > 0 and self.seek(tail):
            end = self._end_of_packets()
        if end is None:
            self.reopen()
            end = self._end_of_packets()
        if end is None:
            raise ValueError("it has no frames")
        return end

    def decoding_bytes(self) -> int:
        """About the most memory that decoding takes, for frames of the size that is stated."""
        self.reopen()
        picture = self.stream.codec_context
        bits = picture.format.padded_bits_per_pixel if picture.format else 48
        # Up to 16 reference frames, one for each thread, and the conversion to RGB.
        frames = 18 + min((os.cpu_count() or 1) + 1, 16)
        pixels = picture.width * picture.height or self._max_pixels
        return (frames * bits // 8 + 24) * pixels + 2**24

    def reopen(self) -> None:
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
        self._container = open_container(
            self._file,
            format=self.format,
            options=limit,
            container_options={"protocol_whitelist": "none"},
        )
        cover = av.stream.Disposition.attached_pic
        tracks = [s for s in self._container.streams.video if not s.disposition & cover]
        if not tracks or tracks[0].codec_context is None:
            raise ValueError("it has no video track that FFmpeg can decode")
        self.stream = stream = tracks[0]
        self.check_size(stream.codec_context)
        stream.codec_context.options = limit
        stream.codec_context.thread_type = "AUTO"
        index = stream.index_entries
        if len(index) and (last := index[len(index) - 1]).pos + last.size > self._size:
            raise ValueError("it is truncated")
        self.usual_duration = round(1 / ((stream.guessed_rate or 25) * stream.time_base))

    def check_size(self, picture: Any) -> None:
        if picture.width * picture.height > self._max_pixels:
            raise ValueError(
                f"its frames of {picture.width} x {picture.height} pixels are past the limit of "
                f"{self._max_pixels:,}"
            )

    def seconds(self, ticks: int) -> float:
        return float((ticks - (self.stream.start_time or 0)) * self.stream.time_base)

    def seek(self, seconds: float) -> bool:
        import av

        ticks = int(seconds / self.stream.time_base) + (self.stream.start_time or 0)
        try:
            self._container.seek(ticks, stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def has_steady_clock(self) -> bool:
        """Whether timestamps rise through the file, and so give its length and allow seeks."""
        if self.steady is None:
            self.reopen()
            packets = (packet for packet in self.packets() if packet.size)
            first = list(itertools.islice(packets, _PROBED_PACKETS))
            stamps = {packet.dts if packet.pts is None else packet.pts for packet in first}
            self.steady = 2 * len(stamps - {None}) > len(first) or not first
            if self.steady and self.format in UNINDEXED:
                times = (p.dts for p in itertools.chain(first, packets) if p.dts is not None)
                self.steady = all(a <= b for a, b in itertools.pairwise(times))
        return self.steady

    def packets(self) -> Iterator[Any]:
        import av

        for _ in range(_MAX_BAD_READS):
            try:
                yield from self._container.demux(self.stream)
                return
            except av.InvalidDataError:
                self.warn_of_damage()
        raise ValueError(f"it is damaged in over {_MAX_BAD_READS} places")

    def warn_of_damage(self) -> None:
        if not self._damaged:
            logger.warning("Damaged frames are skipped in %s", self._name)
        self._damaged = True

    def _end_of_packets(self) -> float | None:
        ends = (
            ticks + (packet.duration or self.usual_duration)
            for packet in self.packets()
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None
            and not packet.is_discard
        )
        end = max(ends, default=None)
        return None if end is None else self.seconds(end)

"""Clips and frames from a video, in memory that does not grow with its length.

Frames are chosen by their timestamps, so a variable frame rate needs no special care.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_janus.core.checks import positive_integer, positive_number
from keras_janus.media.images import MAX_PIXELS
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video.containers import HEADER_BYTES, container_format
from keras_janus.media.video.decoder import TIME_SLACK, VideoSource, open_video

# VideoMAE's Kinetics models saw every fourth frame of video at 30 frames a second.
CLIP_FPS = 7.5
# A few bytes can encode hours of decoding. This allows some 1,200 4K frames for each clip.
MAX_DECODED_PIXELS = 10**10


def is_video(source: VideoSource) -> bool:
    """Whether a file, or encoded bytes, start as a video does. Animated images do not count."""
    if isinstance(source, bytes | bytearray | memoryview):
        return container_format(bytes(source[:HEADER_BYTES])) is not None
    try:
        if not Path(source).is_file():
            return False
        with Path(source).open("rb") as file:
            return is_video(file.read(HEADER_BYTES))
    except OSError:
        return False


def read_clips(
    source: VideoSource,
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
            times = _clip_times(video.track.duration(), num_frames, num_clips, clip_fps)
            if not isinstance(source, str | os.PathLike):
                video.pixel_budget = MAX_DECODED_PIXELS * len(times)
            # Clips may overlap, so one pass in time order fills them all.
            unfinished: dict[int, list[np.ndarray]] = defaultdict(list)
            resized = None
            for position in times.argsort(axis=None, kind="stable"):
                video.advance(times.flat[position])
                if video.shown is not resized:
                    resized, pixels = video.shown, preprocessing.pixels(video.pixels())
                clip = position // num_frames
                unfinished[clip].append(pixels)
                if len(unfinished[clip]) == num_frames:
                    yield np.stack(unfinished.pop(clip))

    return clips()


def read_frames(
    source: VideoSource, fps: float | None = None, *, max_pixels: int = MAX_PIXELS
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
                yield video.time_of(video.shown), video.pixels()
                if video.upcoming is None:
                    return
                if fps is None:
                    video.step()
                    continue
                tick = math.ceil((video.time_of(video.upcoming) - TIME_SLACK) * fps) / fps
                video.step()
                video.advance(tick)
                if video.upcoming is None and tick + TIME_SLACK >= video.end_of(video.shown):
                    return

    return frames()


def _clip_times(duration: float, num_frames: int, num_clips: int, clip_fps: float) -> np.ndarray:
    span = min(num_frames / clip_fps, duration)
    spare = duration - span
    several = num_clips > 1 and spare > TIME_SLACK
    starts = np.linspace(0, spare, num_clips) if several else np.array([spare / 2])
    return starts[:, None] + (np.arange(num_frames) + 0.5) * span / num_frames

"""A stream's frames, and choosing among them by their times."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import CLIP_FPS
from keras_janus.media.video.decoder import TIME_SLACK


@dataclass
class TimedFrame:
    """One frame, or one clip that ends at `seconds`.

    Attributes:
        load: Gives the pixels. A frame that is dropped is never converted to RGB.
        live: Whether a newer frame may take its place.
        arrived: When it reached this process, by `time.monotonic`.
        dropped: How many frames were dropped just before it.
        untimed: Whether `seconds` only says when it was read, and nothing of when it was taken.
    """

    seconds: float
    load: Callable[[], Any]
    live: bool = False
    arrived: float = field(default_factory=time.monotonic)
    dropped: int = 0
    untimed: bool = False

    def replaces(self, oldest: "TimedFrame") -> bool:
        return True


def held(pixels: object) -> Callable[[], Any]:
    return lambda: pixels


def thinned(frames: Iterable[TimedFrame], fps: float | None) -> Iterator[TimedFrame]:
    """The first frame of each 1/fps seconds."""
    last, dropped = -math.inf, 0
    for frame in frames:
        dropped += frame.dropped
        if fps is None or frame.untimed or _tick(frame, fps) > last:
            yield replace(frame, dropped=dropped)
            last, dropped = _tick(frame, fps or 1), 0


def windows(
    frames: Iterable[TimedFrame], preprocessing: Preprocessing, length: int
) -> Iterator[TimedFrame]:
    """Clips of the last `length` frames, resized, which are `CLIP_FPS` a second unless untimed.

    A slower source has its frames repeated, and a gap longer than a clip starts a new one. A
    source that ends before its first clip is full gives what it has, stretched to that length.
    """
    window: deque[np.ndarray] = deque(maxlen=length)
    last, dropped, filled = None, 0, False
    for frame in thinned(frames, CLIP_FPS):
        missed = 0
        if last and not frame.untimed:
            missed = _tick(frame, CLIP_FPS) - _tick(last, CLIP_FPS) - 1
        if missed >= length and len(window) == length:
            window.clear()
        elif missed:
            window.extend([window[-1]] * min(missed, length))
        window.append(preprocessing.pixels(frame.load()))
        last, dropped = frame, dropped + frame.dropped
        if len(window) == length:
            yield replace(frame, load=partial(np.stack, tuple(window)), dropped=dropped)
            dropped, filled = 0, True
    if last and not filled:
        chosen = (2 * np.arange(length) + 1) * len(window) // (2 * length)
        yield replace(last, load=held(np.stack(window)[chosen]), dropped=dropped)


def _tick(frame: TimedFrame, fps: float) -> int:
    return math.floor((frame.seconds + TIME_SLACK) * fps)

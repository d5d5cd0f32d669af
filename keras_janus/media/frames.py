"""A stream's frames: reading them ahead, and choosing among them by their times."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from keras_janus.media.decoding import TIME_SLACK, Packet
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import CLIP_FPS, evenly

_POLL_SECONDS = 0.1
# A thread that waits on a silent source cannot be interrupted, and is left to its own timeout.
_RELEASE_SECONDS = 1.0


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
        stretched = np.stack(window)[evenly(length, len(window))]
        yield replace(last, load=held(stretched), dropped=dropped)


def _tick(frame: TimedFrame, fps: float) -> int:
    return math.floor((frame.seconds + TIME_SLACK) * fps)


Item = TypeVar("Item", TimedFrame, Packet)


def read_ahead(
    items: Generator[Item, None, None], stop: threading.Event, idle: Item | None = None
) -> Generator[Item, None, None]:
    """Reads `items` on a thread of its own, so that a slow consumer builds no backlog.

    It yields what `items` yields, and then raises what that raised. An item that is not live
    waits for the one before it to be taken. A live one never waits, and may replace all that are
    waiting. Setting `stop` closes `items`, and leaving early sets it. While none comes, `idle` is
    yielded ten times a second.
    """
    queue: _Queue[Item] = _Queue(stop)
    thread = threading.Thread(
        target=queue.fill, args=[items], name="keras-janus-source", daemon=True
    )
    try:
        thread.start()
        yield from iter(partial(queue.take, idle), None)
    except BaseException:
        stop.set()
        raise
    finally:
        # The collector may close this generator on any thread.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_RELEASE_SECONDS)
    if queue.errors:
        raise queue.errors.pop()


class _Queue(Generic[Item]):
    def __init__(self, stop: threading.Event) -> None:
        self.errors: list[BaseException] = []
        self._waiting: deque[Item] = deque()
        self._stop, self._changed, self._ended = stop, threading.Condition(), False

    def fill(self, items: Generator[Item, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    self._offer(item)
                    if self._stop.is_set():
                        break
        except BaseException as error:
            self.errors.append(error)
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def take(self, idle: Item | None) -> Item | None:
        waiting = self._waiting
        with self._changed:
            while not (waiting or self._ended or self._stop.is_set()):
                if not self._changed.wait(_POLL_SECONDS) and idle and not waiting:
                    return idle
            self._changed.notify_all()
            return waiting.popleft() if waiting and not self._stop.is_set() else None

    def _offer(self, item: Item) -> None:
        waiting = self._waiting
        with self._changed:
            if item.live and waiting and item.replaces(waiting[0]):
                item.dropped += sum(1 + old.dropped for old in waiting)
                waiting.clear()
            waiting.append(item)
            self._changed.notify_all()
            while waiting and not item.live and not self._stop.is_set():
                self._changed.wait(_POLL_SECONDS)

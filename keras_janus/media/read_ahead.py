"""Reading a source on a thread of its own, so that a slow reader of frames builds no backlog."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Protocol, Self, TypeVar

_POLL_SECONDS = 0.1
# A thread that waits on a silent source cannot be interrupted, and is left to its own timeout.
_RELEASE_SECONDS = 1.0


class Item(Protocol):
    """`dropped` counts the items that were dropped just before this one."""

    live: bool
    dropped: int

    def replaces(self, oldest: Self) -> bool: ...


T = TypeVar("T", bound=Item)


def read_ahead(
    produce: Callable[[threading.Event], Generator[T, None, None]],
    cancelled: threading.Event | None = None,
) -> Generator[T, None, None]:
    """Yields what `produce` yields, and then raises what it raised.

    An item that is not live waits for the one before it to be taken. A live one never waits, and
    may replace all that are waiting. The event that `produce` gets is set when nobody reads on.
    """
    waiting: deque[T] = deque()
    errors: list[BaseException] = []
    changed, stop, ended = threading.Condition(), threading.Event(), threading.Event()

    def offer(item: T) -> None:
        with changed:
            if item.live and waiting and item.replaces(waiting[0]):
                item.dropped += sum(1 + old.dropped for old in waiting)
                waiting.clear()
            waiting.append(item)
            changed.notify_all()
            changed.wait_for(lambda: item.live or not waiting or stop.is_set())

    def run() -> None:
        try:
            with closing(produce(stop)) as items:
                for item in items:
                    offer(item)
                    if stop.is_set():
                        break
        except BaseException as error:
            errors.append(error)
        with changed:
            ended.set()
            changed.notify_all()

    thread = threading.Thread(target=run, name="keras-janus-source", daemon=True)
    thread.start()
    try:
        while not (cancelled and cancelled.is_set()):
            with changed:
                if not changed.wait_for(lambda: waiting or ended.is_set(), _POLL_SECONDS):
                    continue
                if not waiting:
                    break
                item = waiting.popleft()
                changed.notify_all()
            yield item
        if errors:
            raise errors.pop()
    finally:
        with changed:
            stop.set()
            changed.notify_all()
        if thread is not threading.current_thread():  # The collector may run on any thread.
            thread.join(_RELEASE_SECONDS)

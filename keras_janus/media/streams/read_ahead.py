"""Reading a source on a thread of its own, so that a slow reader of frames builds no backlog."""

import threading
from collections import deque
from collections.abc import Generator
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
    items: Generator[T, None, None], stop: threading.Event, idle: T | None = None
) -> Generator[T, None, None]:
    """Yields what `items` yields, and then raises what it raised.

    An item that is not live waits for the one before it to be taken. A live one never waits, and
    may replace all that are waiting. Setting `stop` closes `items`, and leaving early sets it.
    While none comes, `idle` is yielded ten times a second.
    """
    waiting: deque[T] = deque()
    errors: list[BaseException] = []
    changed, ended = threading.Condition(), threading.Event()

    def offer(item: T) -> None:
        with changed:
            if item.live and waiting and item.replaces(waiting[0]):
                item.dropped += sum(1 + old.dropped for old in waiting)
                waiting.clear()
            waiting.append(item)
            changed.notify_all()
            while waiting and not item.live and not stop.is_set():
                changed.wait(_POLL_SECONDS)

    def run() -> None:
        try:
            with closing(items):
                for item in items:
                    offer(item)
                    if stop.is_set():
                        break
        except BaseException as error:
            errors.append(error)
        with changed:
            ended.set()
            changed.notify_all()

    def take() -> T | None:
        with changed:
            while not (waiting or ended.is_set() or stop.is_set()):
                if not changed.wait(_POLL_SECONDS) and idle and not waiting:
                    return idle
            changed.notify_all()
            return waiting.popleft() if waiting and not stop.is_set() else None

    thread = threading.Thread(target=run, name="keras-janus-source", daemon=True)
    try:
        thread.start()
        yield from iter(take, None)
    except BaseException:
        stop.set()
        raise
    finally:
        # The collector may close this generator on any thread.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_RELEASE_SECONDS)
    if errors:
        raise errors.pop()

"""Several copies of an engine, each working on its own image."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import LifoQueue
from typing import TypeVar

from keras_janus.core.terminal import track
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime.engine import Engine

T = TypeVar("T")
Item = TypeVar("Item")

# Items under way for each worker. A second pass takes as long as twenty first ones, and the
# other workers need something to do meanwhile.
AHEAD = 32
_MOST_ENGINES = 4  # Each holds its own copy of the weights.
_WORKER = "keras-janus-worker"


class WorkerPool:
    """One image on each core gives more images a second than all cores on one.

    In place of an engine it takes what loads one, which is called once all others are busy.
    """

    def __init__(self, *engines: Engine | Callable[[], Engine]) -> None:
        self.engines = [engine for engine in engines if isinstance(engine, Engine)]
        self._workers, self._idle = len(engines), LifoQueue[Engine | Callable[[], Engine]]()
        for engine in reversed(engines):
            self._idle.put(engine)
        self._executors: set[ThreadPoolExecutor] = set()
        self._closed = False

    @classmethod
    def sharing(cls, threads: int | None, load: Callable[[int], Engine]) -> "WorkerPool":
        """Divides `threads` between engines. `load` takes one's share."""
        total = resolve_threads(threads)
        count = min(total, _MOST_ENGINES)
        return cls(*(load(total // count) for _ in range(count)))

    @contextmanager
    def borrowed(self) -> Iterator[Engine]:
        engine = self._idle.get()
        try:
            if not isinstance(engine, Engine):
                engine = engine()
            yield engine
        finally:
            self._idle.put(engine)

    def map(
        self, work: Callable[[Item], T], items: Sequence[Item], description: str = ""
    ) -> list[T]:
        """The results of `work`, which borrows an engine, in the items' order."""
        return list(self.each(work, items, description))

    def each(
        self, work: Callable[[Item], T], items: Sequence[Item], description: str
    ) -> Iterator[T]:
        """As `map`, with each result as soon as it and all before it are there."""
        if self._workers == 1:
            yield from map(work, track(items, description))
            return
        with closing(self.stream(work, items)) as results:
            yield from (next(results) for _ in track(items, description))

    def stream(self, work: Callable[[Item], T], items: Iterable[Item]) -> Generator[T, None, None]:
        """As `each`, for any iterable. That is read in the caller's thread, a little ahead."""
        executor, under_way = ThreadPoolExecutor(self._workers, _WORKER), deque[Future[T]]()
        self._executors.add(executor)
        futures = _submitted(executor, work, items)
        try:
            self._check_open()
            while True:
                under_way += itertools.islice(futures, AHEAD * self._workers - len(under_way))
                self._check_open()
                if not under_way:
                    return
                yield under_way.popleft().result()
        except Exception:
            self._check_open()  # `close` cancels what has not started.
            raise
        finally:
            self._stop(executor)

    def close(self) -> None:
        """Ends every `stream` with an error, and frees the engines. Any thread may call it."""
        self._closed = True
        for executor in list(self._executors):
            self._stop(executor)
        self.engines.clear()
        if not _in_worker():
            self._idle = LifoQueue()

    def _stop(self, executor: ThreadPoolExecutor) -> None:
        """Drops what has not started, or Ctrl-C would wait for all the rest."""
        executor.shutdown(wait=not _in_worker(), cancel_futures=True)
        self._executors.discard(executor)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This client is closed") from None


def _submitted(
    executor: ThreadPoolExecutor, work: Callable[[Item], T], items: Iterable[Item]
) -> Iterator[Future[T]]:
    """An error of `items`, or of a stopped executor, takes its turn after the answers before it."""
    try:
        yield from (executor.submit(work, item) for item in items)
    except Exception as error:
        future = Future[T]()
        future.set_exception(error)
        yield future


def _in_worker() -> bool:
    """The garbage collector may end an abandoned loop in any thread, and none can await itself."""
    return threading.current_thread().name.startswith(_WORKER)

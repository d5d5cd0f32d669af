"""Several copies of an engine, each working on its own image."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

from keras_janus.core.progress import track
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime.engine import Engine

T = TypeVar("T")
Item = TypeVar("Item")

_MOST_ENGINES = 4  # Each holds its own copy of the weights.


class EnginePool:
    """One image on each core gives more images a second than all cores on one."""

    def __init__(self, *engines: Engine) -> None:
        self.engines, self._idle = engines, SimpleQueue[Engine]()
        for engine in engines:
            self._idle.put(engine)

    @classmethod
    def sharing(cls, threads: int | None, load: Callable[[int], Engine]) -> "EnginePool":
        """Divides `threads` between engines. `load` takes one's share."""
        total = resolve_threads(threads)
        count = min(total, _MOST_ENGINES)
        return cls(*(load(total // count) for _ in range(count)))

    @contextmanager
    def borrowed(self) -> Iterator[Engine]:
        engine = self._idle.get()
        try:
            yield engine
        finally:
            self._idle.put(engine)

    def map(
        self,
        work: Callable[[Item], T],
        items: Sequence[Item],
        description: str = "",
    ) -> list[T]:
        """The results of `work`, which borrows an engine, in the items' order."""
        return list(self.each(work, items, description))

    def each(
        self, work: Callable[[Item], T], items: Sequence[Item], description: str
    ) -> Iterator[T]:
        """As `map`, with each result as soon as it and all before it are there."""
        if len(self.engines) == 1:
            yield from map(work, track(items, description))
            return
        with ThreadPoolExecutor(len(self.engines)) as pool:
            results = pool.map(work, items)
            try:
                yield from (next(results) for _ in track(items, description))
            finally:
                pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for all the rest.

"""Answering many pictures at once, with one single-thread engine for each core."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import BundleError
from keras_janus.core.activations import Activations
from keras_janus.core.heap import trim_heap
from keras_janus.core.threads import single_blas_thread
from keras_janus.edge.device import Device, Link
from keras_janus.edge.result import Result
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.profiler import warm_up
from keras_janus.runtime.registry import open_engine

T = TypeVar("T")
Item = TypeVar("Item")

# Items under way for each worker. A second pass takes as long as twenty first ones, and the
# other workers need something to do meanwhile.
AHEAD = 32


class Crew:
    """Workers for one `map`. They keep `device`'s model, whatever becomes of its client.

    They share one planner and one link. With `borrow`, `device`'s own engine is the first one's.
    """

    def __init__(
        self,
        device: Device,
        link: Link | None,
        workers: int,
        providers: tuple[str, ...],
        deadline_ms: float | None,
        *,
        borrow: bool,
    ) -> None:
        self.model, self._providers, self.deadline_ms = device.model, providers, deadline_ms
        self.has_link, self._loaded = link is not None, device.engine
        self._runtime, self._networks = device.engine.name, set(device.engine.models)
        self._ahead, self._spare = AHEAD * workers, [device.engine] * borrow
        self._engine = _EnginePerThread(self._runtime)
        self._device = Device(self.model, self._engine, device.profile, link)
        self._pool = ThreadPoolExecutor(workers, "keras-janus-worker")
        self._lock, self._closed = threading.Lock(), False

    def answer(self, shot: DecodedImage, started_ms: float) -> Result:
        """For the `work` of `map` to call."""
        return self._device.answer(shot, started_ms, self.deadline_ms)

    def map(self, work: Callable[[Item], T], items: Iterable[Item]) -> Generator[T, None, None]:
        """Yields in order, and closes the crew. `items` is read in the caller's thread."""
        under_way: deque[Future[T]] = deque()
        try:
            self._check_open()
            self._device.connect(strict=False)
            futures = self._submitted(work, items)
            while True:
                under_way += itertools.islice(futures, self._ahead - len(under_way))
                self._check_open()
                if not under_way:
                    return
                try:
                    yield under_way.popleft().result()
                except CancelledError:
                    self._check_open()
                    raise
        finally:
            self.close()

    def close(self) -> None:
        """Drops what has not started, and waits for the rest. An engine ends with its thread."""
        with self._lock:
            self._closed = True
        self._device.close()
        # The garbage collector may end an abandoned loop in any thread, even a worker.
        self._pool.shutdown(wait=self._engine.own is None, cancel_futures=True)
        self._spare.clear()
        trim_heap()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This client is closed")

    def _submitted(self, work: Callable[[Item], T], items: Iterable[Item]) -> Iterator[Future[T]]:
        """An error of `items` takes its turn, after the answers before it."""
        try:
            for item in items:
                with self._lock:
                    self._check_open()
                    future = self._pool.submit(self._run, work, item)
                yield future
        except Exception as error:
            future = Future()
            future.set_exception(error)
            yield future

    def _run(self, work: Callable[[Item], T], item: Item) -> T:
        if self._engine.own is None:
            self._engine.own = self._load()
        with single_blas_thread():
            return work(item)

    def _load(self) -> Engine:
        with self._lock:
            if self._spare:
                return self._spare.pop()
        bundle = self.model.bundle
        try:
            engine = open_engine(bundle, self._runtime, 1, self._providers, only=self._networks)
        except (BundleError, FileNotFoundError):  # The folder has got another model meanwhile.
            return self._loaded
        warm_up(engine, bundle.manifest)
        return engine


class _EnginePerThread(threading.local, Engine):
    own: Engine | None = None

    def __init__(self, name: str) -> None:
        Engine.__init__(self, name, {})

    def run(self, *arguments: Any, **options: Any) -> Activations:
        assert self.own is not None
        return self.own.run(*arguments, **options)

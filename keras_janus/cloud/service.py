"""The server's work, apart from HTTP: admit, decode, queue, compute, and count."""

import asyncio
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

from keras_janus.cloud.catalog import Engines
from keras_janus.cloud.inputs import Decoder
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import ExpiredError, OverloadedError, WireError
from keras_janus.core.geometry import Activations
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import MAX_THREADS

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)


class Finished(NamedTuple):
    """`compute_ms` is decoding and the engine, without the time in the queue."""

    outputs: Activations
    schedule: Schedule
    compute_ms: float


@dataclass(eq=False)
class _Job:
    """A decoded frame. Its `answer` is its outputs, and the milliseconds that its batch took."""

    engines: Engines
    state: Activations
    schedule: Schedule
    expires_ms: float
    answer: asyncio.Future[tuple[Activations, float]] = field(default_factory=asyncio.Future)

    @property
    def shape(self) -> Hashable:
        """Frames of one shape can share a batch."""
        return self.engines, self.state.point, self.state.values.shape, self.schedule

    @property
    def predicted_ms(self) -> float:
        return self.engines.predicted_ms(self.schedule, self.state.point)


def next_batch(waiting: Sequence[_Job], now_ms: float, limit: int) -> list[_Job]:
    """The oldest frame that can still be in time, and as many of its shape as make nobody late.

    Serving strictly in order would, under overload, finish every frame just too late. A frame that
    looks hopeless still runs when no other waits, since the prediction may be wrong.
    A batch is taken to cost the sum of its frames.
    """
    timely = [job for job in waiting if now_ms + job.predicted_ms <= job.expires_ms]
    batch: list[_Job] = []
    ends_ms, latest_ms, passed_ms = now_ms, math.inf, 0.0
    for job in timely or waiting:
        cost_ms = job.predicted_ms
        fits = ends_ms + cost_ms <= min(latest_ms, job.expires_ms)
        if not batch or (job.shape == batch[0].shape and fits):
            batch.append(job)
            ends_ms, latest_ms = ends_ms + cost_ms, min(latest_ms, job.expires_ms)
            if len(batch) == limit:
                break
        else:  # Later frames overtake this one, so they must leave it time to run.
            passed_ms += cost_ms
            latest_ms = min(latest_ms, job.expires_ms - passed_ms)
    return batch


class Service:
    """One queue for every model. A request is admitted while it holds under `max_queue` frames.

    Each frame is a task of the event loop. Threads only decode and compute, so nothing is locked.
    """

    def __init__(self, max_queue: int, max_batch: int) -> None:
        self._max_queue, self._max_batch = max_queue, max_batch
        self._admitted: set[asyncio.Task[Finished]] = set()
        self._waiting: dict[_Job, None] = {}  # A set, oldest first.
        self._running: dict[asyncio.Future[Any], float] = {}  # When each batch should end.
        self._workers = ThreadPoolExecutor(MAX_THREADS, "engine")  # `_dispatch` sets the limit.
        # Decoding has its own threads, so that a bad request is refused without queueing. Slow
        # frames have theirs apart, so that they hold up no device.
        self._decoders = {slow: ThreadPoolExecutor(2, "decode") for slow in (False, True)}
        self._last_workers = 0  # Of the model that was last asked for.
        self.metrics = Metrics(
            lambda: len(self._admitted), lambda: self.queue_ms(self._last_workers)
        )

    async def finish(
        self, engines: Engines, frames: Sequence[Decoder], slow: bool, timeout_ms: float
    ) -> list[Finished]:
        """A request's answers. Cancelling it drops the frames that no engine has yet."""
        if len(self._admitted) >= self._max_queue:
            raise OverloadedError(f"The queue is full: it holds {len(self._admitted)} frames")
        self._last_workers = engines.workers
        expires_ms = now_ms() + (timeout_ms or math.inf)
        tasks = [asyncio.create_task(self._frame(engines, x, slow, expires_ms)) for x in frames]
        self._admitted.update(tasks)
        finished: list[Finished] = []
        try:
            for task in tasks:
                finished.append(await task)
        except ValueError as error:
            if len(tasks) > 1:
                error.args = (f"Frame {len(finished)}, counting from 0: {error}",)
            raise
        finally:
            self._admitted.difference_update(tasks)
            for task in tasks:
                task.cancel()
        return finished

    def queue_ms(self, workers: int) -> float:
        """How long a frame that came now would wait, for a model with so many workers."""
        left = [max(end - now_ms(), 0.0) for end in self._running.values()]
        left += [0.0] * (workers - len(left))
        waiting = sum(job.predicted_ms for job in self._waiting)
        return min(left) + waiting / len(left) if left else 0.0

    async def _frame(
        self, engines: Engines, decode: Decoder, slow: bool, expires_ms: float
    ) -> Finished:
        # By a weak reference, so that a cancelled request's bytes do not stay in that queue.
        decoding = self._decoders[slow].submit(_timed, weakref.proxy(decode))
        (state, schedule), decode_ms = await asyncio.wrap_future(decoding)
        job = _Job(engines, state, schedule, expires_ms)
        self._waiting[job] = None
        try:
            self._dispatch()
            outputs, engine_ms = await job.answer
        finally:
            self._waiting.pop(job, None)
        if not np.isfinite(outputs.values).all():
            raise WireError("The input leads to non-finite logits")
        return Finished(outputs, schedule, decode_ms + engine_ms)

    def _dispatch(self) -> None:
        """Gives each free worker a batch."""
        while ready := self._ready():
            batch = next_batch(ready, now_ms(), self._max_batch)
            if not (engines := batch[0].engines).batches:
                del batch[1:]
            for job in batch:
                del self._waiting[job]
            work = partial(engines.finish, [job.state for job in batch], batch[0].schedule)
            running = asyncio.wrap_future(self._workers.submit(_timed, work))
            running.add_done_callback(partial(self._deliver, batch))
            self._running[running] = now_ms() + len(batch) * batch[0].predicted_ms

    def _ready(self) -> list[_Job]:
        """The frames for which a worker is free. Of those, it refuses any that has expired."""
        ready = []
        for job in self._waiting:
            if job.answer.done():
                continue
            if len(self._running) >= job.engines.workers:
                break  # Or a model with more workers would overtake this one for ever.
            if (late_ms := now_ms() - job.expires_ms) >= 0:
                late = f"The deadline passed in the queue, {late_ms:.0f} ms ago"
                job.answer.set_exception(ExpiredError(late))
            else:
                ready.append(job)
        return ready

    def _deliver(self, batch: list[_Job], ended: asyncio.Future[Any]) -> None:
        del self._running[ended]
        self._dispatch()
        wanted = {row: job.answer for row, job in enumerate(batch) if not job.answer.cancelled()}
        if error := ended.exception():
            for answer in wanted.values():
                answer.set_exception(error)
            return
        self.metrics.batch_size.observe(len(batch))
        self.metrics.frames.labels(batch[0].engines.manifest.model_hash[:16]).inc(len(batch))
        outputs, engine_ms = ended.result()
        for row, answer in wanted.items():
            answer.set_result((outputs[row], engine_ms))


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = now_ms()
    return work(), now_ms() - started


class Metrics(Collector):
    """One server's metrics, in a registry of their own. `labels` go on every sample."""

    def __init__(self, depth: Callable[[], float], delay_ms: Callable[[], float]) -> None:
        self.labels: dict[str, str] = {}
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, registry=registry)
        self.requests = counter("janus_requests", "Inference requests.")
        self.errors = counter("janus_errors", "Refused or failed requests.", ["status"])
        self.frames = counter("janus_frames", "Frames computed.", ["model_hash"])
        self.reloads = counter("janus_reloads", "Reloads ended.", ["outcome"])
        self.latency = histogram("janus_latency_seconds", "Whole body to answer.", buckets=_SECONDS)
        self.batch_size = histogram("janus_batch_size", "Frames a run.", buckets=_BATCH_SIZES)
        gauge("janus_queue_depth", "Frames admitted, not answered.").set_function(depth)
        delay = gauge("janus_queue_seconds", "A new request's predicted wait.")
        delay.set_function(lambda: delay_ms() / 1e3)

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [s._replace(labels=s.labels | self.labels) for s in metric.samples]
            yield metric

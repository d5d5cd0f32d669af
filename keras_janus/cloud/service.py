"""The server's work, apart from HTTP: admit, decode, queue, compute, and count."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from keras_janus.cloud.catalog import Model
from keras_janus.cloud.inputs import Decoded, RequestFrames
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import ExpiredError, OverloadedError, WireError
from keras_janus.core.geometry import Activations
from keras_janus.core.schedule import Schedule


@dataclass(frozen=True)
class Finished:
    """`compute_ms` is decoding and the engine, without the time in the queue."""

    outputs: Activations
    schedule: Schedule
    compute_ms: float


_Answer = Future[Finished]


@dataclass(eq=False)
class _Job:
    """A decoded frame that waits. Those of equal `shape` can share a batch."""

    answer: _Answer
    model: Model
    state: Activations
    schedule: Schedule
    expires_ms: float
    profiled_ms: float
    decode_ms: float

    @property
    def shape(self) -> Hashable:
        return self.model, self.state.point, self.state.values.shape, self.schedule

    @property
    def predicted_ms(self) -> float:
        return self.profiled_ms * self.model.slowdown


def next_batch(waiting: Sequence[_Job], now_ms: float, limit: int) -> list[_Job]:
    """The oldest frame that can still be in time, and as many of its shape as make nobody late.

    Serving strictly in order would, under overload, finish every frame just too late. A frame that
    looks hopeless still runs when no other waits, since the prediction may be wrong.
    A batch is taken to cost the sum of its frames. This reads no clock and takes no lock.
    """
    timely = [job for job in waiting if now_ms + job.predicted_ms <= job.expires_ms]
    candidates = timely or waiting
    batch: list[_Job] = []
    ends_ms, latest_ms, passed_ms = now_ms, math.inf, 0.0
    for job in candidates:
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

    A model whose pool has n engines is served by the first n workers, so none waits for an engine.
    """

    def __init__(self, max_queue: int = 32, max_batch: int = 8) -> None:
        self._max_queue, self._max_batch = max_queue, max_batch
        self._changed = threading.Condition()
        self._admitted = 0
        # The decoders get only a key to this, so that a cancelled request's bytes go at once.
        self._undecoded: dict[_Answer, tuple[Model, Callable[[], Decoded]]] = {}
        self._jobs: dict[_Answer, _Job] = {}
        self._closing = False
        self._threads: list[threading.Thread] = []
        self._busy_until_ms: list[float] = []
        self.metrics = Metrics(lambda: self._admitted, self.queue_ms)
        # Decoding has its own threads, so that a bad request is refused without queueing. Slow
        # frames have theirs apart, so that they hold up no device.
        self._decoders = {slow: ThreadPoolExecutor(2, "decode") for slow in (False, True)}

    def submit(
        self, model: Model, frames: RequestFrames, timeout_ms: float | None = None
    ) -> list[_Answer]:
        """A future for each frame. Cancelling one drops its work, unless the engine has it."""
        answers: list[_Answer] = [Future() for _ in frames.decoders]
        with self._changed:
            if self._closing:
                raise OverloadedError("The server is shutting down")
            if self._admitted >= self._max_queue:
                raise OverloadedError(f"The queue is full: it holds {self._admitted} frames")
            self._start_workers(len(model.pool.engines))
            self._admitted += len(answers)
            for answer, decode in zip(answers, frames.decoders, strict=True):
                self._undecoded[answer] = model, decode
        expires_ms = now_ms() + (timeout_ms or math.inf)
        for answer in answers:
            answer.add_done_callback(self._release)
            self._decoders[frames.slow].submit(self._enqueue, answer, expires_ms)
        return answers

    def queue_ms(self, model: Model | None = None) -> float:
        """How long a frame that came now would wait."""
        with self._changed:
            now, workers = now_ms(), len(model.pool.engines) if model else None
            running = [max(until - now, 0.0) for until in self._busy_until_ms[:workers]] or [0.0]
            waiting = sum(job.predicted_ms for job in self._jobs.values())
            return min(running) + waiting / len(running)

    def close(self) -> None:
        """Finishes what was admitted, and stops."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        for decoders in self._decoders.values():
            decoders.shutdown()

    def _start_workers(self, count: int) -> None:
        for worker in range(len(self._threads), count):
            thread = threading.Thread(target=self._work, args=[worker], name="engine", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._busy_until_ms.append(0.0)

    def _release(self, answer: _Answer) -> None:
        with self._changed:
            self._admitted -= 1
            self._undecoded.pop(answer, None)
            self._jobs.pop(answer, None)
            if self._closing:
                self._changed.notify_all()

    def _enqueue(self, answer: _Answer, expires_ms: float) -> None:
        with self._changed:
            if answer not in self._undecoded:
                return
            model, decode = self._undecoded.pop(answer)
        started = now_ms()
        try:
            state, schedule = decode()
            profiled_ms = model.predicted_ms(schedule, state.point)
        except Exception as error:  # Whoever waits on the future reports it.
            _refuse(answer, error)
            return
        job = _Job(answer, model, state, schedule, expires_ms, profiled_ms, now_ms() - started)
        with self._changed:
            if not answer.cancelled():
                self._jobs[answer] = job
                self._changed.notify_all()

    def _work(self, worker: int) -> None:
        while self._take_turn(worker):
            pass

    def _take_turn(self, worker: int) -> bool:
        with self._changed:
            self._busy_until_ms[worker] = 0.0
            self._changed.wait_for(
                lambda: self._jobs_for(worker) or (self._closing and not self._admitted)
            )
            if not self._admitted:
                return False
            batch = self._take_batch(worker)
            self._busy_until_ms[worker] = now_ms() + sum(job.predicted_ms for job in batch)
        if batch:
            self._run(batch)
        return True

    def _jobs_for(self, worker: int) -> list[_Job]:
        return [job for job in self._jobs.values() if worker < len(job.model.pool.engines)]

    def _take_batch(self, worker: int) -> list[_Job]:
        now = now_ms()
        for job in [job for job in self._jobs.values() if job.expires_ms <= now]:
            del self._jobs[job.answer]
            late = f"The deadline passed in the queue, {now - job.expires_ms:.0f} ms ago"
            _refuse(job.answer, ExpiredError(late))
        waiting = self._jobs_for(worker)
        idle_workers = self._busy_until_ms.count(0.0)  # They share what waits, this one included.
        limit = min(self._max_batch, math.ceil(len(waiting) / idle_workers))
        batch = next_batch(waiting, now, limit)
        if batch and not batch[0].model.batches:
            del batch[1:]
        for job in batch:
            del self._jobs[job.answer]
        return [job for job in batch if job.answer.set_running_or_notify_cancel()]

    def _run(self, batch: list[_Job]) -> None:
        model, started = batch[0].model, now_ms()
        try:
            states = [job.state for job in batch]
            with model.pool.borrowed() as engine:
                outputs = engine.finish(states, batch[0].schedule)
        except Exception as error:  # Not the sender's fault, even if it is a `ValueError`.
            for job in batch:
                job.answer.set_exception(RuntimeError(f"The engine failed: {error!r}"))
            return
        elapsed = now_ms() - started
        self.metrics.batch_size.observe(len(batch))
        self.metrics.frames.labels(model.manifest.model_hash[:16]).inc(len(batch))
        with self._changed:
            slowdown = elapsed / max(sum(job.profiled_ms for job in batch), 1e-3)
            model.slowdown += 0.1 * (min(slowdown, 4 * model.slowdown) - model.slowdown)
        for job, row in zip(batch, outputs, strict=True):
            if np.isfinite(row.values).all():
                job.answer.set_result(Finished(row, job.schedule, job.decode_ms + elapsed))
            else:
                job.answer.set_exception(WireError("The input leads to non-finite logits"))


def _refuse(answer: _Answer, error: Exception) -> None:
    if answer.set_running_or_notify_cancel():
        answer.set_exception(error)


_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class Metrics(Collector):
    """One server's metrics, in a registry of their own. `labels` go on every sample."""

    def __init__(self, depth: Callable[[], float], delay_ms: Callable[[], float]) -> None:
        self.labels: dict[str, str] = {}
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("janus_requests", "Inference requests.", registry=registry)
        self.errors = Counter(
            "janus_errors", "Refused or failed requests.", ["status"], registry=registry
        )
        self.frames = Counter("janus_frames", "Frames computed.", ["model_hash"], registry=registry)
        self.reloads = Counter("janus_reloads", "Reloads ended.", ["outcome"], registry=registry)
        self.latency = Histogram(
            "janus_latency_seconds", "Whole body to answer.", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "janus_batch_size", "Frames a run.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        queued = Gauge("janus_queue_depth", "Frames admitted, not answered.", registry=registry)
        queued.set_function(depth)
        delay = Gauge("janus_queue_seconds", "A new request's predicted wait.", registry=registry)
        delay.set_function(lambda: delay_ms() / 1e3)

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [s._replace(labels=s.labels | self.labels) for s in metric.samples]
            yield metric

    def exposition(self) -> bytes:
        """The text that Prometheus scrapes."""
        return generate_latest(self)

"""The server's work, apart from HTTP: admit, decode, queue, compute."""

import functools
import math
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from keras_janus.bundle.calibration import open_packets
from keras_janus.bundle.folder import Bundle
from keras_janus.cloud.backlog import next_batch
from keras_janus.cloud.engines import ProfiledEngine
from keras_janus.cloud.metrics import Metrics
from keras_janus.core.activations import Activations
from keras_janus.core.errors import WireError
from keras_janus.core.schedule import Schedule
from keras_janus.core.stopwatch import now_ms
from keras_janus.media.inputs import input_pixels
from keras_janus.runtime.profiler import Engine
from keras_janus.wire.protocol import INPUTS, InferRequest

# As decoded. A JPEG is decoded at down to an eighth of its size, so any phone photo passes.
MAX_IMAGE_PIXELS = 50_000_000


class OverloadedError(WireError):
    """The queue is full, or the server is closing."""

    status = 503


class ExpiredError(WireError):
    """The request's deadline passed before its turn came."""

    status = 504


@dataclass(frozen=True)
class Finished:
    """`compute_ms` is decoding and the engine, without the time in the queue."""

    logits: np.ndarray
    compute_ms: float


_Answer = Future[Finished]


@dataclass(eq=False)
class _Job:
    answer: _Answer
    state: Activations
    schedule: Schedule
    shape: Hashable
    expires_ms: float
    predicted_ms: float
    decode_ms: float


class Service:
    """Answers requests on the engine's workers. At most `max_queue` are admitted at a time."""

    def __init__(
        self, bundle: Bundle, engine: ProfiledEngine, max_queue: int = 32, max_batch: int = 8
    ) -> None:
        self.manifest, self.packets = bundle.manifest, open_packets(bundle)
        self.profile = engine.profile
        self._max_queue, self._max_batch = max_queue, max_batch if engine.batches else 1
        self._changed = threading.Condition()
        self._admitted = 0
        # The decoders get only a key to this, so that a cancelled request's bytes go at once.
        self._undecoded: dict[_Answer, InferRequest] = {}
        self._jobs: dict[_Answer, _Job] = {}
        self._closing = False
        self._pace = 1.0
        self._busy_until_ms = [0.0] * len(engine.workers)
        self._cumulative_ms = functools.lru_cache(maxsize=256)(self.profile.cumulative_ms)
        self.metrics = Metrics(lambda: self._admitted, self.queue_ms)
        # Decoding has its own threads, so that a bad request is refused without queueing. Packets
        # have theirs apart, since one large image file can take a second.
        self._decoders = {name: ThreadPoolExecutor(2, f"decode-{name}") for name in INPUTS}
        self._threads = [
            threading.Thread(target=self._work, args=worker, name="engine", daemon=True)
            for worker in enumerate(engine.workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, request: InferRequest) -> _Answer:
        """Cancelling the future drops the work, unless the engine has started on it."""
        answer: _Answer = Future()
        with self._changed:
            if self._closing:
                raise OverloadedError("The server is shutting down")
            if self._admitted >= self._max_queue:
                raise OverloadedError(f"The queue is full: it holds {self._max_queue} requests")
            self._admitted += 1
            self._undecoded[answer] = request
        answer.add_done_callback(self._release)
        expires_ms = now_ms() + (request.timeout_ms or math.inf)
        self._decoders[request.input_name].submit(self._enqueue, answer, expires_ms)
        return answer

    def queue_ms(self) -> float:
        """How long a request that came now would wait."""
        with self._changed:
            now = now_ms()
            running = [max(until - now, 0.0) for until in self._busy_until_ms]
            waiting = sum(job.predicted_ms for job in self._jobs.values()) * self._pace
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

    def _release(self, answer: _Answer) -> None:
        with self._changed:
            self._admitted -= 1
            self._undecoded.pop(answer, None)
            self._jobs.pop(answer, None)
            if self._closing:
                self._changed.notify_all()

    def _enqueue(self, answer: _Answer, expires_ms: float) -> None:
        with self._changed:
            request = self._undecoded.pop(answer, None)
        if request is None:
            return
        started = now_ms()
        try:
            state, schedule = self._decode(request)
            times = self._cumulative_ms(schedule, self.manifest.geometry)
        except Exception as error:  # Whoever waits on the future reports it.
            _refuse(answer, error)
            return
        shape, predicted_ms = (state.point, schedule), times[-1] - times[state.point]
        job = _Job(answer, state, schedule, shape, expires_ms, predicted_ms, now_ms() - started)
        with self._changed:
            if not answer.cancelled():
                self._jobs[answer] = job
                self._changed.notify()

    def _decode(self, request: InferRequest) -> tuple[Activations, Schedule]:
        if request.input_name == "packet":
            plan, state = self.packets.read(request.data)
            return state, plan.schedule
        manifest = self.manifest
        pixels = input_pixels(
            request.data, manifest.preprocessing, manifest.image_shape, MAX_IMAGE_PIXELS
        )
        return Activations(0, manifest.preprocessing.normalize(pixels)), manifest.schedule

    def _work(self, worker: int, engine: Engine) -> None:
        while True:
            with self._changed:
                self._busy_until_ms[worker] = 0.0
                self._changed.wait_for(lambda: self._jobs or (self._closing and not self._admitted))
                if not self._jobs:
                    return
                batch = self._take_batch()
                predicted_ms = sum(job.predicted_ms for job in batch)
                self._busy_until_ms[worker] = now_ms() + predicted_ms * self._pace
            if batch:
                self._run(engine, batch, predicted_ms)

    def _take_batch(self) -> list[_Job]:
        now = now_ms()
        for job in [job for job in self._jobs.values() if job.expires_ms <= now]:
            del self._jobs[job.answer]
            late = f"The deadline passed in the queue, {now - job.expires_ms:.0f} ms ago"
            _refuse(job.answer, ExpiredError(late))
        idle_workers = self._busy_until_ms.count(0.0)  # They share what waits, this one included.
        limit = min(self._max_batch, math.ceil(len(self._jobs) / idle_workers))
        batch = next_batch(list(self._jobs.values()), now, self._pace, limit)
        for job in batch:
            del self._jobs[job.answer]
        return [job for job in batch if job.answer.set_running_or_notify_cancel()]

    def _run(self, engine: Engine, batch: list[_Job], predicted_ms: float) -> None:
        started = now_ms()
        try:
            logits = engine.finish([job.state for job in batch], batch[0].schedule)
        except Exception as error:  # Not the sender's fault, even if it is a `ValueError`.
            for job in batch:
                job.answer.set_exception(RuntimeError(f"The engine failed: {error!r}"))
            return
        elapsed = now_ms() - started
        self.metrics.batch_size.observe(len(batch))
        with self._changed:
            pace = elapsed / max(predicted_ms, 1e-3)
            self._pace += 0.1 * (min(pace, 4 * self._pace) - self._pace)
        for job, row in zip(batch, logits, strict=True):
            if np.isfinite(row).all():
                job.answer.set_result(Finished(row, job.decode_ms + elapsed))
            else:
                job.answer.set_exception(WireError("The input leads to non-finite logits"))


def _refuse(answer: _Answer, error: Exception) -> None:
    if answer.set_running_or_notify_cancel():
        answer.set_exception(error)

"""The server's work, apart from HTTP: admit, decode, queue, batch, compute."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from keras_janus.bundle.calibration import open_packets
from keras_janus.bundle.folder import Bundle
from keras_janus.cloud.engines import ProfiledEngine
from keras_janus.cloud.metrics import Metrics
from keras_janus.edge.stopwatch import now_ms
from keras_janus.media.inputs import input_pixels
from keras_janus.planning.activations import Activations
from keras_janus.planning.schedule import Schedule
from keras_janus.wire.errors import WireError
from keras_janus.wire.protocol import InferRequest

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


@dataclass(eq=False)
class _Job:
    future: "Future[Finished]"
    state: Activations
    schedule: Schedule
    expires_ms: float
    decode_ms: float
    predicted_ms: float
    key: tuple[int, Schedule] = field(init=False)

    def __post_init__(self) -> None:
        self.key = (self.state.point, self.schedule)


class Service:
    """Answers requests in order on one engine. At most `max_queue` are admitted at a time."""

    def __init__(
        self, bundle: Bundle, engine: ProfiledEngine, max_queue: int = 32, max_batch: int = 8
    ) -> None:
        self.manifest, self.packets = bundle.manifest, open_packets(bundle)
        self.profile, self._engine = engine.profile, engine.engine
        self._max_queue, self._max_batch = max_queue, max_batch if engine.batches else 1
        self.metrics = Metrics(lambda: self._admitted, self.queue_ms)
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []
        self._admitted = 0
        self._closing = False
        self._pace = 1.0
        self._busy_until_ms = 0.0
        self._cumulative_ms = functools.lru_cache(maxsize=256)(self.profile.cumulative_ms)
        # Decoding has its own threads, so that a bad request is refused without queueing.
        self._decoders = ThreadPoolExecutor(2, thread_name_prefix="decode")
        self._worker = threading.Thread(target=self._work, name="engine", daemon=True)
        self._worker.start()

    def submit(self, request: InferRequest) -> "Future[Finished]":
        """Cancelling the future drops the work, unless the engine has started on it."""
        with self._changed:
            if self._closing or self._admitted >= self._max_queue:
                raise OverloadedError(f"The queue is full: it holds {self._max_queue} requests")
            self._admitted += 1
        future: Future[Finished] = Future()
        future.add_done_callback(self._release)
        expires_ms = now_ms() + (request.timeout_ms or np.inf)
        self._decoders.submit(self._decode, request, future, expires_ms)
        return future

    def queue_ms(self) -> float:
        """How long a request that came now would wait."""
        with self._changed:
            waiting = sum(job.predicted_ms for job in self._jobs) * self._pace
            return waiting + max(self._busy_until_ms - now_ms(), 0.0)

    def close(self) -> None:
        """Finishes what was admitted, and stops."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._worker.join()
        self._decoders.shutdown()

    def _release(self, future: "Future[Finished]") -> None:
        with self._changed:
            self._admitted -= 1
            self._jobs = [job for job in self._jobs if job.future is not future]
            self._changed.notify()

    def _decode(self, request: InferRequest, future: "Future[Finished]", expires_ms: float) -> None:
        if future.cancelled():
            return
        started, manifest = now_ms(), self.manifest
        try:
            if request.input_name == "packet":
                plan, state = self.packets.read(request.data)
                schedule = plan.schedule
            else:
                pixels = input_pixels(
                    request.data, manifest.preprocessing, manifest.image_shape, MAX_IMAGE_PIXELS
                )
                state = Activations(0, manifest.preprocessing.normalize(pixels))
                schedule = manifest.schedule
        except Exception as error:  # Whoever waits on the future reports it.
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
            return
        times = self._cumulative_ms(schedule, manifest.geometry)
        predicted_ms = times[-1] - times[state.point]
        job = _Job(future, state, schedule, expires_ms, now_ms() - started, predicted_ms)
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or (self._closing and not self._admitted))
                if not self._jobs:
                    return
                batch = self._take_batch()
            if batch:
                self._run(batch)

    def _take_batch(self) -> list[_Job]:
        """The oldest job, and as many of its shape as make none of them late. Never waits."""
        now = now_ms()
        batch: list[_Job] = []
        for job in list(self._jobs):
            if batch and job.expires_ms > now:
                ends = now + (len(batch) + 1) * job.predicted_ms * self._pace
                in_time = ends <= min(member.expires_ms for member in [*batch, job])
                if len(batch) == self._max_batch or job.key != batch[0].key or not in_time:
                    continue
            self._jobs.remove(job)
            if not job.future.set_running_or_notify_cancel():
                continue
            if job.expires_ms <= now:
                job.future.set_exception(ExpiredError("The deadline passed in the queue"))
            else:
                batch.append(job)
        self._busy_until_ms = now + sum(job.predicted_ms for job in batch) * self._pace
        return batch

    def _run(self, batch: list[_Job]) -> None:
        started = now_ms()
        try:
            logits = self._engine.finish([job.state for job in batch], batch[0].schedule)
        except Exception as error:  # The server carries on; whoever waits reports it.
            for job in batch:
                job.future.set_exception(error)
            return
        elapsed = now_ms() - started
        self.metrics.batch_size.observe(len(batch))
        with self._changed:
            self._busy_until_ms = 0.0
            pace = elapsed / max(len(batch) * batch[0].predicted_ms, 1e-3)
            self._pace += 0.1 * (min(pace, 4 * self._pace) - self._pace)
        for job, row in zip(batch, logits, strict=True):
            if np.isfinite(row).all():
                job.future.set_result(Finished(row, job.decode_ms + elapsed))
            else:
                job.future.set_exception(WireError("The input leads to non-finite logits"))

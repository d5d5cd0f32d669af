"""Running plans on images, each shared stretch of blocks only once."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import numpy as np

from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import Manifest
from keras_janus.codecs.registry import codec_at
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Plan
from keras_janus.core.progress import Track, untracked
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import resolve_threads, single_blas_thread
from keras_janus.datasets.image_lists import Sample
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.registry import open_engine
from keras_janus.wire.packet import Packets

T = TypeVar("T")

_MOST_ENGINES = 4  # Each holds its own copy of the weights.


class Outcome(NamedTuple):
    """`size` is the packet's bytes, and 0 for a plan that sends none."""

    logits: np.ndarray
    size: int


class Bench:
    """One bundle's engine, standing in for both the edge and the cloud.

    `packets` is needed only for the fitted codecs. With `more` engines, images run side by side.
    """

    def __init__(
        self,
        manifest: Manifest,
        engine: Engine,
        packets: Packets | None = None,
        more: Sequence[Engine] = (),
    ) -> None:
        self.manifest, self.geometry, self.engine = manifest, manifest.geometry, engine
        self.packets = packets or Packets(manifest)
        self.exported = self.on_edge(manifest.schedule)
        self._workers, self._idle = 1 + len(more), SimpleQueue[Engine]()
        for each in (engine, *more):
            self._idle.put(each)

    @classmethod
    def for_batches(cls, bundle: Bundle, runtime: str, threads: int | None = None) -> "Bench":
        """One image on each core gives more images a second than all cores on one."""
        total = resolve_threads(threads)
        count = min(total, _MOST_ENGINES)
        first, *more = (open_engine(bundle, runtime, total // count) for _ in range(count))
        return cls(bundle.manifest, first, more=more)

    def on_edge(self, schedule: Schedule, variant: str | None = None) -> Plan:
        cost = self.manifest.cost(schedule, variant)
        return Plan(self.geometry.edge_only, schedule, variant=variant, cost=cost)

    def run(self, pixels: np.ndarray, plans: Sequence[Plan]) -> list[Outcome]:
        """What each plan sends and answers for one image."""
        engine = self._idle.get()
        try:
            return self._run_on(engine, pixels, plans)
        finally:
            self._idle.put(engine)

    def map(
        self,
        work: Callable[[Sample], T],
        samples: Sequence[Sample],
        track: Track = untracked,
        description: str = "",
    ) -> list[T]:
        """The results of `work`, which calls `run`, in the samples' order."""
        if self._workers == 1:
            return [work(sample) for sample in track(samples, description)]
        with ThreadPoolExecutor(self._workers) as pool:
            results = pool.map(work, samples)
            try:
                return [next(results) for _ in track(samples, description)]
            finally:
                pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for all the rest.

    def logits(self, samples: Sequence[Sample], plans: Sequence[Plan]) -> np.ndarray:
        """The outputs by plan, then image."""
        rows = self.map(lambda x: [found.logits for found in self.run(x.pixels, plans)], samples)
        return np.swapaxes(rows, 0, 1)

    def _run_on(self, engine: Engine, pixels: np.ndarray, plans: Sequence[Plan]) -> list[Outcome]:
        states: dict[Hashable, Activations] = {}

        def advance(plan: Plan, stop: int) -> Activations:
            if (key := _prefix(plan, stop)) not in states:
                states[key] = (
                    engine.run(advance(plan, stop - 1), plan.schedule, stop, variant=plan.variant)
                    if stop
                    else self.manifest.frame(pixels, plan.variant)
                )
            return states[key]

        def outcome(plan: Plan) -> Outcome:
            packet = b""
            if plan.codec:
                packet = self.packets.write(plan, pixels, advance(plan, plan.point))
                if not codec_at(plan.point, plan.codec).lossless:
                    received = self.packets.read(packet)[1]
                    return Outcome(engine.run(received, plan.schedule).values, len(packet))
            return Outcome(advance(plan, self.geometry.edge_only).values, len(packet))

        with single_blas_thread():
            outcomes = [outcome(plan) for plan in plans]
        states.clear()  # `advance` refers to itself, so they would wait for the cycle collector.
        return outcomes


def _prefix(plan: Plan, point: int) -> Hashable:
    """All that the tokens at `point` depend on."""
    merge, drop = plan.schedule.merge[:point], plan.schedule.drop[:point]
    return plan.variant, point, merge, drop, any(merge) and plan.schedule.method

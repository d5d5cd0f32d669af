"""Every policy on every trace and deadline, and the metrics of each."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.bundle.calibration import open_packets, read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.core.progress import Track, untracked
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.image_lists import Sample
from keras_janus.datasets.trace_files import TraceFile
from keras_janus.measuring.measure import Bench
from keras_janus.planning.scheduler import Scheduler
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.runtime.profiler import edge_profile
from keras_janus.simulation.outcomes import Outcomes
from keras_janus.simulation.policies import Policy, all_policies
from keras_janus.simulation.simulator import Frame, Simulator, frame_times


@dataclass(frozen=True)
class Assumptions:
    """How the simulated cloud and edge differ from the machine that was profiled."""

    cloud_speedup: float = 1.0
    edge_slowdown: float = 1.0
    frames: int = 800
    latency_only: bool = False

    def __post_init__(self) -> None:
        for name in ("cloud_speedup", "edge_slowdown", "frames"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"`{name}` must be positive. Received: {getattr(self, name)}")


@dataclass(frozen=True)
class Replay:
    """One policy's frames on one trace at one deadline."""

    source: TraceFile
    deadline_ms: float
    policy: Policy
    frames: list[Frame]
    metrics: dict[str, Any]


class Comparison:
    """Holds the profiles and the per-image outcomes, which all replays share."""

    def __init__(
        self,
        bundle: Bundle,
        samples: Sequence[Sample],
        assumptions: Assumptions,
        threads: int | None = None,
    ) -> None:
        manifest, self.assumptions = bundle.manifest, assumptions
        self.geometry = geometry = manifest.geometry
        engine = EdgeEngine(bundle.file("edge"), geometry, threads)
        profile = edge_profile(bundle, engine)
        self._edge = edge = profile.slowed(assumptions.edge_slowdown)
        cloud = profile.slowed(1 / assumptions.cloud_speedup)
        bench, packets = Bench(manifest, engine), open_packets(bundle)
        self.outcomes = Outcomes(bench, packets, samples, assumptions.latency_only)
        self.policies = all_policies(manifest, read_accuracy(bundle))
        self._schedulers = {p.name: Scheduler(geometry, p.menu, edge, cloud) for p in self.policies}
        schedules = [option.plan.schedule for option in self.policies[-1].menu.local]
        times = [
            edge.stage_ms("preprocess") + edge.cumulative_ms(s, geometry)[-1] for s in schedules
        ]
        self.fastest_edge_ms, self.unpruned_edge_ms = min(times), max(times)

    def replays(
        self, traces: Sequence[TraceFile], deadlines_ms: Sequence[float], track: Track = untracked
    ) -> Iterator[Replay]:
        preprocess_ms = self._edge.stage_ms("preprocess")
        cells = list(itertools.product(traces, deadlines_ms, self.policies))
        for source, deadline, policy in track(cells, "Simulating"):
            scheduler, trace = self._schedulers[policy.name], source.trace
            simulator = Simulator(policy, scheduler, self.outcomes, trace, deadline, preprocess_ms)
            with single_blas_thread():
                frames = simulator.run(frame_times(trace, self.assumptions.frames, deadline))
                metrics = self._metrics(frames, deadline)
            heading = {"policy": policy.name, "trace": source.name, "deadline_ms": deadline}
            yield Replay(source, deadline, policy, frames, heading | metrics)

    def _metrics(self, frames: list[Frame], deadline_ms: float) -> dict[str, Any]:
        latency = np.array([frame.latency_ms for frame in frames])
        on_time, accuracy, both = latency <= deadline_ms, None, None
        if not self.outcomes.latency_only:
            correct = [bool(f.answer and self.outcomes.correct(f.image, f.answer)) for f in frames]
            accuracy, both = float(np.mean(correct)), float(np.mean(on_time & correct))
        return {
            "frames": len(frames),
            "correct_on_time": both,
            "missed": float(np.mean(~on_time)),
            "accuracy": accuracy,
            "throughput_fps": float(1e3 / latency.mean()),
            "deviation": float((latency / deadline_ms - 1).clip(0).mean()),
            **{f"latency_p{q}_ms": float(np.percentile(latency, q)) for q in (50, 95, 99)},
            "bytes_per_frame": float(np.mean([frame.bytes_sent for frame in frames])),
            "simulated": True,
        }


# Heading, key and format of each column of a results table.
COLUMNS = (
    ("Policy", "policy", "{}"),
    ("Correct and on time", "correct_on_time", "{:.1%}"),
    ("Missed", "missed", "{:.1%}"),
    ("Accuracy", "accuracy", "{:.1%}"),
    ("Frames/s", "throughput_fps", "{:.1f}"),
    ("Deviation", "deviation", "{:.2f}"),
    ("p50 ms", "latency_p50_ms", "{:.0f}"),
    ("p95 ms", "latency_p95_ms", "{:.0f}"),
    ("p99 ms", "latency_p99_ms", "{:.0f}"),
    ("Bytes", "bytes_per_frame", "{:,.0f}"),
)


def table_row(metrics: dict[str, Any]) -> list[str]:
    return ["-" if metrics[key] is None else form.format(metrics[key]) for _, key, form in COLUMNS]

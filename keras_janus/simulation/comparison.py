"""Every policy on every trace and deadline."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.checks import positive_number
from keras_janus.core.progress import track
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.bench import Bench
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.simulation.metrics import metrics_of
from keras_janus.simulation.outcomes import Outcomes
from keras_janus.simulation.policies import Policy, all_policies
from keras_janus.simulation.simulator import Record, Simulator, frame_times
from keras_janus.simulation.traces.files import TraceFile
from keras_janus.teaching.heads import Heads


@dataclass(frozen=True)
class Assumptions:
    """How the simulated cloud and edge differ from the machine that was profiled.

    Other work takes the share `server_load` of the server, which slows each frame to match.
    """

    cloud_speedup: float = 1.0
    edge_slowdown: float = 1.0
    frames: int = 800
    latency_only: bool = False
    server_load: float = 0.2
    mean_cost: float | None = None

    def __post_init__(self) -> None:
        for name in ("cloud_speedup", "edge_slowdown", "frames"):
            positive_number(name, getattr(self, name))
        if not 0 <= self.server_load < 1:
            raise ValueError(
                f"`server_load` must be from 0 to below 1. Received: {self.server_load}"
            )


@dataclass(frozen=True)
class Replay:
    """One policy's frames on one trace at one deadline."""

    source: TraceFile
    deadline_ms: float
    policy: Policy
    records: list[Record]
    metrics: dict[str, Any]


class Comparison:
    """Holds the profiles and the per-image outcomes, which all replays share."""

    def __init__(
        self,
        bundle: BundleFolder,
        samples: Sequence[Sample],
        assumptions: Assumptions,
        threads: int | None = None,
    ) -> None:
        manifest, self.assumptions = bundle.manifest, assumptions
        self.geometry = manifest.geometry
        engine, profile = edge_engine(bundle, threads=threads)
        edge = profile.slowed(assumptions.edge_slowdown)
        cloud = profile.slowed(1 / assumptions.cloud_speedup / (1 - assumptions.server_load))
        bench = Bench(manifest, EnginePool(engine), Heads.read(bundle))
        self.outcomes = Outcomes(bench, samples, assumptions.latency_only)
        has_margins = bench.manifest.task.has_classes and not assumptions.latency_only
        if assumptions.mean_cost is not None and not has_margins:
            raise ValueError(
                "A cascade needs a classifier's real answers. Received: --mean-cost with "
                + ("--latency-only" if assumptions.latency_only else "an embedding model")
            )
        calibration, mean_cost = read_calibration(bundle), assumptions.mean_cost
        self.policies = all_policies(calibration, edge, cloud, has_margins, mean_cost)
        self._preprocess_ms = edge.stage_ms("preprocess")
        alone = next(policy for policy in self.policies if policy.name == "edge-only")
        times = self._preprocess_ms + alone.strategy.local.edge_ms
        self.fastest_edge_ms, self.unpruned_edge_ms = float(times.min()), float(times[0])

    def replays(self, traces: Sequence[TraceFile], deadlines_ms: Sequence[float]) -> list[Replay]:
        cells, played = list(itertools.product(traces, deadlines_ms, self.policies)), []
        with single_blas_thread():
            for source, deadline, policy in track(cells, "Simulating"):
                setup = Simulator(
                    policy, self.outcomes, source.trace, deadline, self._preprocess_ms
                )
                played.append(
                    setup.run(frame_times(source.trace, self.assumptions.frames, deadline))
                )
        if not self.outcomes.latency_only:
            answers = ((r.image, r.answer) for records in played for r in records if r.answer)
            self.outcomes.prepare(answers)
        replays = []
        for (source, deadline, policy), records in zip(cells, played, strict=True):
            heading = {"policy": policy.name, "trace": source.name, "deadline_ms": deadline}
            metrics = heading | metrics_of(records, self.outcomes, deadline)
            replays.append(Replay(source, deadline, policy, records, metrics))
        return replays

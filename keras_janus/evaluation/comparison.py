"""Every policy on every trace and deadline, and the figures that compare them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core import checks
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, Calibration, Cascade, Level, Plan, Route
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule, capped
from keras_janus.core.terminal import track_batches
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.samples import Sample
from keras_janus.edge.options import Allowed, CascadeTable, Rules, standby_plan
from keras_janus.edge.strategy import Strategy
from keras_janus.evaluation.evaluator import Evaluator, Score, Scores
from keras_janus.evaluation.simulator import Outcomes, Policy, Record, Simulator, frame_times
from keras_janus.evaluation.trace import TraceFile
from keras_janus.media.codecs import IMAGE_CODECS
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.teaching.learning import read_heads

_USUAL_MEAN_COST = 0.125
_MOST_FRAMES = 1_000_000
_COLUMNS = {
    "policy": ("Policy", "{}"),
    "correct_on_time": ("{right} and on time", "{:.1%}"),
    "missed": ("Missed", "{:.1%}"),
    "accuracy": ("{measure}", "{:.1%}"),
    "throughput_fps": ("Frames/s", "{:.1f}"),
    "deviation": ("Deviation", "{:.2f}"),
    "latency_p50_ms": ("p50 ms", "{:.0f}"),
    "latency_p95_ms": ("p95 ms", "{:.0f}"),
    "latency_p99_ms": ("p99 ms", "{:.0f}"),
    "image_share": ("Image", "{:.0%}"),
    "cut_share": ("Cut", "{:.0%}"),
    "edge_share": ("Edge", "{:.0%}"),
    "bytes_per_frame": ("Bytes", "{:,.0f}"),
    "server_ms_per_frame": ("Server ms", "{:.1f}"),
}


def all_policies(
    calibration: Calibration,
    edge: Profile,
    cloud: Profile,
    has_margins: bool,
    mean_cost: float | None = None,
) -> list[Policy]:
    def image_as(codec: str) -> Route:
        return Route(0, codec, IMAGE_CODECS[codec].prior)

    whole = Plan(calibration.levels[0])
    model, geometry = whole.level.network, whole.level.network.exported
    # The largest constant count that leaves a patch. It gives the paper's 23 and 65.
    count = (geometry.num_tokens - geometry.num_special - 1) // geometry.num_layers
    constant = capped(Schedule([count] * geometry.num_layers), geometry)
    device = Plan(Level.unmeasured(model, constant))
    raw, jpeg = device.sent_by(image_as("lzw")), whole.sent_by(image_as(DEFAULT_IMAGE_CODEC))

    def among(local: tuple[Plan, ...], *remote: Plan, threshold: float = 0) -> Strategy:
        after = {x: (Cascade(x.level, threshold, jpeg),) for x in local if threshold}
        return Strategy(Rules(), Allowed(local, remote, (device,)), edge, cloud, after)

    def by(rules: Rules, server: bool = True) -> Strategy:
        codecs = [*cloud.image_codecs, *cloud.token_codecs] if server else None
        return Strategy.of(calibration, rules, edge, cloud, codecs)

    papers = by(Rules("janus", codec="lzw"))
    paper, merging = "The paper's baseline", f"merging {count} tokens a block"
    baselines = [
        ("device-only", f"{paper}: all on the edge, {merging}", among((device,))),
        ("cloud-only", f"{paper}: raw pixels by LZW, {merging}", among((), raw)),
        ("mixed", f"{paper}: the faster of those two", among((device,), raw)),
        ("cloud-jpeg", "A JPEG of quality 90 to the unpruned model", among((), jpeg)),
        ("mixed-jpeg", "The faster of device-only and cloud-jpeg", among((device,), jpeg)),
        ("janus-paper", "The paper's system: least alpha, LZW, no fallback", papers),
    ]
    if small := standby_plan(calibration, Rules(), whole):
        baselines.append(("small", "The small network alone", among((small,))))
    if small and has_margins:
        usual = max(mean_cost or _USUAL_MEAN_COST, 2 * small.cost)
        threshold = CascadeTable(calibration).by_cost(usual, small.cost).threshold
        asking = among((small,), jpeg, threshold=threshold)
        baselines.append(("small-jpeg", "It sends the frames that it is unsure of", asking))
    clients = [
        ("edge-only", "The default client with no server", by(Rules(), server=False)),
        ("janus", "The paper's rule with our codecs and fallback", by(Rules("janus"))),
        ("adaptive", "The default client: the least expected loss", by(Rules())),
    ]
    if has_margins:
        unsure = by(Rules(offload="unsure"))
        clients.append(("unsure", "The edge answers first, and sends what it is unsure of", unsure))
    if has_margins and mean_cost:
        summary = f"The cascade of mean cost {mean_cost:g}"
        clients.append(("cascade", summary, by(Rules(mean_cost=mean_cost))))
    return [*(Policy(*row) for row in baselines), *(Policy(*row, True) for row in clients)]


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
        checks.positive_number("cloud_speedup", self.cloud_speedup)
        checks.positive_number("edge_slowdown", self.edge_slowdown)
        checks.positive_integer("frames", self.frames, _MOST_FRAMES)
        if not (checks.is_number(self.server_load) and 0 <= self.server_load < 1):
            raise ValueError(
                "`server_load` must be from 0 to below 1. "
                f"Received: server_load={self.server_load!r}"
            )
        Rules(mean_cost=self.mean_cost)  # Raises as `Client` would.

    def machines(self, here: Profile) -> tuple[Profile, Profile]:
        """The edge's profile and the cloud's."""
        cloud_slowdown = 1 / self.cloud_speedup / (1 - self.server_load)
        return here.slowed(self.edge_slowdown), here.slowed(cloud_slowdown)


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
        engine, profile = edge_engine(bundle, threads=threads, strict=True)
        edge, cloud = assumptions.machines(profile)
        evaluator = Evaluator(manifest, WorkerPool(engine), read_heads(bundle))
        self.outcomes = Outcomes(evaluator, samples, assumptions.latency_only)
        has_margins = evaluator.manifest.task.has_classes and not assumptions.latency_only
        if assumptions.mean_cost is not None and not has_margins:
            raise ValueError(
                "A cascade needs a classifier's real answers. Received: --mean-cost with "
                + ("--latency-only" if assumptions.latency_only else "an embedding model")
            )
        calibration = evaluator.heads.calibration(read_calibration(bundle))
        mean_cost = assumptions.mean_cost
        self.policies = all_policies(calibration, edge, cloud, has_margins, mean_cost)
        self._preprocess_ms = edge.stage_ms("preprocess")
        alone = next(policy for policy in self.policies if policy.name == "edge-only")
        times = self._preprocess_ms + alone.strategy.local.edge_ms
        self.fastest_edge_ms, self.unpruned_edge_ms = float(times.min()), float(times[0])

    def replays(self, traces: Sequence[TraceFile], deadlines_ms: Sequence[float]) -> list[Replay]:
        cells, played = list(itertools.product(traces, deadlines_ms, self.policies)), []
        count = self.assumptions.frames
        with single_blas_thread():
            for first in track_batches(len(cells) * count, count, "Simulating", "frames"):
                source, deadline, policy = cells[first // count]
                times = frame_times(source.trace, count, deadline)
                link = source.trace, deadline, self._preprocess_ms
                played.append(Simulator(policy, self.outcomes, *link).run(times))
        if not self.outcomes.latency_only:
            answers = ((r.image, r.answer) for records in played for r in records if r.answer)
            self.outcomes.prepare(answers)
        replays = []
        for (source, deadline, policy), records in zip(cells, played, strict=True):
            heading = {"policy": policy.name, "trace": source.name, "deadline_ms": deadline}
            metrics = heading | metrics_of(records, self.outcomes, deadline)
            replays.append(Replay(source, deadline, policy, records, metrics))
        return replays


def metrics_of(records: Sequence[Record], outcomes: Outcomes, deadline_ms: float) -> dict[str, Any]:
    latency = np.array([record.latency_ms for record in records])
    on_time = latency <= deadline_ms
    scores: dict[str, float | None] = dict.fromkeys(["correct_on_time", "accuracy", "agreement"])
    if not outcomes.latency_only:
        lost = Score(0.0, np.inf)
        found = Scores([outcomes.score(r.image, r.answer) if r.answer else lost for r in records])
        agreeing = found.agreement  # An image without a label uses this.
        correct = np.where(found.rank < 0, agreeing, found.rank == 0)
        means = (float(np.mean(each)) for each in (correct * on_time, correct, agreeing))
        scores = dict(zip(scores, means, strict=True))
    points = np.array([record.sent.point if record.sent else -1 for record in records])
    labelled = any(sample.label is not None for sample in outcomes.samples)
    return {
        "frames": len(records),
        "measure": "accuracy" if labelled else "agreement",
        **scores,
        "missed": float(np.mean(~on_time)),
        "throughput_fps": float(1e3 / latency.mean()),
        "deviation": float((latency / deadline_ms - 1).clip(0).mean()),
        **{f"latency_p{q}_ms": float(np.percentile(latency, q)) for q in (50, 95, 99)},
        "image_share": float(np.mean(points == 0)),
        "cut_share": float(np.mean(points > 0)),
        "edge_share": float(np.mean(points < 0)),
        "bytes_per_frame": float(np.mean([record.bytes_sent for record in records])),
        "server_ms_per_frame": float(np.mean([record.server_ms for record in records])),
        "simulated": True,
    }


def policy_table(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The headings and cells in which the terminal and the report show one trace's rows."""
    labelled = rows[0]["measure"] == "accuracy"
    right, measure = ("Correct", "Accuracy") if labelled else ("Agreeing", "Agreement")
    headings = [heading.format(right=right, measure=measure) for heading, _ in _COLUMNS.values()]
    return headings, [
        ["-" if row[key] is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items()]
        for row in rows
    ]

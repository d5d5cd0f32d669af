"""Running plans on images and scoring their answers. Nothing in the bundle changes."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.clock import now_ms
from keras_janus.core.geometry import Activations
from keras_janus.core.network import short_names
from keras_janus.core.plan import Level, Plan, Route
from keras_janus.core.quality import EXACT, Quality, interval
from keras_janus.core.schedule import Schedule
from keras_janus.core.task import SOFTMAX, Task
from keras_janus.core.terminal import cost_text, track
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import Sample
from keras_janus.edge.device import Device
from keras_janus.evaluation.predictions import COLUMNS, csv_row
from keras_janus.media.codecs import codec_at
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.registry import DEFAULT_RUNTIME, open_engine
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE
from keras_janus.teaching.heads import NO_MARGIN, Heads, Prediction
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_TIMED_FRAMES = 15


@dataclass(frozen=True)
class Outcome(Prediction):
    """`size` is the packet's bytes, or 0 if the plan sends none."""

    size: int = 0


class Score(NamedTuple):
    """One answer to one image, beside a reference. What has no meaning for it is NaN or -1.

    `rank` is how many classes score above the true one. `margin` takes no heed of `unknown`.
    """

    agreement: float
    loss: float
    size: int = 0
    margin: float = math.nan
    answer: int = -1
    probability: float = math.nan
    rank: int = -1
    distance: float = math.nan
    unknown: float = math.nan

    @classmethod
    def of(cls, found: Outcome, reference: np.ndarray, label: int | None) -> "Score":
        task = found.task
        logits, wanted = found.logits.astype(np.float64), reference.astype(np.float64)
        closeness = float(task.agreement(logits, wanted)), float(task.loss(logits, wanted))
        if not task.has_classes:
            return cls(*closeness, found.size)
        rank = -1
        if label is not None and len(logits) > 1:
            rank = int((logits > logits[label]).sum() + (logits[:label] == logits[label]).sum())
        margin = NO_MARGIN if found.doubtful else float(task.margin(logits))
        answer, best = int(logits.argmax()), float(task.scores(logits).max())
        distance, unknown = np.array([found.distance, found.unknown], np.float64).tolist()
        return cls(*closeness, found.size, margin, answer, best, rank, distance, unknown)


class Scores:
    """One plan's scores, image by image, as arrays."""

    def __init__(self, rows: Sequence[Score]) -> None:
        self._rows = rows
        columns = np.array(rows, np.float64).reshape(-1, len(Score._fields)).T
        self.agreement, self.loss, self.size, self.margin, answer, self.probability = columns[:6]
        rank, self.distance, self.unknown = columns[6:]
        self.answer, self.rank = answer.astype(int), rank.astype(int)

    def only(self, wanted: np.ndarray) -> "Scores":
        """Those of the `wanted` images. A plan that saw only a few others keeps them."""
        return Scores(list(itertools.compress(self._rows, wanted)) or self._rows)

    @property
    def top1(self) -> float | None:
        return float(np.mean(self.rank[self.rank >= 0] == 0)) if (self.rank >= 0).any() else None

    def quality(self, task: Task) -> Quality:
        return Quality.of(self.agreement, self.loss, task)


class Evaluator:
    """A bundle's engines, standing in for both the edge and the cloud.

    It answers by the lessons, and `manifest` has their classes.
    """

    def __init__(
        self,
        manifest: Manifest,
        pool: WorkerPool,
        heads: Heads,
        known_share: float = DEFAULT_KNOWN_SHARE,
    ) -> None:
        self.heads, self._known_share = heads, known_share
        self.manifest, self.geometry, self.pool = self.heads.manifest, manifest.geometry, pool
        self.engine, self.packets = pool.engines[0], Packets(manifest)
        self.exported = Plan(Level(manifest.model, manifest.schedule, EXACT))

    @classmethod
    def for_batches(
        cls, bundle: BundleFolder, runtime: str = DEFAULT_RUNTIME, threads: int | None = None
    ) -> "Evaluator":
        load = functools.partial(open_engine, bundle, runtime)
        return cls(bundle.manifest, WorkerPool.sharing(threads, load), read_heads(bundle))

    def sent(self, point: int, codec: str, schedule: Schedule | None = None) -> Plan:
        """The plan that sends the exported model's image or tokens."""
        level = Level.unmeasured(self.manifest.model, schedule)
        return Plan(level, Route(point, codec, codec_at(point, codec).prior))

    def run(self, shot: DecodedImage, plans: Sequence[Plan]) -> list[Outcome]:
        """What each plan sends and answers for one image."""
        with self.pool.borrowed() as engine, single_blas_thread():
            states: dict[Hashable, Activations] = {}
            return [self._outcome(engine, shot, plan, states) for plan in plans]

    def score(self, sample: Sample, plans: Sequence[Plan]) -> list[Score]:
        """Compares coded tokens with the same tokens uncoded, and all else with the model."""
        references = [Plan(x.level) if x.codec and x.point else self.exported for x in plans]
        found = self.run(sample.shot, [*plans, *references])
        pairs = zip(found, found[len(plans) :], strict=False)
        return [Score.of(own, wanted.logits, sample.label) for own, wanted in pairs]

    def scores(
        self,
        samples: Sequence[Sample],
        plans: Sequence[Plan],
        description: str = "Measuring levels",
    ) -> dict[Plan, Scores]:
        rows = self.pool.map(lambda x: self.score(x, plans), samples, description)
        return dict(zip(plans, map(Scores, zip(*rows, strict=True)), strict=True))

    def _outcome(
        self, engine: Engine, shot: DecodedImage, plan: Plan, states: dict[Hashable, Activations]
    ) -> Outcome:
        network, packet = plan.level.network, b""

        def advance(stop: int) -> Activations:
            if (key := _prefix(plan, 0)) not in states:
                states[key] = shot.frame(network)
            state = states[key]
            for point in range(1, stop + 1):
                if (key := _prefix(plan, point)) not in states:
                    states[key] = engine.run(state, plan.schedule, point, network=plan.variant)
                state = states[key]
            return state

        if plan.codec:
            packet = self.packets.write(plan.flat, shot.pixels(network), advance(plan.point))
        if plan.codec and not codec_at(plan.point, plan.codec).lossless:
            outputs = engine.run(self.packets.read(packet)[1], plan.schedule)
        else:
            outputs = advance(network.geometry.edge_only if network.geometry else 1)
        found = self.heads.answer(plan.level, outputs, self._known_share)
        return Outcome(**{x.name: getattr(found, x.name) for x in fields(found)}, size=len(packet))


def _prefix(plan: Plan, point: int) -> Hashable:
    """All that the tokens at `point` depend on."""
    merge, drop = plan.schedule.merge[:point], plan.schedule.drop[:point]
    return plan.variant, point, merge, drop, any(merge) and plan.schedule.method


@dataclass(frozen=True)
class Answers:
    """One level's or cascade's answers. `ms` runs from the resized image to the answer.

    `more` has further figures, such as a cascade's.
    """

    cost: float
    variant: str | None
    ms: float
    scores: Scores
    calibrated: float | None
    more: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """The images that could be read, in the list's order, and their classes where known."""

    manifest: Manifest
    runtime: str
    entries: list[Entry] = field(default_factory=list)
    truths: list[int | None] = field(default_factory=list)
    answers: list[Answers] = field(default_factory=list)

    def label(self, index: int) -> str:
        return self.manifest.labels[index] if self.manifest.labels else str(index)

    def add_refusals(self, unknown: "Evaluation") -> None:
        """Adds the share of `unknown`'s images, which are of no class, that each level refuses."""
        for own, theirs in zip(self.answers, unknown.answers, strict=True):
            own.more.update(_estimate("unknown_refused", theirs.scores.unknown == 1))

    def rows(self) -> list[dict[str, Any]]:
        """The figures as JSON data, each with its 95% interval."""
        return list(map(self._row, self.answers))

    def _row(self, answers: Answers) -> dict[str, Any]:
        task, ranks = self.manifest.task, answers.scores.rank[answers.scores.rank >= 0]
        unknown = answers.scores.unknown
        kept = unknown[answers.scores.rank >= 0] if len(ranks) else unknown
        return {
            "cost": answers.cost,
            "variant": answers.variant,
            "runtime": self.runtime,
            "ms": answers.ms,
            "images": len(self.entries),
            "labelled": len(ranks),
            "measure": task.measure,
            **_estimate("agreement", answers.scores.agreement, task),
            "calibrated_agreement": answers.calibrated,
            **_estimate("top1", ranks < 1),
            **_estimate("top5", ranks < 5),
            **(_estimate("known_kept", kept != 1) if np.isfinite(unknown).any() else {}),
            **answers.more,
        }

    def as_csv(self) -> bytes:
        """A row for each image and level, in the list's order."""
        rows = [csv_row(COLUMNS)]
        for image, (entry, truth) in enumerate(zip(self.entries, self.truths, strict=True)):
            for each in self.answers:
                index, probability = each.scores.answer[image], each.scores.probability[image]
                answer = index, self.label(index), f"{probability:.6g}"
                rows.append(csv_row([entry.name, each.cost, truth, *answer, each.variant]))
        return b"".join(rows)


def table(rows: Sequence[dict[str, Any]], task: Task) -> tuple[list[str], list[list[str]]]:
    """The headings and cells in which the terminal and the report show an evaluation's rows."""
    shares = {"top1": "Top-1", "top5": "Top-5", "agreement": task.heading}
    shares |= {"calibrated_agreement": "Stored", "second_share": "Second passes"}
    shares |= {"known_kept": "Known kept", "unknown_refused": "Unknown refused"}
    numbers = {"mean_ms": "Mean ms from file", "p95_ms": "p95", "mean_cost": "--mean-cost"}
    shown = {k: x for k, x in (shares | numbers).items() if any(r.get(k) is not None for r in rows)}

    def cell(row: dict[str, Any], key: str) -> str:
        if key in numbers:
            return format(row[key], ".1f" if "ms" in key else "g") if key in row else "-"
        low, high = row.get(f"{key}_interval") or (0, 0)
        value, least, most = map(task.figure, (row.get(key), low, high))
        return value + f" ({least} to {most})".replace("%", "") * (low < high)

    def name(row: dict[str, Any]) -> str:
        then = f", then {row['second_cost']:.2f}" if row.get("second_share") else ""
        return names[row["variant"]] + then

    names = short_names(row["variant"] for row in rows)
    cells = [
        [name(row), cost_text(row["cost"]), f"{row['ms']:.1f}", *(cell(row, k) for k in shown)]
        for row in rows
    ]
    return ["Model", "Cost", "ms", *shown.values()], cells


def evaluate(
    evaluator: Evaluator,
    levels: Sequence[Level],
    entries: Sequence[Entry],
    truths: Sequence[int | None],
    cascades: Mapping[float, Device] | None = None,
) -> Evaluation:
    """Runs each level, and each device of `cascades` by its mean cost, on each image.

    One image at a time is in memory, and a bad one is skipped.
    """
    manifest, plans = evaluator.manifest, [evaluator.exported, *map(Plan, levels)]
    found, timed = Evaluation(manifest, evaluator.engine.name), list[DecodedImage]()
    rows, references = [], []
    for entry, truth in zip(track(entries, "Evaluating"), truths, strict=True):
        try:
            shot = DecodedImage(entry.path, manifest)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
            continue
        reference, *own = evaluator.run(shot, plans)
        rows.append([Score.of(x, reference.logits, truth) for x in own])
        found.entries.append(entry)
        found.truths.append(truth)
        references += [reference.logits] if cascades else []
        timed += [shot.shrunk()] if len(timed) < _TIMED_FRAMES else []
    if not rows:
        raise ValueError(f"None of the {len(entries)} files could be read")
    shots = [timed[turn % len(timed)] for turn in range(_TIMED_FRAMES)]
    times = [[_frame_ms(evaluator, level, x) for level in levels] for x in track(shots, "Timing")]
    for level, ms, *scores in zip(levels, np.median(times, axis=0).tolist(), *rows, strict=True):
        stored = level.quality.agreement if level.quality.known and level.quality != EXACT else None
        answers = Answers(level.cost, level.network.name, ms, Scores(scores), stored)
        if Plan(level) == evaluator.exported:
            answers.more.update(agreement=1.0, agreement_interval=[1.0, 1.0])
        found.answers.append(answers)
    for mean_cost, device in (cascades or {}).items():
        found.answers.append(_run_cascade(mean_cost, device, found, references))
    return found


def _run_cascade(
    mean_cost: float, device: Device, images: Evaluation, references: Sequence[np.ndarray]
) -> Answers:
    """A real device's answers, all in a row as in use, and each timed from its file."""
    manifest, cascade = images.manifest, device.strategy.usual.cascades[-1]
    scores, figures = [], []
    entries = track(images.entries, f"Mean cost {mean_cost:g}")
    for entry, reference, truth in zip(entries, references, images.truths, strict=True):
        started_ms = now_ms()
        result = device.answer(DecodedImage(entry.path, manifest), started_ms, None)
        found = Outcome(manifest.task, result.logits, unknown=result.unknown)
        scores.append(Score.of(found, reference, truth))
        stages = result.stages_ms
        figures.append(
            (result.latency_ms, stages["preprocess"], "second_pass" in stages, result.cost)
        )
    total_ms, preparing_ms, again, works = np.transpose(figures)
    more = {
        "mean_cost": mean_cost,
        "first_cost": cascade.first.cost,
        "threshold": cascade.threshold,
        "second_cost": cascade.second.cost,
        "second_variant": cascade.second.variant,
        "second_share": float(again.mean()),
        "mean_ms": float(total_ms.mean()),
        "p95_ms": float(np.percentile(total_ms, 95)),
    }
    stored = cascade.agreement if cascade.images else None
    if again.any() and not cascade.share:  # That figure is of the first level alone.
        stored = None
    ms, name = float(np.mean(total_ms - preparing_ms)), cascade.first.network.name
    return Answers(float(works.mean()), name, ms, Scores(scores), stored, more)


def _frame_ms(evaluator: Evaluator, level: Level, shot: DecodedImage) -> float:
    """The time from the resized image to the answer, once the runtime has this level's shapes."""
    for _ in range(2):
        started = time.perf_counter()
        evaluator.engine.run(shot.frame(level.network), level.schedule, network=level.network.name)
    return 1e3 * (time.perf_counter() - started)


def _estimate(name: str, values: np.ndarray, task: Task = SOFTMAX) -> dict[str, Any]:
    if not len(values):
        return {name: None, f"{name}_interval": None}
    return {name: float(values.mean()), f"{name}_interval": list(interval(values, task))}

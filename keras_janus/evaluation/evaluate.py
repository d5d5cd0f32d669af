"""A bundle's accuracy and time on the user's images. Nothing in the bundle changes."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.clock import now_ms
from keras_janus.core.plan import Level, Plan
from keras_janus.core.progress import track
from keras_janus.core.quality import EXACT, interval
from keras_janus.core.task import SOFTMAX, Task
from keras_janus.core.terminal import cost_text
from keras_janus.datasets.entries import Entry
from keras_janus.edge.device import Device
from keras_janus.evaluation.evaluator import Evaluator, Outcome, Score, Scores
from keras_janus.evaluation.predictions import COLUMNS, csv_row

logger = logging.getLogger("keras_janus")

_TIMED_FRAMES = 15
_BLOCK = 100  # A cascade answers this many images in a row, as it would in use.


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
    is_reference: bool = False
    more: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """The images that could be read, in the list's order, and their classes where known."""

    manifest: Manifest
    runtime: str
    entries: list[Entry]
    truths: list[int | None]
    answers: list[Answers]

    def label(self, index: int) -> str:
        return self.manifest.labels[index] if self.manifest.labels else str(index)

    def beside(self, unknown: "Evaluation") -> "Evaluation":
        """With the share of `unknown`'s images, which are of no class, that each level refuses."""
        answers = [
            replace(own, more=own.more | _estimate("unknown_refused", theirs.scores.unknown == 1))
            for own, theirs in zip(self.answers, unknown.answers, strict=True)
        ]
        return replace(self, answers=answers)

    def rows(self) -> list[dict[str, Any]]:
        """The figures as JSON data, each with its 95% interval."""
        return list(map(self._row, self.answers))

    def _row(self, answers: Answers) -> dict[str, Any]:
        task, ranks = self.manifest.task, answers.scores.rank[answers.scores.rank >= 0]
        agreement = _estimate("agreement", answers.scores.agreement, task)
        unknown = answers.scores.unknown
        kept = unknown[answers.scores.rank >= 0] if len(ranks) else unknown
        if answers.is_reference:
            agreement = {"agreement": 1.0, "agreement_interval": [1.0, 1.0]}
        return {
            "cost": answers.cost,
            "variant": answers.variant,
            "runtime": self.runtime,
            "ms": answers.ms,
            "images": len(self.entries),
            "labelled": len(ranks),
            "measure": task.measure,
            **agreement,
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
    shares = {"agreement": task.heading, "top1": "Top-1", "top5": "Top-5"}
    shares |= {"calibrated_agreement": "Calibrated", "second_share": "Second passes"}
    shares |= {"known_kept": "Known kept", "unknown_refused": "Unknown refused"}
    numbers = {"mean_ms": "Mean ms from file", "p95_ms": "p95", "mean_cost": "--mean-cost"}
    shown = {k: x for k, x in (shares | numbers).items() if any(r.get(k) is not None for r in rows)}

    def cell(row: dict[str, Any], key: str) -> str:
        if key in numbers:
            return format(row[key], ".1f" if "ms" in key else "g") if key in row else "-"
        low, high = row.get(f"{key}_interval") or (0, 0)
        value, least, most = map(task.figure, (row.get(key), low, high))
        return value + f" ({least} to {most})".replace("%", "") * (low < high)

    cells = [
        [_name_of(row), cost_text(row["cost"]), f"{row['ms']:.1f}", *(cell(row, k) for k in shown)]
        for row in rows
    ]
    return ["Model", "Cost", "ms", *shown.values()], cells


def _name_of(row: dict[str, Any]) -> str:
    then = f", then {row['second_cost']:.2f}" if row.get("second_share") else ""
    return (row["variant"] or "exported") + then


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
    manifest, task = evaluator.manifest, evaluator.manifest.task
    plans, runs = list(map(Plan, levels)), [_CascadeRun(*x) for x in (cascades or {}).items()]
    read: list[int] = []
    timed: list[DecodedImage] = []
    rows, waiting = [], []
    for number in track(range(len(entries)), "Evaluating"):
        try:
            shot = DecodedImage(entries[number].path, manifest)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
        else:
            reference, *found = evaluator.run(shot, [evaluator.exported, *plans])
            rows.append([Score.of(task, x, reference.logits, truths[number]) for x in found])
            read.append(number)
            waiting.append((entries[number], reference.logits, truths[number]))
            timed += [shot.shrunk()] if len(timed) < _TIMED_FRAMES else []
        if len(waiting) == _BLOCK or number == len(entries) - 1:
            for run in runs:
                run.answer(manifest, waiting)
            waiting = []
    if not read:
        raise ValueError(f"None of the {len(entries)} files could be read")
    shots = [timed[turn % len(timed)] for turn in range(_TIMED_FRAMES)]
    times = [[_frame_ms(evaluator, level, x) for level in levels] for x in track(shots, "Timing")]
    answers = [
        Answers(
            level.cost,
            level.network.name,
            float(ms),
            Scores(own),
            level.quality.agreement if level.quality.known and level.quality != EXACT else None,
            Plan(level) == evaluator.exported,
        )
        for level, ms, *own in zip(levels, np.median(times, axis=0), *rows, strict=True)
    ]
    kept = [entries[number] for number in read], [truths[number] for number in read]
    return Evaluation(manifest, evaluator.engine.name, *kept, answers + [x.summary() for x in runs])


class _CascadeRun:
    """A real device's answers, each timed from its file."""

    def __init__(self, mean_cost: float, device: Device) -> None:
        self._mean_cost, self._device = mean_cost, device
        self._cascade = device.strategy.usual.cascades[-1]
        self._scores: list[Score] = []
        self._figures: list[tuple[float, float, bool]] = []

    def answer(
        self, manifest: Manifest, images: Sequence[tuple[Entry, np.ndarray, int | None]]
    ) -> None:
        for entry, reference, truth in images:
            started_ms = now_ms()
            result = self._device.answer(DecodedImage(entry.path, manifest), started_ms, None)
            found = Outcome(result.logits, unknown=result.unknown)
            self._scores.append(Score.of(manifest.task, found, reference, truth))
            stages = result.stages_ms
            self._figures.append((result.latency_ms, stages["preprocess"], "second_pass" in stages))

    def summary(self) -> Answers:
        cascade, (total_ms, preparing_ms, again) = self._cascade, np.transpose(self._figures)
        more = {
            "mean_cost": self._mean_cost,
            "first_cost": cascade.first.cost,
            "threshold": cascade.threshold,
            "second_cost": cascade.second.cost,
            "second_variant": cascade.second.variant,
            "second_share": float(again.mean()),
            "mean_ms": float(total_ms.mean()),
            "p95_ms": float(np.percentile(total_ms, 95)),
        }
        cost = cascade.first.cost + float(again.mean()) * cascade.second.cost
        ms, name = float(np.mean(total_ms - preparing_ms)), cascade.first.network.name
        return Answers(cost, name, ms, Scores(self._scores), cascade.agreement, more=more)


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

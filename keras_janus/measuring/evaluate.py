"""A bundle's accuracy and time on the user's images. Nothing in the bundle changes."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core import outputs
from keras_janus.core.progress import Track
from keras_janus.core.quality import Level, share_interval
from keras_janus.datasets.image_lists import Entry
from keras_janus.measuring.measure import Bench
from keras_janus.media.inputs import input_pixels

logger = logging.getLogger("keras_janus")

_TWO_SIDED_95 = 1.96
_TIMED_FRAMES = 15


@dataclass(frozen=True)
class Answers:
    """One level's answer to each image. An embedding model's have only `agreement`, its cosine.

    `rank` is how many classes score above the true one, and -1 for an image without a label.
    """

    level: Level
    ms: float
    agreement: np.ndarray
    index: np.ndarray
    probability: np.ndarray
    rank: np.ndarray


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

    def figures(self, answers: Answers) -> dict[str, Any]:
        """One level's figures as JSON data, each with its 95% interval."""
        level, ranks = answers.level, answers.rank[answers.rank >= 0]
        cosines = self.manifest.output_kind == "embedding"
        agreement = _estimate("agreement", answers.agreement, cosines)
        if level.schedule == self.manifest.schedule and not level.variant:  # The reference.
            agreement = {"agreement": 1.0, "agreement_interval": [1.0, 1.0]}
        return {
            "cost": level.cost,
            "variant": level.variant,
            "runtime": self.runtime,
            "ms": answers.ms,
            "images": len(self.entries),
            "labelled": len(ranks),
            "measure": "cosine" if cosines else "same answer",
            **agreement,
            "calibrated_agreement": level.quality.agreement if level.quality.images else None,
            **_estimate("top1", ranks < 1),
            **_estimate("top5", ranks < 5),
        }

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The headings and rows that the terminal and the report show."""
        kind, rows = self.manifest.output_kind, []
        figures = [self.figures(answers) for answers in self.answers]
        shown = {"agreement": outputs.agreement_name(kind), "top1": "Top-1", "top5": "Top-5"}
        shown |= {"calibrated_agreement": "Calibrated"}
        shown = {k: x for k, x in shown.items() if any(row[k] is not None for row in figures)}
        for row in figures:
            cells = [row["variant"] or "exported", f"{row['cost']:.2f}", f"{row['ms']:.1f}"]
            for key in shown:
                low, high = row.get(f"{key}_interval", (0, 0))
                value, least, most = (outputs.figure(x, kind) for x in (row[key], low, high))
                cells.append(value + f" ({least} to {most})".replace("%", "") * (low < high))
            rows.append(cells)
        return ["Model", "Cost", "ms", *shown.values()], rows


def evaluate(
    bench: Bench,
    levels: Sequence[Level],
    entries: Sequence[Entry],
    truths: Sequence[int | None],
    track: Track,
) -> Evaluation:
    """Runs each level on each image, one image in memory at a time. A bad image is skipped."""
    manifest = bench.manifest
    plans = [bench.exported, *(bench.on_edge(x.schedule, x.variant) for x in levels)]
    read: list[int] = []
    timed: list[np.ndarray] = []
    rows = []
    for number in track(range(len(entries)), "Evaluating"):
        try:
            pixels = input_pixels(
                entries[number].path, manifest.preprocessing, manifest.image_shape
            )
        except ValueError as error:
            logger.warning("Skipped. %s", error)
            continue
        logits = np.array([found.logits for found in bench.run(pixels, plans)], np.float64)
        rows.append(_answer(logits[1:], logits[:1], truths[number], manifest.output_kind))
        read.append(number)
        if len(timed) < _TIMED_FRAMES:
            timed.append(pixels)
    if not read:
        raise ValueError(f"None of the {len(entries)} files could be read")
    frames = [timed[turn % len(timed)] for turn in range(_TIMED_FRAMES)]
    times = [[_frame_ms(bench, level, x) for level in levels] for x in track(frames, "Timing")]
    answers = [
        Answers(level, float(ms), agreement, index.astype(int), probability, rank.astype(int))
        for level, ms, (agreement, index, probability, rank) in zip(
            levels, np.median(times, axis=0), np.transpose(rows, (2, 1, 0)), strict=True
        )
    ]
    kept = [entries[number] for number in read], [truths[number] for number in read]
    return Evaluation(manifest, bench.engine.name, *kept, answers)


def _answer(
    logits: np.ndarray, reference: np.ndarray, truth: int | None, kind: outputs.OutputKind
) -> np.ndarray:
    """The columns of `Answers`, for one image under each level."""
    index = probability = rank = np.full(len(logits), -1.0)
    if kind != "embedding":
        index, probability = logits.argmax(axis=1), outputs.scores(logits, kind).max(axis=1)
    if truth is not None and logits.shape[1] > 1:
        rank = ((-logits).argsort(axis=1, kind="stable") == truth).argmax(axis=1)
    return np.array([outputs.agreement(logits, reference, kind), index, probability, rank])


def _frame_ms(bench: Bench, level: Level, pixels: np.ndarray) -> float:
    """The time from the resized image to the answer, once the runtime has this level's shapes."""
    for _ in range(2):
        started = time.perf_counter()
        frame = bench.manifest.frame(pixels, level.variant)
        bench.engine.run(frame, level.schedule, variant=level.variant)
    return 1e3 * (time.perf_counter() - started)


def _estimate(name: str, values: np.ndarray, cosines: bool = False) -> dict[str, Any]:
    if not len(values):
        return {name: None, f"{name}_interval": None}
    mean = float(values.mean())
    bounds = share_interval(mean, len(values), _TWO_SIDED_95)
    if cosines:
        half = _TWO_SIDED_95 * float(values.std()) / max(len(values) - 1, 1) ** 0.5
        bounds = max(mean - half, -1.0), min(mean + half, 1.0)
    return {name: mean, f"{name}_interval": list(bounds)}

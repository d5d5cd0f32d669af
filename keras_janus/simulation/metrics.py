"""The figures of one replay, and the columns in which they are shown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_janus.measuring.bench import Score, Scores
from keras_janus.simulation.outcomes import Outcomes
from keras_janus.simulation.simulator import Record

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


def metrics_of(records: Sequence[Record], outcomes: Outcomes, deadline_ms: float) -> dict[str, Any]:
    latency = np.array([record.latency_ms for record in records])
    on_time = latency <= deadline_ms
    scores: dict[str, float | None] = dict.fromkeys(["correct_on_time", "accuracy", "agreement"])
    if not outcomes.latency_only:
        lost = Score(0.0, np.inf)
        found = Scores([outcomes.score(r.image, r.answer) if r.answer else lost for r in records])
        agreeing = found.agreement  # An image without a label goes by this.
        correct = np.where(found.rank < 0, agreeing, found.rank == 0)
        means = (float(np.mean(each)) for each in (correct * on_time, correct, agreeing))
        scores = dict(zip(scores, means, strict=True))
    points = np.array([record.sent.point if record.sent else -1 for record in records])
    return {
        "frames": len(records),
        "measure": "accuracy" if outcomes.labelled else "agreement",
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


def headings(labelled: bool) -> list[str]:
    right, measure = ("Correct", "Accuracy") if labelled else ("Agreeing", "Agreement")
    return [heading.format(right=right, measure=measure) for heading, _ in _COLUMNS.values()]


def table_row(metrics: dict[str, Any]) -> list[str]:
    cells = ((metrics[key], form) for key, (_, form) in _COLUMNS.items())
    return ["-" if value is None else form.format(value) for value, form in cells]

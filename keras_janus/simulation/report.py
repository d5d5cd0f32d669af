"""The simulator's results as one self-contained HTML page."""

import base64
import io
import itertools
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_janus.core.files import write_atomically
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import relative_cost
from keras_janus.simulation.comparison import COLUMNS, Comparison, Replay, table_row
from keras_janus.simulation.simulator import EPISODE_FRAMES, Frame

_PLOTTED = {"mixed-jpeg": "#999999", "janus-paper": "#E69F00", "adaptive": "#0072B2"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; font-size: 1.15rem } img { width: 100% } .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left } .best { font-weight: 600; background: #eaf3fa }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem } dd { margin: 0 }
dt { font-weight: 600 }
"""


def write_report(path: Path, title: str, comparison: Comparison, replays: Sequence[Replay]) -> None:
    assumed = comparison.assumptions
    legend = "".join(
        f"<dt>{escape(p.name)}</dt><dd>{escape(p.summary)}</dd>" for p in comparison.policies
    )
    cells = itertools.groupby(replays, lambda replay: (replay.source.name, replay.deadline_ms))
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Simulation of {escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>Simulation of {escape(title)}</h1>
<p>All figures are <strong>simulated</strong>, from this machine's profile and
{len(comparison.outcomes.samples)} images. The edge is taken to be {assumed.edge_slowdown:.3g}
times as slow as this machine, and the cloud {assumed.cloud_speedup:.4g} times as fast. The
edge's plans then take {comparison.fastest_edge_ms:.0f} to {comparison.unpruned_edge_ms:.0f} ms.</p>
<dl>{legend}</dl>
{"".join(_section(list(cell), comparison.geometry) for _, cell in cells)}
</body></html>
"""
    write_atomically(path, page.encode(errors="replace"))


def _section(cell: list[Replay], geometry: Geometry) -> str:
    def score(replay: Replay) -> float:
        return replay.metrics["correct_on_time"] or -replay.metrics["missed"]

    source, best = cell[0].source, max(map(score, cell))
    head = "".join(f"<th>{escape(heading)}</th>" for heading, _, _ in COLUMNS)
    rows = "".join(
        ('<tr class="best">' if score(replay) == best else "<tr>")
        + "".join(f"<td>{escape(text)}</td>" for text in table_row(replay.metrics))
        + "</tr>"
        for replay in cell
    )
    picture = base64.b64encode(_plots(cell, geometry)).decode()
    return (
        f"<h2>{escape(source.name)} at {cell[0].deadline_ms:g} ms</h2>"
        f"<p>{escape(' '.join([source.understood + '.', *source.warnings]))}</p>"
        f'<div class="scroll"><table><tr>{head}</tr>{rows}</table></div>'
        f'<img src="data:image/png;base64,{picture}" alt="Bandwidth and the chosen plan over '
        'time, then latency, pruning and split point against bandwidth">'
    )


def _plots(cell: list[Replay], geometry: Geometry) -> bytes:
    figure = Figure(figsize=(11, 7), layout="constrained")
    rows = [["link"] * 3, ["point"] * 3, ["cost"] * 3, ["latency", "pruning", "split"]]
    axes = figure.subplot_mosaic(rows, height_ratios=[1, 1, 1, 2.2])  # type: ignore[arg-type]
    times = np.array([frame.start_ms for frame in cell[0].frames])
    mbps = np.array([cell[0].source.trace.mbps_at(time) for time in times])
    seconds = np.arange(len(times)) * max(cell[0].deadline_ms, 100) / 1e3
    axes["link"].fill_between(seconds, mbps, step="post", color="#56B4E9", linewidth=0)
    for replay in cell:
        if colour := _PLOTTED.get(replay.policy.name):
            dots = {"s": 7, "color": colour, "alpha": 0.6, "linewidths": 0}
            _scatter(axes, replay.frames, seconds, mbps, geometry, dots, replay.policy.name)
    axes["latency"].axhline(cell[0].deadline_ms, color="#D55E00", linewidth=1, label="deadline")
    point_label = f"Split point\n(0 cloud, {geometry.edge_only} edge)"
    axes["link"].set(ylabel="Uplink\n(Mbit/s)")
    axes["point"].set(ylabel=point_label)
    axes["cost"].set(
        ylabel="Work\npruned (%)", xlabel=f"Seconds, in episodes of {EPISODE_FRAMES} frames"
    )
    axes["latency"].set(ylabel="Latency (ms)", yscale="log")
    axes["pruning"].set(ylabel="Work pruned (%)")
    axes["split"].set(ylabel=point_label)
    for name in ("point", "cost"):
        axes[name].sharex(axes["link"])
    for name in ("latency", "pruning", "split"):
        axes[name].set_xscale("symlog", linthresh=1)
        axes[name].set(xlabel="Uplink (Mbit/s)", xlim=(-0.1, 1.5 * mbps.max() + 1))
    entries = axes["latency"].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=4, frameon=False, markerscale=3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _scatter(
    axes: dict[str, Axes],
    frames: list[Frame],
    seconds: np.ndarray,
    mbps: np.ndarray,
    geometry: Geometry,
    dots: dict,
    label: str,
) -> None:
    pruned = {s: 100 * (1 - relative_cost(s, geometry)) for s in {f.plan.schedule for f in frames}}
    saved, points = [pruned[f.plan.schedule] for f in frames], [f.plan.point for f in frames]
    axes["point"].scatter(seconds, points, **dots)
    axes["cost"].scatter(seconds, saved, **dots)
    axes["latency"].scatter(mbps, [frame.latency_ms for frame in frames], label=label, **dots)
    axes["pruning"].scatter(mbps, saved, **dots)
    axes["split"].scatter(mbps, points, **dots)

"""The picture of one trace at one deadline."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from keras_janus.simulation.comparison import Replay
from keras_janus.simulation.metrics import headings
from keras_janus.simulation.simulator import EPISODE_FRAMES, Record

_FATES = {
    "Kept on the edge": "#56B4E9",
    "Sent as an image": "#009E73",
    "Cut in the middle": "#CC79A7",
    "Sent, but the edge answered": "#F0E442",
    "Late": "#D55E00",
}
_DETAILED, _INK = "adaptive", "#0072B2"


def draw(cell: Sequence[Replay], edge_only: int) -> bytes:
    """Each policy has a row of its own, so that no colour covers another."""
    figure = Figure(figsize=(11, 8), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[1.25, 1])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    link, fates = top.subplots(2, sharex=True, height_ratios=[1, 2.4])
    source, frames = cell[0].source, len(cell[0].records)
    mbps = np.array([source.trace.mbps_at(record.start_ms) for record in cell[0].records])
    link.stairs(mbps, fill=True, color="#999999")
    link.set(ylabel="Uplink\n(Mbit/s)")
    rows = [[_fate(record, replay.deadline_ms) for record in replay.records] for replay in cell]
    colours, extent = ListedColormap(list(_FATES.values())), (0, frames, len(cell) - 0.5, -0.5)
    fates.imshow(
        rows, colours, aspect="auto", interpolation="nearest", vmin=-0.5, vmax=4.5, extent=extent
    )
    fates.hlines(np.arange(len(cell) - 1) + 0.5, 0, frames, color="white", linewidth=2)
    fates.set_yticks(range(len(cell)), [replay.policy.name for replay in cell])
    fates.set(xlabel=f"Frame, in episodes of {EPISODE_FRAMES}")
    keys = [Patch(color=colour, label=name) for name, colour in _FATES.items()]
    top.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    score, *details = bottom.subplots(1, 4, width_ratios=[1.3, 1, 1, 1])
    _scores(score, cell)
    _details(details, next(r for r in cell if r.policy.name == _DETAILED), mbps, edge_only)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _fate(record: Record, deadline_ms: float) -> int:
    if record.latency_ms > deadline_ms:
        return 4
    if record.sent is None:
        return 0
    return 3 if record.answer != record.sent else 2 if record.sent.point else 1


def _scores(axes: Axes, cell: Sequence[Replay]) -> None:
    figures = [replay.metrics for replay in cell]
    if figures[0]["correct_on_time"] is None:
        name, shares = "On time", [1 - each["missed"] for each in figures]
    else:
        name = headings(figures[0]["measure"] == "accuracy")[1]
        shares = [each["correct_on_time"] for each in figures]
    bars = axes.barh([each["policy"] for each in figures], 100 * np.array(shares), color=_INK)
    axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=9)
    axes.set(xlabel=f"{name} (%)", xlim=(0, 125), xticks=[0, 50, 100])
    axes.invert_yaxis()


def _details(all_axes: Sequence[Axes], replay: Replay, mbps: np.ndarray, edge_only: int) -> None:
    latency, work, split = all_axes
    dots: dict[str, Any] = {"s": 8, "color": _INK, "linewidths": 0}
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    latency.scatter(mbps, [record.latency_ms for record in replay.records], **dots)
    latency.axhline(replay.deadline_ms, color=_FATES["Late"], linewidth=1)
    latency.set(ylabel="Latency (ms), and the deadline", ylim=(0, None))
    work.scatter(mbps, [100 * record.plan.cost for record in replay.records], **dots)
    work.set(ylabel="Work (% of unpruned)", ylim=(0, 105))
    split.scatter(mbps, [record.plan.point for record in replay.records], **dots)
    split.set(ylabel=f"Split point (0 image, {edge_only} edge)", ylim=(-0.5, edge_only + 0.5))
    split.yaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in all_axes:
        axes.set_xscale("symlog", linthresh=1)
        axes.set(title=_DETAILED, xlabel="Uplink (Mbit/s)", xlim=(-0.1, 1.5 * mbps.max() + 1))
        axes.xaxis.set_major_formatter(plain)
        axes.xaxis.set_minor_formatter(NullFormatter())

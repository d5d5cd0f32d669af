"""Writes rows into README.md, each table between its two marks, and draws the front page's plot."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

README = Path(__file__).with_name("README.md")
PLOT = Path(__file__).parents[1] / "docs" / "images" / "create.png"
SETTING = "commit", "cpu", "cores", "litert", "seed"
SHARES = "top1", "agreement", "passes", "refused", "kept", "missed", "share", "right", "computed"


def publish(rows):
    settings = [dict(x) for x in {tuple((key, row.pop(key)) for key in SETTING) for row in rows}]
    if len(settings) != 1:
        raise SystemExit(f"All rows must be of one commit and machine. Received: {settings}")
    tables = defaultdict(list, setting=settings)
    for row in rows:
        tables[row.pop("table")].append(row)

    def filled(match):
        return f"{match[1]}\n{markdown(tables[match[2]])}\n{match[3]}"

    README.write_text(re.sub(r"(?s)(<!-- (\S+) -->).*?(<!-- end -->)", filled, README.read_text()))
    plot([row for row in tables["own"] if row["threads"] == 1])


def markdown(rows):
    keys = list(dict.fromkeys(key for row in rows for key in row))
    headings = [key.replace("_", " ").replace("top1", "top-1") for key in keys]
    cells = [[cell(key, row.get(key)) for key in keys] for row in rows]
    return "".join(f"\n| {' | '.join(x)} |" for x in (headings, ["---"] * len(keys), *cells)) + "\n"


def cell(key, value):
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if key.endswith(SHARES):
        return f"{value:.1%}"
    return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"


def plot(rows):
    from matplotlib.figure import Figure

    def point(model):
        ms, top1 = np.mean([(x["ms"], x["top1"]) for x in rows if x["model"] == model], axis=0)
        return ms, 100 * top1

    ours = {name: point(name) for name in ("Small network", "mean_cost=0.08", "Default")}
    peers = {name: point(name) for name in ("MobileNetV3", "SigLIP")}
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for points, style, colour, label in (
        (ours, "o-", "#0072B2", "create"),
        (peers, "s", "#D55E00", "Labelled photos only"),
    ):
        axes.plot(*zip(*points.values(), strict=True), style, color=colour, label=label)
        for name, place in points.items():
            axes.annotate(name, place, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Mean ms a photo, on one thread", ylabel="Mean top-1 (%)")
    axes.set_xticks(ticks := [3, 10, 30, 100, 300], map(str, ticks))
    axes.margins(0.15)
    axes.legend(loc="lower center")
    figure.savefig(PLOT, dpi=110)

"""The simulator's results as one self-contained HTML page."""

import base64
import itertools
from collections.abc import Sequence
from html import escape
from pathlib import Path

from keras_janus.core.files import write_atomically
from keras_janus.simulation.comparison import Comparison, Replay
from keras_janus.simulation.metrics import headings, table_row
from keras_janus.simulation.plots import draw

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
times as slow as this machine, and the cloud {assumed.cloud_speedup:.4g} times as fast, with
{assumed.server_load:.0%} of it busy with other work. The edge's plans then take
{comparison.fastest_edge_ms:.0f} to {comparison.unpruned_edge_ms:.0f} ms.</p>
<dl>{legend}</dl>
{"".join(_section(list(cell), comparison) for _, cell in cells)}
</body></html>
"""
    write_atomically(path, page.encode(errors="replace"))


def _section(cell: list[Replay], comparison: Comparison) -> str:
    def score(replay: Replay) -> float:
        return replay.metrics["correct_on_time"] or -replay.metrics["missed"]

    source, best = cell[0].source, max(map(score, cell))
    head = "".join(
        f"<th>{escape(heading)}</th>" for heading in headings(comparison.outcomes.labelled)
    )
    rows = "".join(
        ('<tr class="best">' if score(replay) == best else "<tr>")
        + "".join(f"<td>{escape(text)}</td>" for text in table_row(replay.metrics))
        + "</tr>"
        for replay in cell
    )
    picture = base64.b64encode(draw(cell, comparison.geometry.edge_only)).decode()
    return (
        f"<h2>{escape(source.name)} at {cell[0].deadline_ms:g} ms</h2>"
        f"<p>{escape(' '.join([source.understood + '.', *source.warnings]))}</p>"
        f'<div class="scroll"><table><tr>{head}</tr>{rows}</table></div>'
        f'<img src="data:image/png;base64,{picture}" alt="The link and the fate of each frame '
        'by policy; the scores; and latency, work and split point against bandwidth">'
    )

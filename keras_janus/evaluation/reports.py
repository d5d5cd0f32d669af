"""An evaluation, and a comparison of policies, each as one self-contained HTML page."""

import base64
import io
import itertools
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from keras_janus.core.terminal import cost_text
from keras_janus.evaluation.comparison import Comparison, Replay, policy_table
from keras_janus.evaluation.evaluator import Answers, Evaluation, table
from keras_janus.evaluation.simulator import EPISODE_FRAMES, Record
from keras_janus.media.codecs import Picture
from keras_janus.media.inputs import input_pixels

_CONFUSIONS = 10
_PICTURES = 12
_OPEN_CLASSES = 15
_FATES = {
    "Kept on the edge": "#56B4E9",
    "Sent as an image": "#009E73",
    "Cut in the middle": "#CC79A7",
    "Sent, but the edge answered": "#F0E442",
    "Late": "#D55E00",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .3rem; font-size: 1.15rem } img { width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
td { overflow-wrap: break-word } .number { text-align: right; white-space: nowrap }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: 1rem }
figure { margin: 0; font-size: 13px } small { color: #555 } summary { margin: .6rem 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem } dd { margin: 0 }
dt, .best { font-weight: 600 } .best { background: #eaf3fa } th { white-space: nowrap }
"""


def _page(title: str, body: str) -> bytes:
    """The frame of every report. `body` is HTML."""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
{body}
</body></html>
""".encode(errors="backslashreplace")


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1, best: Container[int] = ()
) -> str:
    """The first `text` columns are aligned left, and the rows numbered in `best` stand out."""

    def line(tag: str, cells: Sequence[str], marked: bool = False) -> str:
        starts = [tag] * text + [f'{tag} class="number"'] * (len(cells) - text)
        inner = "".join(f"<{x}>{escape(y)}</{tag}>" for x, y in zip(starts, cells, strict=True))
        return f'<tr class="best">{inner}</tr>' if marked else f"<tr>{inner}</tr>"

    body = "".join(line("td", row, number in best) for number, row in enumerate(rows))
    return f"<div><table>{line('th', headings)}{body}</table></div>"


def _figure(figure: Figure, description: str) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return _image("png", buffer.getvalue(), description)


def evaluation_page(name: str, evaluation: Evaluation) -> bytes:
    """The classes and the mistakes are those of one level: see `_shown`."""
    answers, images = _shown(evaluation), len(evaluation.entries)
    labelled = int((answers.scores.rank >= 0).sum())
    cosines = not evaluation.manifest.task.has_classes
    measure = (
        "Cosine is the mean cosine between a level's vector and the exported model's."
        if cosines
        else "Agreement is the share of images that get the exported model's answer."
    )
    details = _mistakes(evaluation, answers) if labelled else _changes(evaluation, answers)
    body = f"""<p>{images:,} images, {labelled:,} with labels.
Cost is a share of the unpruned model's work.
{measure} Times are this machine's, on {escape(evaluation.runtime)}. Brackets and bars are 95%
intervals. On images that the model was trained on, these figures are overestimates.</p>
<h2>Accuracy against time</h2>
{_figure(_plot(evaluation), "Each level's accuracy against its time")}
{_table(*table(evaluation.rows(), evaluation.manifest.task))}
{details}"""
    return _page(f"Evaluation of {name}", body)


def _shown(evaluation: Evaluation) -> Answers:
    """The costliest level. Without labels it makes no mistakes, so then the one nearest 0.5."""
    if (evaluation.answers[0].scores.rank >= 0).any():
        return max(evaluation.answers, key=lambda answers: answers.cost)
    return min(evaluation.answers, key=lambda answers: abs(answers.cost - 0.5))


def _mistakes(evaluation: Evaluation, answers: Answers) -> str:
    label, at = evaluation.label, f"at cost {answers.cost:.2f}"
    truths = np.array([-1 if truth is None else truth for truth in evaluation.truths])
    wrong = np.flatnonzero(answers.scores.rank > 0)
    totals, right = Counter(truths[truths >= 0]), Counter(truths[answers.scores.rank == 0])
    classes = sorted(totals, key=lambda c: (right[c] / totals[c], -totals[c], c))
    rows = [
        [label(c), f"{right[c] / totals[c]:.0%}", f"{right[c]} of {totals[c]}"] for c in classes
    ]
    headings = ["Class", "Top-1", "Images right"]
    page = f"<h2>Each class {at}, weakest first</h2>" + _table(headings, rows[:_OPEN_CLASSES])
    if rest := rows[_OPEN_CLASSES:]:
        summary = f"<summary>{len(rest)} more</summary>"
        page += f"<details>{summary}{_table(headings, rest)}</details>"
    if not len(wrong):
        return f"{page}<p>No image was answered wrongly {at}.</p>"
    pairs = Counter(zip(truths[wrong], answers.scores.answer[wrong], strict=True))
    rows = [[*map(label, pair), str(count)] for pair, count in pairs.most_common(_CONFUSIONS)]
    page += f"<h2>The commonest confusions {at}</h2>"
    page += _table(["True class", "Answer", "Images"], rows, text=2)
    surest = sorted(wrong.tolist(), key=lambda image: -answers.scores.probability[image])
    return (
        f"{page}<h2>The worst mistakes {at}</h2><p>The most confident of {len(wrong)} wrong "
        "answers, as the model saw the images. Wrong labels show up here too.</p>"
        f"{_pictures(evaluation, answers, surest)}"
    )


def _changes(evaluation: Evaluation, answers: Answers) -> str:
    """Without labels: the images whose outputs are furthest from the exported model's."""
    order = np.lexsort([-answers.scores.probability, answers.scores.agreement])
    changed = [image for image in order if not np.isclose(answers.scores.agreement[image], 1)]
    heading = f"<h2>Where cost {answers.cost:.2f} differs most from the exported model</h2>"
    return heading + _pictures(evaluation, answers, changed) if changed else ""


def _pictures(evaluation: Evaluation, answers: Answers, images: Sequence[int]) -> str:
    manifest, scores, figures = evaluation.manifest, answers.scores, []
    for image in images[:_PICTURES]:
        caption = f"Cosine {scores.agreement[image]:.3f}"
        if manifest.task.has_classes:
            answer = escape(evaluation.label(scores.answer[image]))
            caption = f"<b>{answer}</b>, {scores.probability[image]:.0%}"
        if (truth := evaluation.truths[image]) is not None:
            caption += f"<br>True: {escape(evaluation.label(truth))}"
        entry = evaluation.entries[image]
        pixels = input_pixels(entry.path, manifest.preprocessing, manifest.image_shape)
        still = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
        figures.append(
            f"<figure>{_image('jpeg', Picture('JPEG').encode(still), entry.name)}"
            f"<figcaption>{caption}<br><small>{escape(entry.name)}</small></figcaption></figure>"
        )
    return f'<div class="pictures">{"".join(figures)}</div>'


def _plot(evaluation: Evaluation) -> Figure:
    rows = evaluation.rows()
    cosines = not evaluation.manifest.task.has_classes
    panels = {"top1": "Top-1 (%)"} if rows[0]["labelled"] else {}
    panels["agreement"] = "Cosine" if cosines else "Agreement (%)"
    figure, scale = Figure((10, 3.6), 130, layout="constrained"), 1 if cosines else 100
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name in dict.fromkeys(map(_series, rows)):
            own = sorted((row for row in rows if _series(row) == name), key=lambda row: row["ms"])
            values = scale * np.array([row[key] for row in own])
            bounds = scale * np.transpose([row[f"{key}_interval"] for row in own])
            times, form = [row["ms"] for row in own], "s-" if "mean_cost" in own[0] else "o"
            axes.errorbar(times, values, abs(bounds - values), fmt=form, linewidth=0.8, label=name)
        for row in rows:
            place = row["ms"], scale * row[f"{key}_interval"][0]
            style = {"textcoords": "offset points", "ha": "center", "va": "top", "size": 8}
            axes.annotate(cost_text(row["cost"]), place, (0, -2), **style)
        axes.set(xlabel="Milliseconds a frame. A point's label is its cost", ylabel=panels[key])
        axes.margins(0.06, 0.12)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="lower right")
    return figure


def _series(row: dict[str, Any]) -> str:
    return "cascades" if "mean_cost" in row else row["variant"] or "exported"


def _image(kind: str, data: bytes, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'


def comparison_page(name: str, comparison: Comparison, replays: Sequence[Replay]) -> bytes:
    assumed = comparison.assumptions
    legend = "".join(
        f"<dt>{escape(p.name)}</dt><dd>{escape(p.summary)}</dd>" for p in comparison.policies
    )
    cells = itertools.groupby(replays, lambda replay: (replay.source.name, replay.deadline_ms))
    body = f"""<p>All figures are <strong>simulated</strong>, from this machine's profile and
{len(comparison.outcomes.samples)} images. The edge is taken to be {assumed.edge_slowdown:.3g}
times as slow as this machine, and the cloud {assumed.cloud_speedup:.4g} times as fast, with
{assumed.server_load:.0%} of it busy with other work. The edge's plans then take
{comparison.fastest_edge_ms:.0f} to {comparison.unpruned_edge_ms:.0f} ms.</p>
<dl>{legend}</dl>
{"".join(_section(list(cell)) for _, cell in cells)}"""
    return _page(f"Simulation of {name}", body)


def _section(cell: list[Replay]) -> str:
    source, rows = cell[0].source, [replay.metrics for replay in cell]
    scores = [row["correct_on_time"] or -row["missed"] for row in rows]
    best = [number for number, score in enumerate(scores) if score == max(scores)]
    return (
        f"<h2>{escape(source.name)} at {cell[0].deadline_ms:g} ms</h2>"
        f"<p>{escape(' '.join([source.understood + '.', *source.warnings]))}</p>"
        + _table(*policy_table(rows), best=best)
        + _figure(_draw(cell), "The link's rate, and the fate of each frame by policy")
    )


def _draw(cell: Sequence[Replay]) -> Figure:
    """Each policy has a row of its own, so that no colour covers another."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    link, fates = figure.subplots(2, sharex=True, height_ratios=[1, 2.4])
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
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def _fate(record: Record, deadline_ms: float) -> int:
    if record.latency_ms > deadline_ms:
        return 4
    if record.sent is None:
        return 0
    return 3 if record.answer != record.sent else 2 if record.sent.point else 1

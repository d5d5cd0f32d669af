"""An evaluation as one self-contained HTML page."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_janus.codecs.pictures import Picture
from keras_janus.core.files import write_atomically
from keras_janus.core.terminal import cost_text
from keras_janus.measuring.evaluate import Answers, Evaluation, table
from keras_janus.media.inputs import input_pixels

_CONFUSIONS = 10
_PICTURES = 12
_OPEN_CLASSES = 15
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .3rem; font-size: 1.15rem } img { width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
td { overflow-wrap: break-word } .number { text-align: right; white-space: nowrap }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: 1rem }
figure { margin: 0; font-size: 13px } small { color: #555 } summary { margin: .6rem 0 }
"""


def write_report(path: Path, title: str, evaluation: Evaluation) -> None:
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
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Evaluation of {escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>Evaluation of {escape(title)}</h1>
<p>{images:,} images, {labelled:,} with labels. Cost is a share of the unpruned model's work.
{measure} Times are this machine's, on {escape(evaluation.runtime)}. Brackets and bars are 95%
intervals. Images that the model was trained on flatter these figures.</p>
<h2>Accuracy against time</h2>
{_image("png", _plot(evaluation), "Each level's accuracy against its time")}
{_table(*table(evaluation.rows(), evaluation.manifest.task))}
{details}
</body></html>
"""
    write_atomically(path, page.encode(errors="backslashreplace"))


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
    page = f"<h2>Each class {at}, weakest first</h2>{_table(headings, rows[:_OPEN_CLASSES])}"
    if rest := rows[_OPEN_CLASSES:]:
        page += f"<details><summary>{len(rest)} more</summary>{_table(headings, rest)}</details>"
    if not len(wrong):
        return f"{page}<p>No image was answered wrongly {at}.</p>"
    pairs = Counter(zip(truths[wrong], answers.scores.answer[wrong], strict=True)).most_common(
        _CONFUSIONS
    )
    rows = [[label(true), label(given), str(count)] for (true, given), count in pairs]
    page += f"<h2>The commonest confusions {at}</h2>"
    page += _table(["True class", "Answer", "Images"], rows, text=2)
    surest = sorted(wrong.tolist(), key=lambda image: -answers.scores.probability[image])
    captions = {
        image: f"<b>{escape(label(answers.scores.answer[image]))}</b>, "
        f"{answers.scores.probability[image]:.0%}<br>True: {escape(label(truths[image]))}"
        for image in surest[:_PICTURES]
    }
    return (
        f"{page}<h2>The worst mistakes {at}</h2><p>The most confident of {len(wrong)} wrong "
        "answers, as the model saw the images. Wrong labels show up here too.</p>"
        f"{_pictures(evaluation, captions)}"
    )


def _changes(evaluation: Evaluation, answers: Answers) -> str:
    """Without labels: the images whose outputs are furthest from the exported model's."""
    order = np.lexsort([-answers.scores.probability, answers.scores.agreement])[:_PICTURES]
    captions = {
        image: f"Cosine {answers.scores.agreement[image]:.3f}"
        if not evaluation.manifest.task.has_classes
        else f"<b>{escape(evaluation.label(answers.scores.answer[image]))}</b>, "
        f"{answers.scores.probability[image]:.0%}"
        for image in order
        if not np.isclose(answers.scores.agreement[image], 1)
    }
    heading = f"<h2>Where cost {answers.cost:.2f} differs most from the exported model</h2>"
    return heading + _pictures(evaluation, captions) if captions else ""


def _pictures(evaluation: Evaluation, captions: dict[int, str]) -> str:
    manifest, figures = evaluation.manifest, []
    for image, caption in captions.items():
        entry = evaluation.entries[image]
        pixels = input_pixels(entry.path, manifest.preprocessing, manifest.image_shape)
        still = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
        figures.append(
            f"<figure>{_image('jpeg', Picture('JPEG').encode(still), entry.name)}"
            f"<figcaption>{caption}<br><small>{escape(entry.name)}</small></figcaption></figure>"
        )
    return f'<div class="pictures">{"".join(figures)}</div>'


def _plot(evaluation: Evaluation) -> bytes:
    rows = evaluation.rows()
    cosines = not evaluation.manifest.task.has_classes
    panels = {"top1": "Top-1 (%)"} if rows[0]["labelled"] else {}
    panels["agreement"] = "Cosine" if cosines else "Agreement (%)"
    figure, scale = Figure(figsize=(10, 3.6), layout="constrained"), 1 if cosines else 100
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
        axes.set(
            xlabel="Milliseconds a frame. Each point is labelled with its cost", ylabel=panels[key]
        )
        axes.margins(0.06, 0.12)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="lower right")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _series(row: dict[str, Any]) -> str:
    return "cascades" if "mean_cost" in row else row["variant"] or "exported"


def _image(kind: str, data: bytes, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> str:
    """The first `text` columns are aligned left."""

    def line(tag: str, cells: Sequence[str]) -> str:
        starts = [tag] * text + [f'{tag} class="number"'] * (len(cells) - text)
        pairs = zip(starts, cells, strict=True)
        return f"<tr>{''.join(f'<{start}>{escape(cell)}</{tag}>' for start, cell in pairs)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<div><table>{line('th', headings)}{body}</table></div>"

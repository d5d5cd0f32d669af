"""Answers as the rows of a CSV file."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from keras_janus.core.files import write_atomically

if TYPE_CHECKING:
    from keras_janus.measuring.evaluate import Evaluation

COLUMNS = ("file", "cost", "true_index", "index", "label", "probability", "variant")
# A spreadsheet may begin a cell after any of these marks, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])|^(?=[\t\r])""")


def write_predictions(path: Path, evaluation: "Evaluation") -> None:
    """A row for each image and level, in the list's order."""
    rows = [csv_row(COLUMNS)]
    for image, (entry, truth) in enumerate(zip(evaluation.entries, evaluation.truths, strict=True)):
        for answers in evaluation.answers:
            index, probability = answers.scores.answer[image], answers.scores.probability[image]
            answer = index, evaluation.label(index), probability
            rows.append(csv_row(cells(entry.name, answers.cost, truth, *answer, answers.variant)))
    write_atomically(path, b"".join(rows))


def cells(
    name: str,
    cost: float | None,
    truth: int | None,
    index: int | None = None,
    label: str = "",
    probability: float | None = None,
    variant: str | None = None,
) -> list[object]:
    """One answer under `COLUMNS`."""
    share = None if probability is None else f"{probability:.6g}"
    return [as_text(name), cost, truth, index, as_text(label), share, as_text(variant or "")]


def csv_row(row: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(row)
    return text.getvalue().encode()


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run, and escapes for what is not UTF-8."""
    return _FORMULA.sub("'", cell).encode(errors="backslashreplace").decode()

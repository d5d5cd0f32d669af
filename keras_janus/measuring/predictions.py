"""An evaluation's answers as a CSV file."""

import csv
import io
import re
from pathlib import Path

from keras_janus.core.files import write_atomically
from keras_janus.measuring.evaluate import Evaluation

COLUMNS = ("file", "cost", "true_index", "index", "label", "probability", "variant")
# A spreadsheet may begin a cell after any of these marks, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])|^(?=[\t\r])""")


def write_predictions(path: Path, evaluation: Evaluation) -> None:
    """A row for each image and level, in the list's order."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for image, (entry, truth) in enumerate(zip(evaluation.entries, evaluation.truths, strict=True)):
        for answers in evaluation.answers:
            index, probability = answers.scores.answer[image], answers.scores.probability[image]
            answer = [index, _as_text(evaluation.label(index)), f"{probability:.6g}"]
            writer.writerow([_as_text(entry.name), answers.cost, truth, *answer, answers.variant])
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def _as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", cell)

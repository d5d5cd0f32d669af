"""A list's columns that are neither files nor plain labels: splits, and one column a class."""

import logging
from collections.abc import Sequence

from keras_janus.datasets.entries import Split, split_named
from keras_janus.datasets.tables import Row, describe, vocabulary, words

logger = logging.getLogger("keras_janus")

_SPLIT = vocabulary("split splits set subset partition usage phase stage dataset")
_YES = vocabulary("1 1.0 1,0 true yes")
_YES_OR_NO = _YES | vocabulary("0 0.0 0,0 false no") | {""}
# A spreadsheet saves `False` in its own language.
_NOT_MARKED = _YES_OR_NO - _YES | vocabulary("falsch faux falso onwaar falskt usann fałsz ложь")


def split_column(
    headings: Sequence[str], rows: Sequence[Row], columns: Sequence[int]
) -> tuple[int | None, list[Split | None]]:
    """Which of `columns` names the splits, if any does, and each row's split."""
    for column in columns:
        heading = words(headings[column]) if column < len(headings) else []
        cells = [row.cell(column).casefold() for row in rows]
        values, headed = set(cells), bool(_SPLIT.intersection(heading))
        # As fastai's `is_valid`.
        flagged = heading[:1] == ["is"] and split_named(" ".join(heading[1:]), loosely=True)
        if flagged and values <= _YES_OR_NO:
            unflagged: Split = "test" if flagged == "train" else "train"
            return column, [flagged if cell in _YES else unflagged for cell in cells]
        named = {x: split_named(x, loosely=headed) for x in values - {""} if len(values) <= 20}
        kinds, unknown = set(named.values()) - {None}, sorted(x for x in named if not named[x])
        certain = bool({"split", "partition"}.intersection(heading))
        if certain and unknown:
            logger.warning(
                "A split must be train, val or test. The column %s has %r",
                describe(headings, [column]),
                unknown[0],
            )
        if len(kinds) >= (1 if headed else 2) and (certain or not unknown):
            return column, [named.get(cell) for cell in cells]
    return None, [None] * len(rows)


def marked_unknown(headings: Sequence[str], rows: Sequence[Row], labels: int | None) -> set[int]:
    """The lines whose cell in the column `labels` is only a guess, in predictions that we wrote.

    A photo that the model calls unknown still has the nearest class under `label` and `index`.
    """
    names = [heading.casefold() for heading in headings]
    guessed = [i for i, name in enumerate(names) if name in ("label", "index")]
    if "unknown" not in names or labels not in guessed:
        return set()
    marks = names.index("unknown")
    lines = {row.line for row in rows if row.cell(marks).casefold() not in _NOT_MARKED}
    if lines:
        logger.warning(
            "%d rows are marked unknown, such as line %d, and so have no label. To use one, "
            "correct its label and clear its cell under `unknown`",
            len(lines),
            min(lines),
        )
    return lines


def one_hot_labels(
    headings: Sequence[str], rows: Sequence[Row], columns: Sequence[int], labels: Sequence[int]
) -> list[list[str]] | None:
    """Each row's classes, if the list has a column of 0 and 1 for each.

    `labels` are the columns whose headings look like that of labels. A class may be `target`.
    """
    marks = [
        column
        for column in columns
        if any(headings[column : column + 1])
        and all(row.cell(column).casefold() in _YES_OR_NO for row in rows)
    ]
    if len(marks) < 2 or any(x not in marks or "label" in words(headings[x]) for x in labels):
        return None
    found = [[headings[x] for x in marks if row.cell(x).casefold() in _YES] for row in rows]
    single = sum(len(names) == 1 for names in found) / len(rows)
    return found if single > (0.8 if labels else 0.5) else None

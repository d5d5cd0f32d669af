"""Which columns of a list hold the files, the labels and the splits."""

import logging
import re

from keras_janus.datasets import tables
from keras_janus.datasets.entries import Split, split_named
from keras_janus.datasets.tables import TOP_ROWS, Row, Table, vocabulary, words
from keras_janus.media.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES

logger = logging.getLogger("keras_janus")

_SUFFIX = "(?:{})".format("|".join(map(re.escape, sorted(IMAGE_SUFFIXES | VIDEO_SUFFIXES))))
_FILE_NAME = re.compile(rf".{_SUFFIX}$", re.IGNORECASE)
_FILE_THEN_SPACE = re.compile(rf'([^,;|\t]+?{_SUFFIX})"? +([^\s,;|].*)', re.IGNORECASE)

_PATH = vocabulary("path paths filepath filepaths imagepath imgpath fullpath pfad chemin ruta")
_FILE = vocabulary("file files filename filenames fname datei dateiname fichier archivo 文件名")
_IMAGE = vocabulary(
    "image images img photo photos picture video videos clip imagename imageid bild imagen"
)
_NOT_FILE = vocabulary(
    "mask thumbnail thumb size width height type format count label labels class"
)
_LABEL = vocabulary(
    "label labels class classes target classid classname labelid labelname klasse classe clase 标签"
)
_KIND = vocabulary(
    "category categories species breed diagnosis synset wnid y kategorie catégorie categoría 类别 "
    "choice"
)
_TRUE = vocabulary("true truth ground groundtruth gt actual correct")
_FILLER = vocabulary("id ids idx index name names number no nr num code text str full relative rel")
_NOT_LABEL = vocabulary(
    "predicted prediction pred confidence conf score prob probability count weight source "
    "annotator time date path file"
)
_SPLIT = vocabulary("split splits set subset partition usage phase stage dataset")
_YES = vocabulary("1 1.0 1,0 true yes")
_YES_OR_NO = _YES | vocabulary("0 0.0 0,0 false no") | {""}
# A spreadsheet saves `False` in its own language.
_NOT_MARKED = _YES_OR_NO - _YES | vocabulary("falsch faux falso onwaar falskt usann fałsz ложь")


class NoLabelColumnError(ValueError):
    """No column of a list is plainly that of labels, though some could be."""


def is_file_name(cell: str) -> bool:
    return bool(_FILE_NAME.search(cell))


def read_table(text: str, options: tuple[str | None, ...]) -> Table:
    """`options` are the headings that the user has named."""
    lines = tables.top_lines(text)
    spaced = [x for x in lines if _FILE_THEN_SPACE.match(x[:1000]) and not is_file_name(x)]
    at_spaces = 2 * len(spaced) > len(lines)
    rows = tables.split_rows(text, " " if at_spaces else tables.delimiter_of(text) or ",")
    with_files = (
        i
        for i, x in enumerate(rows[:TOP_ROWS])
        if not x.comment and any(map(is_file_name, x.cells))
    )
    ranks = _file_rank, _label_rank
    table = tables.find_table(rows, next(with_files, None), ranks, options, at_spaces)
    rejoin = at_spaces and not any(table.headings[2:])
    return Table(table.header[:1], list(map(_rejoined, table.rows)) if rejoin else table.rows)


def _rejoined(row: Row) -> Row:
    """Split at spaces, `my cat.jpg tiger cat` is still one file and one label."""
    end = next((i + 1 for i, cell in enumerate(row.cells) if is_file_name(cell)), len(row.cells))
    name, rest = " ".join(row.cells[:end]), row.cells[end:]
    return Row(row.line, [name, *(rest if all(map(tables.is_number, rest)) else [" ".join(rest)])])


def read_columns(
    table: Table, file_option: str | None, label_option: str | None
) -> tuple[list[str], list[list[str]], list[Split | None]]:
    """Each row's file, its labels, which are none, one or several, and its split."""
    if not table.rows:
        raise ValueError("no row names an image file")
    files = _file_column(table, file_option)
    named = (
        None if tables.is_none(label_option) else table.choose("--label-column", label_option, [])
    )
    free = [i for i in table.columns if i not in (files, named)]
    splits: list[Split | None] = [None] * len(table.rows)
    for column in free:
        # Under `label`, "train" and "test" are classes. Under `category`, they may be splits.
        if _label_rank(table.headings[column]) < 3 and (found := _splits_in(table, column)):
            splits = found
            free.remove(column)
            break
    if label_option is None:
        labels = _one_hot_labels(table, free) or _labels_in(table, _label_column(table, free))
    else:
        labels = _labels_in(table, named)
    return table.cells(files), labels, splits


def _folded(table: Table, column: int) -> list[str]:
    return [cell.casefold() for cell in table.cells(column)]


def _file_column(table: Table, option: str | None) -> int:
    # Of `image_id` and `image`, the one with suffixes is the file.
    suffixed = [i for i in table.columns if any(map(is_file_name, table.cells(i)[:TOP_ROWS]))]
    best = table.best(_file_rank, suffixed or table.columns) or suffixed
    if not best and any(table.headings[2:]):
        best = list(table.columns)
    if (column := table.choose("--file-column", option, best)) is not None:
        return column
    return int(len(table.columns) > 1 and _label_rank(table.headings[0]) > 0)


def _splits_in(table: Table, column: int) -> list[Split | None] | None:
    heading, cells = words(table.headings[column]), _folded(table, column)
    values, headed = set(cells), bool(_SPLIT.intersection(heading))
    # As fastai's `is_valid`.
    flagged = heading[:1] == ["is"] and split_named(" ".join(heading[1:]), loosely=True)
    if flagged and values <= _YES_OR_NO:
        unflagged: Split = "test" if flagged == "train" else "train"
        return [flagged if cell in _YES else unflagged for cell in cells]
    named = {x: split_named(x, loosely=headed) for x in values - {""} if len(values) <= 20}
    kinds, unknown = set(named.values()) - {None}, sorted(x for x in named if not named[x])
    certain = bool({"split", "partition"}.intersection(heading))
    if certain and unknown:
        told = table.describe([column]), unknown[0]
        logger.warning("A split must be train, val or test. The column %s has %r", *told)
    is_split = len(kinds) >= (1 if headed else 2) and (certain or not unknown)
    return [named.get(cell) for cell in cells] if is_split else None


def _one_hot_labels(table: Table, free: list[int]) -> list[list[str]] | None:
    """Each row's classes, if the list has a column of 0 and 1 for each."""
    headings, rivals = table.headings, table.best(_label_rank, free)
    marks = [i for i in free if headings[i] and set(_folded(table, i)) <= _YES_OR_NO]
    # A class may be called `target`, but not `label`.
    if len(marks) < 2 or any(i not in marks or "label" in words(headings[i]) for i in rivals):
        return None
    found = [[headings[i] for i in marks if x.cell(i).casefold() in _YES] for x in table.rows]
    single = sum(len(names) == 1 for names in found) / len(found)
    return found if single > (0.8 if rivals else 0.5) else None


def _label_column(table: Table, free: list[int]) -> int | None:
    """Which of the `free` columns, that have no meaning yet, holds the labels."""
    if not table.header and len(free) == 1:
        count = len(table.rows)
        counts = ([str(n) for n in range(start, start + count)] for start in (0, 1))
        if free == [0] and count > 2 and table.cells(0) in counts:
            raise NoLabelColumnError(
                "its first column counts the rows, and so may not be the labels. Give "
                "`--label-column 1` if it is, or else `--label-column none`"
            )
        return free[0]
    best = table.best(_label_rank, free)
    # pandas and R write their row numbers first, under no heading.
    others = [i for i in free if i or table.headings[0] or not table.header]
    if others and not best:
        raise NoLabelColumnError(
            f"no column is headed 'label'. Name one of {table.describe(others)} with "
            "--label-column, or give `--label-column none`"
        )
    # Columns such as `class_id` and `class_name` that sort the images alike are one answer.
    groups = {tuple(row.cell(i) for i in best) for row in table.rows}
    alike = all(len(set(column)) == len(groups) for column in zip(*groups, strict=True))
    return table.choose("--label-column", None, best[:1] if alike else best)


def _labels_in(table: Table, column: int | None) -> list[list[str]]:
    """In predictions that we wrote, an unknown photo's `label` and `index` are only guesses."""
    if column is None:
        return [[] for _ in table.rows]
    names, guesses = [heading.casefold() for heading in table.headings], set[int]()
    if "unknown" in names and names[column] in ("label", "index"):
        marks = zip(table.rows, _folded(table, names.index("unknown")), strict=True)
        guesses = {row.line for row, mark in marks if mark not in _NOT_MARKED}
    if guesses:
        logger.warning(
            "%d rows are marked unknown, such as line %d, and so have no label. To use one, "
            "correct its label and clear its cell under `unknown`",
            len(guesses),
            min(guesses),
        )
    return [[] if row.line in guesses else [row.cell(column)] for row in table.rows]


def _file_rank(heading: str) -> int:
    """0 if the heading is not of files, 1 if it only mentions them, and more if it names them."""
    found = set(words(heading))
    if found & _NOT_FILE or not found:
        return 0
    if not found <= _PATH | _FILE | _IMAGE | _FILLER:
        return int(bool(found & (_PATH | _FILE | _IMAGE)))
    ranks = {5: _PATH, 4: _FILE, 3: _IMAGE, 2: {"id", "name"}}
    return next((rank for rank, names in ranks.items() if found & set(names)), 0)


def _label_rank(heading: str) -> int:
    """As for files. `predicted_label` and `label_confidence` are not the labels."""
    found = set(words(heading))
    if found & _NOT_LABEL:
        return 0
    if not found <= _LABEL | _KIND | _TRUE | _FILLER:
        return int(bool(found & (_LABEL | _KIND - {"y"})))
    if found & _TRUE and (
        found & (_LABEL | _KIND) or found & {"truth", "groundtruth", "gt", "actual"}
    ):
        return 4
    return 3 if found & _LABEL else 2 * bool(found & _KIND)

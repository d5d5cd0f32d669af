"""Which rows of a list are its headings, and which columns hold the files, labels and splits."""

import logging
import re
from collections.abc import Callable, Iterable

from keras_janus.datasets.entries import Split, split_named
from keras_janus.datasets.tables import (
    TOP_ROWS,
    Row,
    delimiter_of,
    describe,
    is_heading,
    is_none,
    is_number,
    named_column,
    split_rows,
    top_lines,
    vocabulary,
    words,
)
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


def read_table(text: str, options: tuple[str | None, ...]) -> tuple[list[str], list[Row]]:
    """The headings and the rows. `options` are headings that the user has named."""
    lines = top_lines(text)
    at_spaces = 2 * sum(
        bool(_FILE_THEN_SPACE.match(line[:1000])) and not is_file_name(line) for line in lines
    ) > len(lines)
    rows = split_rows(text, " " if at_spaces else delimiter_of(text) or ",")
    headings, body = _find_header(rows, options)
    return headings, list(map(_rejoined, body)) if at_spaces and len(headings) <= 2 else body


def _find_header(rows: list[Row], options: tuple[str | None, ...]) -> tuple[list[str], list[Row]]:
    """Tells the headings, if there are any, from the titles and notes above the files."""
    top = rows[:TOP_ROWS]
    first = next(
        (i for i, row in enumerate(top) if not row.comment and any(map(is_file_name, row.cells))),
        None,
    )
    width = max((len(row.cells) for row in top[first or 0 :] if not row.comment), default=1)

    def headings(index: int) -> list[str]:
        return [top[index].cells[0].lstrip("# "), *top[index].cells[1:]]

    def merit(index: int) -> tuple[bool, int, bool, int]:
        cells = headings(index)
        if len(cells) < min(width, 2) or (len(cells) == 2 and cells[0] and is_number(cells[1])):
            return False, 0, False, 0
        named = any(is_heading(cell, option) for cell in cells for option in options)
        # A title may mention photos or labels. A heading says nothing else.
        known = sum(max(map(rank, cells)) > 1 for rank in (_file_rank, _label_rank))
        fits = not top[index].comment and (
            (width > 1 and any(map(_label_rank, cells)))
            or (
                index + 1 == first
                and len(cells) == width
                and (width > 2 or " " not in "".join(cells))
            )
        )
        return named, known, fits, index if first is not None else -index

    header = max(range(len(top) if first is None else first), key=merit, default=None)
    if header is None or not any(merit(header)[:3]):
        return [], [row for row in rows[first or 0 :] if not row.comment]
    # The headings may have a row of units or notes under them.
    body = rows[header + 1 if first is None else first :]
    return headings(header), [r for r in body if not r.comment and r.cells != top[header].cells]


def _rejoined(row: Row) -> Row:
    """Split at spaces, `my cat.jpg tiger cat` is still one file and one label."""
    end = next((i + 1 for i, cell in enumerate(row.cells) if is_file_name(cell)), len(row.cells))
    name, rest = " ".join(row.cells[:end]), row.cells[end:]
    return Row(row.line, [name, *(rest if all(map(is_number, rest)) else [" ".join(rest)])])


class ListTable:
    """A list's rows, with the column of `files` and each row's split and labels.

    A row's `labels` are none, one or several. The options are as in `read_data_set`.
    """

    def __init__(
        self, headings: list[str], rows: list[Row], file_option: str | None, option: str | None
    ) -> None:
        if not rows:
            raise ValueError("no row names an image file")
        width = max(len(headings), *(len(row.cells) for row in rows))
        self.rows, self._headings = rows, headings + [""] * (width - len(headings))
        self._free = list(range(width))  # The columns that have no meaning yet.
        if file_option is None:
            self.files = self._file_column()
        else:
            self.files = named_column("--file-column", file_option, headings, width)
        named = None
        if option is not None and not is_none(option):
            named = named_column("--label-column", option, headings, width)
        self._free = [i for i in self._free if i not in (self.files, named)]
        self.splits = self._splits()
        if option is None:
            self.labels = self._one_hot_labels() or self._labels_in(self._label_column())
        else:
            self.labels = self._labels_in(named)

    def _cells(self, column: int) -> list[str]:
        return [row.cell(column).casefold() for row in self.rows]

    def _best(self, rank: Callable[[str], int], columns: Iterable[int]) -> list[int]:
        ranks = {i: rank(self._headings[i]) for i in columns}
        best = max(ranks.values(), default=0)
        return [i for i, value in ranks.items() if value == best > 0]

    def _file_column(self) -> int:
        headings, top = self._headings, self.rows[:TOP_ROWS]
        # Of `image_id` and `image`, the one with suffixes is the file.
        suffixed = [i for i in self._free if any(is_file_name(row.cell(i)) for row in top)]
        best = self._best(_file_rank, suffixed or self._free) or suffixed
        if len(best) > 1 or (not best and any(headings) and len(headings) > 2):
            raise ValueError(
                f"any of the columns {describe(headings, best or self._free)} may hold the files. "
                "Say which with --file-column"
            )
        return best[0] if best else int(len(headings) > 1 and _label_rank(headings[0]) > 0)

    def _splits(self) -> list[Split | None]:
        # Under `label`, "train" and "test" are classes. Under `category`, they may be splits.
        for column in (i for i in self._free if _label_rank(self._headings[i]) < 3):
            if found := self._splits_in(column):
                self._free.remove(column)
                return found
        return [None] * len(self.rows)

    def _splits_in(self, column: int) -> list[Split | None] | None:
        heading, cells = words(self._headings[column]), self._cells(column)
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
            told = describe(self._headings, [column]), unknown[0]
            logger.warning("A split must be train, val or test. The column %s has %r", *told)
        is_split = len(kinds) >= (1 if headed else 2) and (certain or not unknown)
        return [named.get(cell) for cell in cells] if is_split else None

    def _one_hot_labels(self) -> list[list[str]] | None:
        """Each row's classes, if the list has a column of 0 and 1 for each."""
        headings, rivals = self._headings, self._best(_label_rank, self._free)
        marks = [i for i in self._free if headings[i] and set(self._cells(i)) <= _YES_OR_NO]
        # A class may be called `target`, but not `label`.
        if len(marks) < 2 or any(i not in marks or "label" in words(headings[i]) for i in rivals):
            return None
        found = [[headings[i] for i in marks if x.cell(i).casefold() in _YES] for x in self.rows]
        single = sum(len(names) == 1 for names in found) / len(found)
        return found if single > (0.8 if rivals else 0.5) else None

    def _label_column(self) -> int | None:
        headings, rows = self._headings, self.rows
        if not any(headings) and len(self._free) == 1:
            counts = ([str(n) for n in range(start, start + len(rows))] for start in (0, 1))
            if self.files == 1 and len(rows) > 2 and self._cells(0) in counts:
                raise NoLabelColumnError(
                    "its first column counts the rows, and so may not be the labels. Give "
                    "`--label-column 1` if it is, or else `--label-column none`"
                )
            return self._free[0]
        best = self._best(_label_rank, self._free)
        # Columns such as `class_id` and `class_name` that sort the images alike are one answer.
        groups = {tuple(row.cell(i) for i in best) for row in rows}
        if any(len(set(column)) < len(groups) for column in zip(*groups, strict=True)):
            raise ValueError(
                f"any of the columns {describe(headings, best)} may hold the labels. "
                "Say which with --label-column"
            )
        # pandas and R write their row numbers first, under no heading.
        others = [i for i in self._free if i or headings[0] or not any(headings)]
        if not best and others:
            raise NoLabelColumnError(
                f"no column is headed 'label'. Name one of {describe(headings, others)} with "
                "--label-column, or give `--label-column none`"
            )
        return best[0] if best else None

    def _labels_in(self, column: int | None) -> list[list[str]]:
        """In predictions that we wrote, an unknown photo's `label` and `index` are only guesses."""
        if column is None:
            return [[] for _ in self.rows]
        names, guesses = [heading.casefold() for heading in self._headings], set[int]()
        if "unknown" in names and names[column] in ("label", "index"):
            marks = zip(self.rows, self._cells(names.index("unknown")), strict=True)
            guesses = {row.line for row, mark in marks if mark not in _NOT_MARKED}
        if guesses:
            logger.warning(
                "%d rows are marked unknown, such as line %d, and so have no label. To use one, "
                "correct its label and clear its cell under `unknown`",
                len(guesses),
                min(guesses),
            )
        return [[] if row.line in guesses else [row.cell(column)] for row in self.rows]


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

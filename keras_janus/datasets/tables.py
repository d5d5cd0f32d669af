"""Text files as tables: their cells and headings, and numbers as each country writes them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

MAX_FILE_BYTES = 200_000_000
TOP_ROWS = 200  # Titles, notes and headings lie within this many rows of the top.
COMMENT = re.compile(r"#(\s|#|$)|sep=|```")
# "1,234" or "1.234": a thousands separator to some, a decimal mark to others.
THREE_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SPACING = re.compile(r"(?<=\d)[ '\u2019_](?=\d{3}(?!\d))")
_MISSING = re.compile(r"[-\u2013\u2014?.]*|n/?a|-?nan|nat|null|none|<na>|#.*", re.IGNORECASE)

# How plainly a heading names one kind of column: 0 if not at all, 1 if it only mentions it.
Rank = Callable[[str], int]


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def comment(self) -> bool:
        return bool(COMMENT.match(self.cell(0)))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """`header` is the row of headings, if there is one, and any rows of units under it."""

    header: list[Row]
    rows: list[Row]

    @cached_property
    def columns(self) -> range:
        return range(max((len(row.cells) for row in self.header + self.rows), default=0))

    @cached_property
    def headings(self) -> list[str]:
        return [self.header[0].cell(i) if self.header else "" for i in self.columns]

    @cached_property
    def notes(self) -> list[str]:
        """Each heading, after what stands under it."""
        return [" ".join(row.cell(i) for row in self.header[::-1]) for i in self.columns]

    def cells(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def columns_with(self, wanted: Collection[str]) -> list[int]:
        return [i for i in self.columns if any(word in wanted for word in words(self.notes[i]))]

    def best(self, rank: Rank, among: Iterable[int]) -> list[int]:
        """The columns whose headings rank highest, if any ranks."""
        ranks = {i: rank(self.notes[i]) for i in among}
        highest = max(ranks.values(), default=0)
        return [i for i, value in ranks.items() if value == highest > 0]

    def choose(self, flag: str, option: str | None, candidates: Sequence[int]) -> int | None:
        """The column that `option` names by heading or by number, or else the one candidate."""
        if option is None:
            if len(candidates) > 1:
                raise ValueError(
                    f"the columns {self.describe(candidates)} are alike. Choose one with {flag}"
                )
            return candidates[0] if candidates else None
        found = [i for i in self.columns if self.headings[i] == option]
        found = found or [i for i in self.columns if _is_heading(self.headings[i], option)]
        found = found or [i for i in self.columns if option == str(i + 1)]
        if len(found) != 1:
            raise ValueError(
                f"{flag} must be one column's heading, or its number. The columns are "
                f"{self.describe(self.columns)}. Received: {option!r}"
            )
        return found[0]

    def describe(self, columns: Sequence[int]) -> str:
        """The columns, for a message."""
        names = [f"{i + 1} {self.headings[i][:40]!r}".removesuffix(" ''") for i in columns[:20]]
        return ", ".join(names + ["..."] * (len(columns) > 20))


def find_table(
    rows: list[Row],
    first: int | None,
    ranks: Sequence[Rank],
    options: Sequence[str | None],
    at_spaces: bool,
) -> Table:
    """Tells the headings from the titles and notes above the data.

    Args:
        first: The first of `rows` that is plainly data, if any is.
        ranks: One for each kind of column that is wanted.
        options: The headings that the user has named.
        at_spaces: Whether spaces divide the cells, and so the words of a title too.
    """
    widths = {len(row.cells) for row in rows[first or 0 : TOP_ROWS] if not row.comment}
    above = [_as_headings(row, at_spaces) for row in rows[: TOP_ROWS if first is None else first]]
    width = max(widths, default=1)

    def merit(index: int) -> tuple[int, ...]:
        """All 0 for a row that does not hold the headings."""
        cells = above[index].cells
        comment = rows[index].comment and cells[:1] != [""]  # A column may be headed `#`.
        is_title = len(cells) not in widths if comment or at_spaces else len(cells) < min(width, 2)
        if is_title or (len(cells) == 2 and cells[0] and re.fullmatch(r"\d[\W\dTZ]*", cells[1])):
            return (0,)  # The second is a note, such as `Samples,40`.
        named = any(_is_heading(cell, option) for cell in cells for option in options)
        known = [best for rank in ranks if (best := max(map(rank, cells))) > 1]
        terse = len(cells) == width and (width > 2 or " " not in "".join(cells))
        return named, len(known), sum(known), terse and index + 1 == first and not comment

    place = max(range(len(above)), key=merit, default=None)
    if place is None or not any(merit(place)):
        return Table([], [row for row in rows[first or 0 :] if not row.comment])
    end = place + 1
    while end < (first or 0) and not any(cell[:1].isdigit() for cell in rows[end].cells):
        end += 1
    units = [above[i] for i in range(place + 1, end) if not rows[i].comment]
    repeats = [row.cells for row in rows[:end]]  # Joined files each bring their headings.
    body = [row for row in rows[end:] if not row.comment and row.cells not in repeats]
    return Table([above[place], *units], body)


def _as_headings(row: Row, at_spaces: bool) -> Row:
    """Without a comment's mark. Where spaces divide them, a unit in brackets is no column."""
    if at_spaces:
        return Row(row.line, re.findall(r"[^#\s]\S*(?: [(\[]\S*)?", " ".join(row.cells)))
    return Row(row.line, [row.cells[0].lstrip("# "), *row.cells[1:]])


def _is_heading(cell: str, option: str | None) -> bool:
    return "".join(words(cell)) == "".join(words(option or "")) != ""


def read_text(path: Path) -> str:
    """The file's text, from UTF-8, UTF-16 or Windows' Western encoding, with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is past the limit of {MAX_FILE_BYTES:,} bytes")
    if not data:
        raise ValueError("it is empty")
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    # DOS ends a file with Ctrl-Z, and a power cut with zeros. Joined files each bring a BOM.
    text = re.sub(r"[\x1a\ufeff]", "", text).rstrip("\0")
    if "\0" in text or re.search(r"[\x01-\x06]", text[:1000]):
        raise ValueError(
            "it is not a text file in one encoding: UTF-8, UTF-16 with a byte order mark, or "
            "Windows-1252. Save it as UTF-8, and a spreadsheet as CSV"
        )
    return re.sub(r"\r\n?", "\n", text)


def top_lines(text: str) -> list[str]:
    """The first lines that are neither empty nor comments."""
    lines = (line.strip(" ") for line in text.split("\n", TOP_ROWS)[:TOP_ROWS])
    return [line for line in lines if line and not COMMENT.match(line)]


def delimiter_of(text: str, candidates: str = "\t;|,") -> str | None:
    """The candidate that the most lines hold, if over half do. In a tie, commas are decimal."""
    # csv.Sniffer takes decimal commas for delimiters, and gives up at a title.
    lines = [re.sub(r'"[^"]*"', "", line) for line in top_lines(text)]
    counts = {mark: sum(mark in line for line in lines) for mark in candidates}
    best = max(candidates, key=counts.__getitem__)
    return best if 2 * counts[best] > len(lines) else None


def split_rows(text: str, delimiter: str) -> list[Row]:
    """The rows that hold something, without empty trailing cells."""
    # The reader lets an open quote swallow the rest of the file, and with it this last row.
    lines = io.StringIO(text + "\n\nend")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line} has an unclosed quote, or an overlong cell") from None
    if rows[-1].cells != ["end"] or rows[-1].line != reader.line_num:
        raise ValueError(f"line {rows[-1].line} has an unclosed quote")
    return rows[:-1]


def spaced(heading: str) -> str:
    """`UploadMbps` as `Upload Mbps`. Units such as `kB/s` and `MiB/s` stay whole."""
    text = unicodedata.normalize("NFKC", heading)
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{3})", " ", text)


def words(heading: str) -> list[str]:
    """A heading's words in lower case, however they were joined."""
    return re.findall(r"[^\W\d_]+|\d+", spaced(heading).casefold())


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())


def is_none(option: str | None) -> bool:
    """Whether a column option says that there is no such column."""
    return option is not None and option.casefold() == "none"


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or says that it has no value."""
    return bool(_MISSING.fullmatch(cell))


def parse_number(cell: str, mark: str = ".") -> float | None:
    """The cell's value, or None unless it is a finite number with this decimal mark."""
    text, grouping = _tidy(cell), ",."[mark == ","]
    if grouping in text and not re.match(
        rf"[+-]?\d{{1,3}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}}(?!\d)", text
    ):
        return None
    text = text.replace(grouping, "").replace(mark, ".")
    return value if _NUMBER.fullmatch(text) and math.isfinite(value := float(text)) else None


def is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def shown_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if some cell can be read with only one of the two."""
    for cell in cells:
        if ("." in cell or "," in cell) and not THREE_DIGITS.fullmatch(_tidy(cell)):
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def _tidy(cell: str) -> str:
    if cell.isascii() and " " not in cell and "'" not in cell and "_" not in cell:
        return cell
    return _SPACING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")

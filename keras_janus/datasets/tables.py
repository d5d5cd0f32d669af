"""Text files as rows of cells, numbers as each country writes them, and columns by name."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

MAX_FILE_BYTES = 200_000_000
# Titles, notes and headings lie within this many rows of the top.
TOP_ROWS = 200
_COMMENT = re.compile(r"#(\s|#|$)|sep=|```")

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SPACING = re.compile(r"(?<=\d)[ '\u2019_](?=\d{3}(?!\d))")
# "1,234" or "1.234": a thousands separator to some, a decimal mark to others.
_THREE_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_UNIT = re.compile(r"([-+.,\d].*?)(?<=\d)\s*([^\W\d_][^\d]*)")
_MISSING = re.compile(r"[-\u2013\u2014?.]*|n/?a|-?nan|nat|null|none|<na>|#.*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    comment: bool = False

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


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
    return [line for line in lines if line and not _COMMENT.match(line)]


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
                rows.append(Row(line, cells, bool(_COMMENT.match(cells[0]))))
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


def is_heading(cell: str, option: str | None) -> bool:
    return option is not None and _folded(cell) == _folded(option) != ""


def named_column(flag: str, option: str, headings: Sequence[str], width: int) -> int:
    """The column that `option` gives by its heading or by its number from 1."""
    found = [i for i, heading in enumerate(headings) if heading == option]
    found = found or [i for i, heading in enumerate(headings) if is_heading(heading, option)]
    if len(found) == 1:
        return found[0]
    if not found and option in map(str, range(1, width + 1)):
        return int(option) - 1
    raise ValueError(
        f"{flag} must be one column's heading, or its number. The columns are "
        f"{describe(headings, range(width))}. Received: {option!r}"
    )


def describe(headings: Sequence[str], columns: Sequence[int]) -> str:
    """The columns, for a message."""
    names = [
        f"{i + 1} {headings[i][:40]!r}" if any(headings[i : i + 1]) else str(i + 1)
        for i in columns[:20]
    ]
    return ", ".join(names + ["..."] * (len(columns) > 20))


def _folded(heading: str) -> str:
    return "".join(words(heading))


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or says that it has no value."""
    return bool(_MISSING.fullmatch(cell))


def split_unit(cell: str) -> tuple[str, str]:
    """`12 Mbps` as its number and its unit."""
    match = _WITH_UNIT.fullmatch(cell) if cell[-1:].isalpha() and len(cell) < 80 else None
    return (match[1], match[2]) if match else (cell, "")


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
        if ("." in cell or "," in cell) and not _THREE_DIGITS.fullmatch(_tidy(cell)):
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def _tidy(cell: str) -> str:
    if cell.isascii() and " " not in cell and "'" not in cell and "_" not in cell:
        return cell
    return _SPACING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")

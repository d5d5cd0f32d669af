"""Reading text tables as spreadsheets, editors and people save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_DELIMITERS = ("\t", ";", "|", ",")
_GROUPING = re.compile(r"[ '\u2019_]")
# "1,234" or "1.234": a thousands separator to some, a decimal point to others.
_THREE_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    """The file's text, in UTF-8, UTF-16 or Windows' Western encoding, with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data:
        raise ValueError(f"{path} is not a text file. Save a spreadsheet as CSV first.")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def split_rows(text: str, delimiter: str | None = None) -> list[Row]:
    """The rows that hold something, without `#` comments and empty trailing cells."""
    delimiter = delimiter or find_delimiter(text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not re.match(r"#(\s|#|$)|sep=", cells[0]):
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
    return rows


def find_delimiter(text: str, candidates: Iterable[str] = _DELIMITERS) -> str:
    """The first candidate that most lines hold. The comma comes last: it may be a decimal one."""
    lines = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in text.split("\n")[:2000]]
    lines = [line for line in lines if line and not line.startswith("#")]
    if lines and re.fullmatch(r"sep=.", lines[0]):
        return lines[0][-1]
    for candidate in candidates:
        if 2 * sum(candidate in line for line in lines) > len(lines):
            return candidate
    return ","


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The file's decimal mark, or None if its commas could as well be thousands separators."""
    doubtful = False
    for cell in cells:
        marks = re.findall(r"[.,]", cell)
        if not marks or not _NUMBER.fullmatch(re.sub(r"[.,]", "", _tidy(cell))):
            continue
        if len(marks) > 1:
            return marks[-1] if marks[0] != marks[-1] else ",."[marks[0] == ","]
        if not _THREE_DIGITS.fullmatch(cell):
            return marks[0]
        doubtful |= marks[0] == ","
    return None if doubtful else "."


def parse_number(cell: str, mark: str = ".") -> float | None:
    """The cell's value, or None if it is not a number written with this decimal mark."""
    text, grouping = _tidy(cell), ",."[mark == ","]
    if grouping in text and not re.match(rf"[+-]?\d{{1,3}}([{grouping}]\d{{3}})+(?!\d)", text):
        return None
    text = text.replace(grouping, "").replace(mark, ".")
    return float(text) if _NUMBER.fullmatch(text) else None


def _tidy(cell: str) -> str:
    return _GROUPING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")

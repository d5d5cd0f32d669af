"""Numbers as they are written in different countries."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from statistics import median

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SPACING = re.compile(r"(?<=\d)[ '\u2019_](?=\d{3}(?!\d))")
# "1,234" or "1.234": a thousands separator to some, a decimal mark to others.
_THREE_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_UNIT = re.compile(r"([-+.,\d].*?)(?<=\d)\s*([^\W\d_][^\d]*)")
_MISSING = re.compile(r"[-\u2013\u2014?.]*|n/?a|-?nan|nat|null|none|<na>|#.*", re.IGNORECASE)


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


def likely_mark(
    cells: Sequence[str], delimiter: str | None, small_unit: bool, warnings: list[str]
) -> str:
    """The decimal mark of a column in which every mark has three digits after it.

    `small_unit` is one in which values run into thousands, such as kbit/s or ms.
    """
    marked = [cell for cell in map(_tidy, cells) if _THREE_DIGITS.fullmatch(cell)]
    if not marked:
        return "."
    example, mark = marked[0], marked[0][-4]
    values = [abs(float(cell.replace(",", "."))) for cell in marked]
    largest_plain = max((float(cell) for cell in cells if cell.isdecimal()), default=0)
    if largest_plain >= 1000:
        return mark
    # As in 970, 1.020, 985: the marked values carry on where the plain ones end.
    grouped = largest_plain >= 100 and largest_plain > 10 * min(values) and min(values) < 10
    if mark == "." and delimiter == ",":
        if not (grouped and small_unit):
            return mark
        grouped = False
    elif not grouped and small_unit:
        if mark == "," and delimiter != ";":
            grouped = True
        elif median(values) < 100 and delimiter != " ":
            raise ValueError(
                f"the {mark!r} in {example} may be a decimal mark or a thousands separator. "
                "Give the decimal mark with --decimal-mark"
            )
    if grouped or small_unit or (mark == "," and delimiter != ";"):
        role = "thousands separator" if grouped else "decimal mark"
        warnings.append(
            f"The {mark!r} in {example} is read as a {role}; --decimal-mark says otherwise."
        )
    return ",."[mark == ","] if grouped else mark


def _tidy(cell: str) -> str:
    if cell.isascii() and " " not in cell and "'" not in cell and "_" not in cell:
        return cell
    return _SPACING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")

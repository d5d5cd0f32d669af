"""Which rows of a table are samples of the uplink."""

import re

from keras_janus.datasets.numbers import is_missing
from keras_janus.datasets.tables import Row, vocabulary, words
from keras_janus.simulation.traces.columns import Table
from keras_janus.simulation.traces.headings import DOWN

_SUMMARY = vocabulary("total totals sum summe gesamt average avg mean mittelwert median min max")
_DIRECTION = vocabulary("direction dir link richtung")
_MOST_REMARKS = 10


def sample_rows(table: Table, time: int | None, rate: int, warnings: list[str]) -> list[Row]:
    """The rows with a time and a rate, without the totals and remarks under them."""
    rows, columns = _uplink_rows(table, warnings), [c for c in (time, rate) if c is not None]

    def is_sample(row: Row) -> bool:
        numeric = re.search(r"^\W*\d|\d:\d", row.cell(columns[0]))
        return bool(numeric) and (_is_summary(rows[0]) or not _is_summary(row))

    last = max(
        (i for i in range(len(rows))[-_MOST_REMARKS:] if is_sample(rows[i])), default=len(rows) - 1
    )
    kept = [row for row in rows[: last + 1] if not any(is_missing(row.cell(c)) for c in columns)]
    if not kept:
        raise ValueError(f"its column of rates, column {rate + 1}, holds no samples")
    if lines := sorted({row.line for row in rows} - {row.line for row in kept}):
        more = f", like {len(lines) - 1} more" * (len(lines) > 1)
        warnings.append(f"Line {lines[0]} holds no sample, and is left out{more}.")
    return kept


def _is_summary(row: Row) -> bool:
    return any(cell.casefold().rstrip(":.") in _SUMMARY for cell in row.cells)


def _uplink_rows(table: Table, warnings: list[str]) -> list[Row]:
    columns = [i for i, name in enumerate(table.headings) if _DIRECTION.intersection(words(name))]
    rows = [
        row for row in table.body if not any(DOWN.intersection(words(row.cell(i))) for i in columns)
    ]
    if not rows:
        raise ValueError("its rows say that they are all of the downlink")
    if left_out := len(table.body) - len(rows):
        warnings.append(f"Its {left_out} rows of the downlink are left out.")
    return rows

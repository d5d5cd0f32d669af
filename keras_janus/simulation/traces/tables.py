"""Traces laid out in rows and columns."""

import re
from dataclasses import replace

from keras_janus.datasets.numbers import (
    is_number,
)
from keras_janus.datasets.tables import Row, delimiter_of, split_rows, top_lines
from keras_janus.simulation.traces import iperf_text, mahimahi
from keras_janus.simulation.traces.columns import (
    Table,
    choose_columns,
    find_table,
)
from keras_janus.simulation.traces.headings import rate_rank
from keras_janus.simulation.traces.readings import (
    Reading,
    Units,
    rate_unit_in,
)
from keras_janus.simulation.traces.samples import Samples


def read_table(
    text: str, units: Units, time_column: str | None, rate_column: str | None
) -> Reading:
    """Columns of time and rate, or rates alone."""
    warnings: list[str] = []
    delimiter = _delimiter(text)
    rows = split_rows(text, delimiter or "\t")
    if samples := iperf_text.csv_rows(rows):
        return iperf_text.read_csv(samples)
    table = find_table(rows, (time_column, rate_column), delimiter == " ", warnings)
    if not table.headings and len(table.body) == 1 and table.width > 2:
        (row,) = table.body
        table = Table([], [""], [Row(row.line, [cell]) for cell in row.cells], 1)
    if table.width == 1 and not rate_rank(table.notes[0]):
        reading = (
            mahimahi.read([row.cells[0] for row in table.body], units)
            if rate_column is None
            else None
        )
        if reading:
            return replace(reading, warnings=warnings + reading.warnings)
    time, rate = choose_columns(table, time_column, rate_column)
    return Samples(table, time, rate, delimiter, units, warnings).reading()


def _delimiter(text: str) -> str | None:
    lines = top_lines(text)
    if 2 * sum(map(_is_spaced, lines)) > len(lines):
        return delimiter_of(text, "\t") or " "
    if lines and rate_unit_in(lines[0]) and "," not in lines[0] and all(map(is_number, lines[1:])):
        return None  # Under a single heading, commas are decimal ones.
    return delimiter_of(text) or delimiter_of(text, " ") or delimiter_of("\n".join(lines[-3:]))


def _is_spaced(line: str) -> bool:
    """Whether spaces divide the line's numbers, so that any commas are decimal ones."""
    parts = line.split()
    others = [part for part in parts if not (part[-1].isdigit() and is_number(part))]
    return len(parts) - len(others) > 1 and not re.search("[,;|:]", "".join(others))

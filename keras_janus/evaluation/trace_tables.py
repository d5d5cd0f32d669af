"""Traces laid out in rows and columns, Mahimahi's included."""

import re
from collections.abc import Callable

import numpy as np

from keras_janus.datasets.tables import (
    Row,
    delimiter_of,
    describe,
    is_missing,
    is_number,
    parse_number,
    shown_mark,
    split_rows,
    split_unit,
    top_lines,
    vocabulary,
    words,
)
from keras_janus.evaluation import trace_iperf as iperf
from keras_janus.evaluation.trace import ParsedTrace, Run
from keras_janus.evaluation.trace_columns import (
    DOWN,
    Table,
    choose_columns,
    find_table,
    is_date_heading,
    is_duration_heading,
    rate_rank,
)
from keras_janus.evaluation.trace_units import (
    DEFAULT_INTERVAL_MS,
    TIME_UNITS,
    Units,
    date_in,
    evident_unit,
    has_date,
    is_stamp,
    rate_scale,
    rate_unit_in,
    stamps_ms,
    time_unit_in,
)

# Tools that do not state their unit: the headings that mark each, and the unit.
_TOOLS = {
    "G-NetTrack": ({"timestamp", "dlbitrate", "ulbitrate"}, "kbit/s"),
    "speedtest-cli": ({"timestamp", "sponsor", "serverid", "download", "upload"}, "bit/s"),
}
_INTERVAL = re.compile(r"(\d+(?:\.\d+)?) ?- ?\d+(?:\.\d+)?(?: secs?)?")
_SUMMARY = vocabulary("total totals sum summe gesamt average avg mean mittelwert median min max")
_DIRECTION = vocabulary("direction dir link richtung")
_MOST_REMARKS = 10
_PACKET_BITS = 1500 * 8
_BIN_MS = 10
_MAX_PACKET_MS = 10**8


def read_table(
    text: str, units: Units, time_column: str | None, rate_column: str | None
) -> ParsedTrace:
    """Columns of time and rate, or rates alone."""
    warnings: list[str] = []
    delimiter = _delimiter(text)
    rows = split_rows(text, delimiter or "\t")
    if samples := iperf.csv_rows(rows):
        return iperf.read_csv(samples)
    table = find_table(rows, (time_column, rate_column), delimiter == " ", warnings)
    if not table.headings and len(table.body) == 1 and table.width > 2:
        (row,) = table.body
        table = Table([], [""], [Row(row.line, [cell]) for cell in row.cells], 1)
    maybe_packets = table.width == 1 and not (
        rate_column or units.rate or rate_rank(table.notes[0])
    )
    if maybe_packets and (times := _packet_times(table)) is not None:
        return _read_mahimahi(times, units, warnings)
    time, rate = choose_columns(table, time_column, rate_column)
    return _Samples(table, time, rate, delimiter, units, warnings).parsed()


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


def _packet_times(table: Table) -> np.ndarray | None:
    """The table's one column, if it holds whole numbers that never fall."""
    cells = [row.cells[0] for row in table.body]
    values = [parse_number(cell) for cell in cells]
    if len(values) > 1 and not is_number(cells[-1]):  # A remark, or a line cut short.
        values.pop()
    if None in values or "," in cells[0]:
        return None
    times = np.array(values, float)
    whole_and_sorted = not (times % 1).any() and (np.diff(times, prepend=0) >= 0).all()
    return times if whole_and_sorted and 0 < times[-1] <= _MAX_PACKET_MS else None


def _read_mahimahi(times: np.ndarray, units: Units, warnings: list[str]) -> ParsedTrace:
    """Mahimahi has a line for each packet that the link can carry, with its millisecond."""
    distinct = len(np.unique(times))
    # A steady link lists each millisecond. Long repeats of a few other values may be rates.
    if units.time is None and distinct < min(times[-1], 20) and len(times) >= 3 * distinct:
        raise ValueError(
            f"whole numbers that repeat, such as {times[-1]:.0f}, may be rates or Mahimahi's "
            "times. For rates give --rate-unit, and for Mahimahi --time-unit ms"
        )
    if units.time is None and len(times) < 100:
        warnings.append(
            "Rising whole numbers are read as Mahimahi times; --rate-unit makes them rates."
        )
    starts, packets = np.unique((times - 1).clip(0) // _BIN_MS * _BIN_MS, return_counts=True)
    edges = np.unique(np.concatenate([[0], starts, starts + _BIN_MS]).clip(max=times[-1]))
    spans, bits = np.diff(edges), np.zeros(len(edges) - 1)
    bits[np.searchsorted(edges, starts)] = packets * _PACKET_BITS
    run = Run(spans, bits / spans / 1e3)
    return ParsedTrace("Mahimahi, one 1500-byte packet at each time in ms", [run], warnings)


class _Samples:
    """Parses the chosen columns, and no others."""

    def __init__(
        self,
        table: Table,
        time: int | None,
        rate: int,
        delimiter: str | None,
        units: Units,
        warnings: list[str],
    ) -> None:
        self._table, self._time, self._rate = table, time, rate
        self._delimiter, self._units, self._warnings = delimiter, units, warnings
        self._rows = _sample_rows(table, time, rate, warnings)
        self._lines = [row.line for row in self._rows]

    def parsed(self) -> ParsedTrace:
        """Refuses a file that leaves something unsaid, and names all the flags that it needs."""
        rate_units = self._rate_units()
        no_unit = "the rate has no unit: give --rate-unit, such as Mbit/s or kbit/s"
        try:
            times, times_are = self._untimed() if self._time is None else self._times(self._time)
        except ValueError as error:
            raise ValueError(
                str(error) if all(rate_units) else f"{error}. Also, {no_unit}"
            ) from None
        if not all(rate_units):
            raise ValueError(no_unit)
        mbps = self._mbps(rate_units)
        durations = self._time is None or (
            is_duration_heading(self._table.notes[self._time]) and not _rising(times)
        )
        run = Run(times, mbps) if durations else self._timed_run(times, mbps)
        rates_are = f"{self._tool()[0]}rates in {' and '.join(dict.fromkeys(rate_units))}"
        return ParsedTrace(f"{rates_are}, {times_are}", [run], self._warnings)

    def _rate_units(self) -> list[str]:
        """Each row's unit, or "" if nothing gives it."""
        own = [split_unit(row.cell(self._rate))[1] for row in self._rows]
        if (beside := self._unit_column()) is not None:
            own = [unit or row.cell(beside) for unit, row in zip(own, self._rows, strict=True)]
        self._check_units(own, rate_unit_in, "such as Mbit/s")
        if self._units.rate and len(set(own)) == 1:
            own = [""] * len(own)
        stated = self._units.rate or rate_unit_in(self._table.notes[self._rate]) or self._tool()[1]
        if not stated and len(set(own) - {""}) == 1:
            stated = max(own)
        return [unit or stated or "" for unit in own]

    def _check_units(self, own: list[str], find: Callable[[str], str | None], kind: str) -> None:
        for text in dict.fromkeys(own):
            if text and not find(text):
                line = self._lines[own.index(text)]
                raise ValueError(f"line {line} has {text[:40]!r} where a unit {kind} belongs")

    def _mbps(self, units: list[str]) -> np.ndarray:
        scales = {unit: rate_scale(rate_unit_in(unit) or unit) for unit in set(units)}
        values = self._numbers(self._rate, max(scales.values()) < 0.1)
        if values.min() < 0:
            raise ValueError(
                f"line {self._lines[values.argmin()]}: a rate must be at least 0. "
                f"Received: {values.min():g}"
            )
        return values * [scales[unit] for unit in units]

    def _unit_column(self) -> int | None:
        beside = self._rate + 1
        headed = [
            i for i, h in enumerate(self._table.headings) if words(h) in (["unit"], ["units"])
        ]
        for column in [beside, *headed]:
            cell = self._rows[0].cell(column)
            if rate_unit_in(cell) == cell:
                return column
        return None

    def _tool(self) -> tuple[str, str | None]:
        headings = ["".join(words(heading)) for heading in self._table.headings]
        for name, (signature, unit) in _TOOLS.items():
            if (
                signature <= set(headings)
                and self._rate < len(headings)
                and (headings[self._rate] in signature)
            ):
                return f"{name}, ", unit
        return "", None

    def _untimed(self) -> tuple[np.ndarray, str]:
        """Each sample's length in ms, and how it was found."""
        interval = self._units.interval_ms
        # The NYU-METS data set has just a rate and its unit on each line.
        if not interval and not self._table.headings and self._unit_column() is not None:
            interval = DEFAULT_INTERVAL_MS
            self._warnings.append(
                "There are no times, so samples are 100 ms apart; --interval-ms says otherwise."
            )
        if not interval:
            raise ValueError("it has no times: give the step between samples with --interval-ms")
        return np.full(len(self._rows), interval), f"{interval:g} ms apart"

    def _times(self, column: int) -> tuple[np.ndarray, str]:
        """The times in ms, and how they were found."""
        cells = [row.cell(column) for row in self._rows]
        if is_stamp(cells[0]):
            cells = cells if has_date(cells[0]) else self._with_dates(cells)
            unit = self._units.time or _clock_unit(self._table.notes[column])
            return stamps_ms(cells, self._lines, unit, self._warnings), "times by the clock"
        own = [split_unit(cell)[1] for cell in cells]
        named = {text: time_unit_in(text) for text in set(own)}
        if self._units.time and len(named) == 1:
            named = {}
        else:
            self._check_units(own, time_unit_in, "of time")
        unit = self._units.time or time_unit_in(self._table.notes[column]) or named.get(max(own))
        values = self._numbers(column, unit in ("ms", "us", "ns"))
        if not (unit := unit or evident_unit(values)):
            raise ValueError("the time has no unit: give --time-unit, such as s or ms")
        return values * [TIME_UNITS[named.get(text) or unit] for text in own], f"times in {unit}"

    def _with_dates(self, clocks: list[str]) -> list[str]:
        """Times of day, with the dates from another column if every row has one."""
        for column, heading in enumerate(self._table.headings):
            if column != self._time and is_date_heading(heading):
                dates = [date_in(row.cell(column)) for row in self._rows]
                if all(dates):
                    return [f"{date} {clock}" for date, clock in zip(dates, clocks, strict=True)]
        return clocks

    def _numbers(self, column: int, small_unit: bool) -> np.ndarray:
        cells = self._digits(column)
        other = self._rate if column == self._time else self._time
        mark = (
            self._units.decimal_mark
            or shown_mark(cells)
            or (other is not None and shown_mark(self._digits(other)))
            # The known tools' rates are whole numbers.
            or (self._tool()[1] is not None and column == self._rate and _whole_mark(cells))
            or _evident_mark(cells, self._delimiter, small_unit)
        )
        values = [parse_number(cell, mark) for cell in cells]
        if None in values:
            row = self._rows[values.index(None)]
            raise ValueError(
                f"line {row.line} has {row.cell(column)[:40]!r} where a number belongs"
            )
        return np.array(values)

    def _digits(self, column: int) -> list[str]:
        cells = [row.cell(column) for row in self._rows]
        if column == self._time and _INTERVAL.fullmatch(cells[0]):
            return [match[1] if (match := _INTERVAL.fullmatch(cell)) else cell for cell in cells]
        return [split_unit(cell)[0] for cell in cells]

    def _timed_run(self, times: np.ndarray, mbps: np.ndarray) -> Run:
        """Each rate holds until the next time, and the last for a usual step."""
        if self._table.headings and (np.diff(times) <= 0).all():  # The newest comes first.
            times, mbps = times[::-1], mbps[::-1]
        steps = np.diff(times)
        column = describe(self._table.headings, [self._time or 0])
        hint = f". If column {column} is not the time, say which is with --time-column (or `none`)"
        if (steps < 0).any():
            line = self._lines[np.argmax(steps < 0) + 1]
            raise ValueError(f"time runs backwards on line {line}{hint}")
        if not steps.any():
            raise ValueError(f"it needs samples at two different times{hint}")
        # A staircase is drawn with two rows for each time, and the first only ends the last step.
        ends_step = np.append(steps == 0, False) & np.insert(
            (np.diff(mbps) == 0) & (steps > 0), 0, False
        )
        times, mbps = times[~ends_step], mbps[~ends_step]
        # Other rows with one time, from a coarse clock, share it.
        starts, counts = np.unique(times, return_counts=True)
        if np.median(counts) > 1:
            self._warnings.append(
                "Several rows have each time, and are read as one after another. "
                "If they are different links or directions, keep only the uplink's."
            )
        spans = np.append(np.diff(starts), np.median(np.diff(starts)))
        return Run(np.repeat(spans / counts, counts), mbps)


def _rising(times: np.ndarray) -> bool:
    return bool(times[0] == 0 or (len(times) > 3 and (np.diff(times) > 0).all()))


def _clock_unit(heading: str) -> str | None:
    """The unit of the last part of `12:30`, from a heading such as `time (mm:ss)`."""
    found = words(heading)
    return "s" if "ss" in found else "min" if "hh" in found else None


def _evident_mark(cells: list[str], delimiter: str | None, small_unit: bool) -> str:
    """The decimal mark of a column in which every mark has three digits after it, as in 1.234.

    `small_unit` is one in which values run into thousands, such as kbit/s or ms.
    """
    marked = [cell for cell in cells if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", cell)]
    if not marked:
        return "."
    mark, least = marked[0][-4], min(abs(float(cell.replace(",", "."))) for cell in marked)
    largest_plain = max((float(cell) for cell in cells if cell.isdecimal()), default=0)
    if largest_plain >= 1000:  # So thousands are not separated.
        return mark
    # As in 970, 1.020, 985: the marked values carry on where the plain ones end.
    carries_on = largest_plain >= 100 and least < 10
    if mark == "." and delimiter == ",":
        if not (carries_on and small_unit):
            return mark
    elif small_unit and (carries_on or mark == delimiter):
        return _whole_mark(marked)
    elif not (small_unit or carries_on) and (mark == "." or delimiter == ";"):
        return mark
    raise ValueError(
        f"the {mark!r} in {marked[0]} may be a decimal mark or a thousands separator. "
        "Give the decimal mark with --decimal-mark"
    )


def _whole_mark(cells: list[str]) -> str:
    """The decimal mark that leaves 1.322 or 1,322 whole."""
    return "," if any("." in cell for cell in cells) else "."


def _sample_rows(table: Table, time: int | None, rate: int, warnings: list[str]) -> list[Row]:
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

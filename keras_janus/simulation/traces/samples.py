"""The times and rates in a table's chosen columns."""

import re
from collections.abc import Callable

import numpy as np

from keras_janus.datasets.numbers import (
    parse_number,
    shown_mark,
    split_unit,
)
from keras_janus.datasets.tables import describe, words
from keras_janus.simulation.traces.columns import (
    Table,
)
from keras_janus.simulation.traces.headings import is_date_heading, is_duration_heading
from keras_janus.simulation.traces.readings import (
    DEFAULT_INTERVAL_MS,
    TIME_UNITS,
    Reading,
    Run,
    Units,
    rate_scale,
    rate_unit_in,
)
from keras_janus.simulation.traces.rows import sample_rows
from keras_janus.simulation.traces.times import (
    date_in,
    evident_unit,
    has_date,
    is_stamp,
    stamps_ms,
    time_unit_in,
)

# Tools that do not state their unit: the headings that mark each, and the unit.
_TOOLS = {
    "G-NetTrack": ({"timestamp", "dlbitrate", "ulbitrate"}, "kbit/s"),
    "speedtest-cli": ({"timestamp", "sponsor", "serverid", "download", "upload"}, "bit/s"),
}
_INTERVAL = re.compile(r"(\d+(?:\.\d+)?) ?- ?\d+(?:\.\d+)?(?: secs?)?")


class Samples:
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
        self._rows = sample_rows(table, time, rate, warnings)
        self._lines = [row.line for row in self._rows]

    def reading(self) -> Reading:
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
        return Reading(f"{rates_are}, {times_are}", [run], self._warnings)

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

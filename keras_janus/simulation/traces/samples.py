"""The times and rates in a table's chosen columns."""

import re

import numpy as np

from keras_janus.datasets.numbers import (
    likely_mark,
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
    has_date,
    is_stamp,
    likely_unit,
    stamps_ms,
    time_unit_in,
)

# Tools that do not state their unit: the headings that mark each, and the unit.
_TOOLS = {
    "G-NetTrack": ({"timestamp", "dlbitrate", "ulbitrate"}, "kbit/s"),
    "speedtest-cli": ({"timestamp", "sponsor", "serverid", "download", "upload"}, "bit/s"),
}
# Above this usual rate, numbers without a unit are not Mbit/s.
_MAX_LIKELY_MBPS = 5000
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
        mbps, rates_are = self._rates()
        if self._time is None:
            interval = self._units.interval_ms or DEFAULT_INTERVAL_MS
            if self._units.interval_ms is None:
                self._warnings.append(
                    "There are no times, so samples are 100 ms apart; --interval-ms says otherwise."
                )
            run, times_are = Run(np.full(len(mbps), interval), mbps), f"{interval:g} ms apart"
        else:
            times, times_are = self._times(self._time)
            if is_duration_heading(self._table.notes[self._time]) and not _rising(times):
                run = Run(times, mbps)
            else:
                run = self._timed_run(times, mbps)
        return Reading(f"{rates_are}, {times_are}", [run], self._warnings)

    def _rates(self) -> tuple[np.ndarray, str]:
        own = [split_unit(row.cell(self._rate))[1] for row in self._rows]
        if (beside := self._unit_column()) is not None:
            own = [unit or row.cell(beside) for unit, row in zip(own, self._rows, strict=True)]
        for unit in set(own) - {""}:
            if not rate_unit_in(unit):
                raise ValueError(
                    f"line {self._lines[own.index(unit)]} has {unit[:40]!r} where a unit such as "
                    "Mbit/s belongs"
                )
        if self._units.rate and len(set(own)) == 1:
            own = [""] * len(own)
        tool, tools_unit = self._tool()
        stated = self._units.rate or rate_unit_in(self._table.notes[self._rate]) or tools_unit
        if not stated and len(set(own) - {""}) == 1:
            stated = max(own)
        names = [unit or stated or "Mbit/s" for unit in own]
        scales = {name: rate_scale(rate_unit_in(name) or name) for name in dict.fromkeys(names)}
        values = self._numbers(self._rate, max(scales.values()) < 0.1)
        if not stated and not all(own):
            if np.median(values) > _MAX_LIKELY_MBPS:
                raise ValueError(
                    f"the rate has no unit, and {np.median(values):,.0f} is too much for Mbit/s. "
                    "Give the unit with --rate-unit, such as kbit/s or bit/s"
                )
            self._warnings.append(
                "The rate has no unit, and is read as Mbit/s; --rate-unit says otherwise."
            )
        if values.min() < 0:
            raise ValueError(
                f"line {self._lines[values.argmin()]}: a rate must be at least 0. "
                f"Received: {values.min():g}"
            )
        return values * [scales[name] for name in names], f"{tool}rates in {' and '.join(scales)}"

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

    def _times(self, column: int) -> tuple[np.ndarray, str]:
        cells = [row.cell(column) for row in self._rows]
        if is_stamp(cells[0]):
            cells = cells if has_date(cells[0]) else self._with_dates(cells)
            unit = self._units.time or _clock_unit(self._table.notes[column])
            return stamps_ms(cells, self._lines, unit, self._warnings), "times by the clock"
        own = [split_unit(cell)[1] for cell in cells]
        named = {text: time_unit_in(text) for text in set(own) - {""}}
        if self._units.time and len(set(own)) == 1:
            named = dict.fromkeys(named, self._units.time)
        for text, unit in named.items():
            if unit is None:
                raise ValueError(
                    f"line {self._lines[own.index(text)]} has {text[:40]!r} where a unit of time "
                    "belongs"
                )
        unit = self._units.time or time_unit_in(self._table.notes[column]) or named.get(max(own))
        values = self._numbers(column, unit in ("ms", "us", "ns"))
        unit = unit or likely_unit(values, self._warnings)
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
            or (self._tool()[1] is not None and column == self._rate and _whole_mark(cells))
            or likely_mark(cells, self._delimiter, small_unit, self._warnings)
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


def _whole_mark(cells: list[str]) -> str:
    """The decimal mark that leaves 1.322 or 1,322 whole, as the known tools' rates are."""
    return "," if any("." in cell for cell in cells) else "."

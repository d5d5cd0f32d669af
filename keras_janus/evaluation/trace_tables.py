"""Traces in rows and columns. Headings choose the time and the rate, and only those are parsed."""

import re
import statistics
from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from keras_janus.datasets import tables
from keras_janus.datasets.tables import TOP_ROWS, Row, Table, vocabulary, words
from keras_janus.evaluation import trace_units
from keras_janus.evaluation.trace_units import (
    DATE,
    Parsed,
    Run,
    Units,
    is_stamp,
    rate_unit_in,
    split_unit,
    time_unit_in,
)

_TIME = vocabulary(
    "time times timestamp timestamps datetime elapsed t ts epoch unixtime clock utc "
    "zeit uhrzeit zeitstempel temps heure tiempo hora tempo tijd tid czas время 时间 時間 時刻 시간"
)
_DAY = vocabulary("date datum fecha дата 日期 日付")
_DURATION = vocabulary("duration dauer")
_RATE = vocabulary(
    "rate bitrate datarate throughput goodput bandwidth capacity bw tput thpt thp "
    "datenrate durchsatz bandbreite débit debit velocidad скорость 速率 带宽"
)
_UP = vocabulary("upload uplink upstream uploadspeed subida montant 上行")
_SHORT_UP = vocabulary("ul up tx sent")
_DOWN = vocabulary("download downlink downstream downloadspeed dl down rx bajada descendant 下行")
_DIRECTION = vocabulary("direction dir link richtung")
_SUMMARY = vocabulary("total totals sum summe gesamt average avg mean mittelwert median min max")
_DERIVED = _SUMMARY | vocabulary("peak std target smoothed predicted")
_OTHER = vocabulary(
    "ping rtt latency delay jitter response timeout zone loss error drop retransmit retr frame "
    "rsrp rsrq rssi snr sinr cqi mcs bler signal power lat latitude lon longitude km kmh mph hz "
    "bytes size packets count index idx seq id no n row unnamed"
)
# Tools that do not state their unit: G-NetTrack and speedtest-cli, by the headings that mark each.
_TOOLS = {
    "kbit/s": {"timestamp", "dlbitrate", "ulbitrate"},
    "bit/s": {"timestamp", "sponsor", "serverid", "download", "upload"},
}
_Numbers = Callable[[int, bool], np.ndarray]  # A column's, given whether its unit is a small one.


def _rate_rank(heading: str) -> int:
    """0 unless the heading may be the uplink's rate, and higher the more plainly it says so."""
    found, unit = set(words(heading)), rate_unit_in(heading)
    if found & _DOWN and not found & (_UP | _SHORT_UP):
        return 0
    if not unit and (found & (_OTHER | _TIME) or time_unit_in(heading)):
        return 0
    named = 3 if unit else 2 if found & _RATE else 1 if "speed" in found else 0
    up = bool(found & _UP or (found & _SHORT_UP and (named or len(found) == 1)))
    return (16 * up + 4 * named + (not found & _DERIVED)) if up or named else 0


def _time_rank(heading: str) -> int:
    found, unit = set(words(heading)), bool(time_unit_in(heading))
    if found & (_OTHER | _UP | _DOWN) or rate_unit_in(heading):
        return 0
    if found & _DURATION:
        return 2
    if found & _TIME:
        return 6 + unit - ("end" in found)
    return 4 if found & (_DAY | {"start"}) else 3 if unit or "interval" in found else 0


def _is_value(cell: str) -> bool:
    number, unit = split_unit(cell)
    if tables.is_number(number):
        return not unit or bool(rate_unit_in(unit) or time_unit_in(unit))
    return is_stamp(cell) and cell[0].isdigit()


def delimiter_of(text: str) -> str | None:
    """Where spaces divide the numbers, or they have a single heading, commas are decimal ones."""
    lines = tables.top_lines(text)
    spaced = [x for x in lines if re.search(r"\d\s+\d", x) and re.fullmatch(r"[-+.,\deE\s]*", x)]
    if 2 * sum(all(re.search(r"\d$", part) for part in x.split()) for x in spaced) > len(lines):
        return tables.delimiter_of(text, "\t") or " "
    if lines and rate_unit_in(lines[0]) and all(map(tables.is_number, lines[1:])):
        return tables.delimiter_of(lines[0])
    return tables.delimiter_of(text) or tables.delimiter_of(text, " ")


def find_table(rows: list[Row], delimiter: str | None, units: Units) -> Table:
    values = [0 if row.comment else sum(map(_is_value, row.cells)) for row in rows[:TOP_ROWS]]
    if not any(values):
        raise ValueError("it holds no rows of numbers")
    usual = statistics.median_high(filter(None, values))  # A note such as `Samples,40` has fewer.
    first = next(i for i, count in enumerate(values) if count >= usual)
    options = units.time_column, units.rate_column
    return tables.find_table(rows, first, (_time_rank, _rate_rank), options, delimiter == " ")


def may_be_packets(table: Table, units: Units) -> bool:
    """Whether it is one column that nothing says to be rates, as Mahimahi's is."""
    said = units.rate or units.rate_column or table.best(_rate_rank, table.columns)
    return len(table.columns) == 1 and not said


def read_table(table: Table, delimiter: str | None, units: Units, warnings: list[str]) -> Parsed:
    """A refusal names the flags that both the time and the rate lack."""
    time, rate = _choose_columns(table, units)
    table = _only_samples(table, [rate] if time is None else [time, rate], warnings)

    def numbers(column: int, small_unit: bool) -> np.ndarray:
        cells = [split_unit(cell)[0] for cell in table.cells(column)]
        others = (split_unit(x)[0] for i in (time, rate) if i is not None for x in table.cells(i))
        mark = units.decimal_mark or tables.shown_mark(cells) or tables.shown_mark(others)
        mark = mark or trace_units.evident_mark(cells, delimiter, small_unit)
        values = [tables.parse_number(cell, mark) for cell in cells]
        if None in values:
            row = table.rows[values.index(None)]
            raise ValueError(
                f"line {row.line} has {row.cell(column)[:40]!r} where a number belongs"
            )
        return np.array(values)

    rate_units = _rate_units(table, rate, units.rate)
    missing = [] if all(rate_units) else ["the rate has no unit: give --rate-unit, such as Mbit/s"]
    try:
        if time is None:
            times, times_are = _even_spans(table, rate, units.interval_ms, warnings)
        else:
            times, times_are = _times(table, time, units.time, numbers, warnings)
    except ValueError as error:
        missing.insert(0, str(error))
    if missing:
        raise ValueError(". Also, ".join(missing))
    scales = {unit: trace_units.rate_scale(unit) for unit in rate_units}
    mbps = numbers(rate, max(scales.values()) < 0.1) * [scales[unit] for unit in rate_units]
    rising = times[0] == 0 or (len(times) > 3 and (np.diff(times) > 0).all())
    are_spans = time is None or (time in table.columns_with(_DURATION) and not rising)
    run = Run(times, mbps) if are_spans else _timed_run(table, times, mbps, warnings)
    return f"rates in {' and '.join(scales)}, {times_are}", [run]


def _choose_columns(table: Table, units: Units) -> tuple[int | None, int]:
    """The columns of the time, if there is one, and of the rate."""
    rate = table.choose("--rate-column", units.rate_column, table.best(_rate_rank, table.columns))
    days = [i for i, x in enumerate(table.rows[0].cells) if DATE.search(x) and not is_stamp(x)]
    times = table.best(_time_rank, (i for i in table.columns if i != rate and i not in days))
    time = None
    if not tables.is_none(units.time_column):
        time = table.choose("--time-column", units.time_column, times)
    lacking = (units.time_column is None) + (rate is None)
    if (
        lacking and not table.header
    ):  # The columns must leave no choice: a rate, after at most a time.
        top = replace(table, rows=table.rows[:TOP_ROWS])
        numeric = [i for i in table.columns if np.mean(list(map(_is_value, top.cells(i)))) >= 0.5]
        spare = [i for i in numeric if i not in (time, rate)]
        if len(spare) > lacking:
            raise ValueError(
                f"no headings say which column of {table.describe(spare)} is which. "
                "Give --time-column (or `none`) and --rate-column"
            )
        if rate is None and spare:
            rate = spare.pop(0 if rate_unit_in(table.rows[0].cell(spare[0])) else -1)
        time = spare[0] if spare else time
    if rate is None or rate == time:
        lack = "only the downlink" if table.columns_with(_DOWN) else "no column of rates"
        among = table.describe([i for i in table.columns if i != time] or table.columns)
        raise ValueError(f"it has {lack} among {among}. Name one with --rate-column")
    return time, rate


def _only_samples(table: Table, columns: list[int], warnings: list[str]) -> Table:
    """The uplink's rows that have all of `columns`, without the totals and remarks under them."""
    directions = table.columns_with(_DIRECTION)
    rows = [x for x in table.rows if not any(_DOWN & set(words(x.cell(i))) for i in directions)]
    if not rows:
        raise ValueError("its rows say that they are all of the downlink")
    if downlink := len(table.rows) - len(rows):
        warnings.append(f"Its {downlink} rows of the downlink are left out.")

    def is_remark(row: Row) -> bool:
        sums_up = any(
            x.casefold().rstrip(":.") in _SUMMARY for x in {*row.cells} - {*rows[0].cells}
        )
        return sums_up or not re.search(r"^\W*\d|\d:\d", row.cell(columns[0]))

    kept = [row for row in rows if not any(tables.is_missing(row.cell(i)) for i in columns)]
    while kept and is_remark(kept[-1]):
        kept.pop()
    if not kept:
        raise ValueError(f"its column of rates, column {columns[-1] + 1}, holds no samples")
    if lines := sorted({row.line for row in rows} - {row.line for row in kept}):
        more = f", like {len(lines) - 1} more" * (len(lines) > 1)
        warnings.append(f"Line {lines[0]} holds no sample, and is left out{more}.")
    return replace(table, rows=kept)


def _row_units(
    table: Table, written: list[str], find: Callable[[str], str | None], given: str | None
) -> list[str | None]:
    """The unit that each row has `written`. One that is `given` overrides it, unless they vary."""
    found = {text: find(text) for text in set(written)}
    if given and len(found) == 1:
        return [given] * len(written)
    for row, text in zip(table.rows, written, strict=True):
        if text and not found[text]:
            raise ValueError(f"line {row.line} has {text[:40]!r} where a unit belongs")
    return [found[text] or given for text in written]


def _rate_units(table: Table, rate: int, given: str | None) -> list[str]:
    """Each row's unit, or "" if nothing gives it."""
    written = [split_unit(cell)[1] for cell in table.cells(rate)]
    for column in (rate + 1, *table.columns_with({"unit", "units"})):
        if rate_unit_in(cell := table.rows[0].cell(column)) == cell:
            written = table.cells(column)
    names = ["".join(words(note)) for note in table.notes]
    tools = (unit for unit, own in _TOOLS.items() if names[rate] in own and own <= {*names})
    stated = rate_unit_in(table.notes[rate]) or next(tools, "")
    return [unit or stated for unit in _row_units(table, written, rate_unit_in, given)]


def _even_spans(
    table: Table, rate: int, interval_ms: float | None, warnings: list[str]
) -> tuple[np.ndarray, str]:
    """Each sample's span in ms, and how that was found."""
    # The NYU-METS data set has just a rate and its unit on each line.
    if not (interval_ms or table.header) and rate_unit_in(table.rows[0].cell(rate + 1)):
        interval_ms = trace_units.DEFAULT_INTERVAL_MS
        warnings.append("There are no times, so samples are 100 ms apart, or --interval-ms.")
    if not interval_ms:
        raise ValueError(
            "it has no times: give the step between samples with --interval-ms, or their column "
            "with --time-column"
        )
    return np.full(len(table.rows), interval_ms), f"{interval_ms:g} ms apart"


def _times(
    table: Table, time: int, given: str | None, numbers: _Numbers, warnings: list[str]
) -> tuple[np.ndarray, str]:
    """The times in ms, and how they were found."""
    cells, heading = table.cells(time), words(table.notes[time])
    if is_stamp(cells[0]):
        for column in set(table.columns_with(_DAY)) - {time}:
            days = list(map(_as_date, table.cells(column)))
            if all(map(DATE.search, days)) and not DATE.search(cells[0]):
                cells = [f"{day} {clock}" for day, clock in zip(days, cells, strict=True)]
        last_part = given or ("s" if "ss" in heading else "min" if "hh" in heading else None)
        by_line = {row.line: cell for row, cell in zip(table.rows, cells, strict=True)}
        return trace_units.stamps_ms(by_line, last_part, warnings), "times by the clock"
    own = _row_units(table, [split_unit(cell)[1] for cell in cells], time_unit_in, given)
    unit = given or time_unit_in(table.notes[time]) or own[-1]
    values = numbers(time, unit in ("ms", "us", "ns"))
    if not (unit := unit or trace_units.evident_unit(values)):
        raise ValueError("the time has no unit: give --time-unit, such as s or ms")
    return values * [trace_units.TIME_UNITS[x or unit] for x in own], f"times in {unit}"


def _as_date(cell: str) -> str:
    """A spreadsheet may save a date as its count of days."""
    is_count = re.fullmatch(r"[3-7]\d{4}", cell)
    return str(date(1899, 12, 30) + timedelta(int(cell))) if is_count else cell


def _timed_run(table: Table, times: np.ndarray, mbps: np.ndarray, warnings: list[str]) -> Run:
    """Each rate holds until the next time, and the last for a usual step."""
    if table.header and (np.diff(times) <= 0).all():  # The newest comes first.
        times, mbps = times[::-1], mbps[::-1]
    steps, hint = np.diff(times), "If the time is in another column, give --time-column (or `none`)"
    if (steps < 0).any():
        line = table.rows[np.argmax(steps < 0) + 1].line
        raise ValueError(f"time runs backwards on line {line}. {hint}")
    if not steps.any():
        raise ValueError(f"it needs samples at two different times. {hint}")
    # A staircase is drawn with two rows for each time, and the first only ends the last step.
    level = (np.diff(mbps) == 0) & (steps > 0)
    ends_step = np.append(steps == 0, False) & np.insert(level, 0, False)
    # Other rows with one time, from a coarse clock, share it.
    starts, counts = np.unique(times[~ends_step], return_counts=True)
    if np.median(counts) > 1:
        warnings.append(
            "Several rows have each time, and are read as one after another. "
            "If they are different links or directions, keep only the uplink's."
        )
    spans = np.append(np.diff(starts), np.median(np.diff(starts)))
    return Run(np.repeat(spans / counts, counts), mbps[~ends_step])

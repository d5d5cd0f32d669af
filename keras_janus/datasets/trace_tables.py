"""Traces laid out in rows and columns, and their units."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_janus.datasets.tables import (
    Row,
    decimal_mark,
    find_delimiter,
    parse_number,
    split_rows,
)

TIME_UNITS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4}
_TIME_WORDS = {
    "us": r"[uµμ]s|microsec\w*",
    "ms": r"ms|msecs?|millis\w*",
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
}
_RATE_UNIT = re.compile(
    r"(?<![a-z])(ki|mi|gi|k|m|g|kilo|mega|giga)?(bits?|bytes?|b)"
    r"\s*(?:ps|(?:/|p|_|[ _]?per[ _]?)\s*s(?:ec|econd)?)(?![a-z])"
    r"|(?<![a-z])(k|m|g)(bits?)(?![a-z])",
    re.IGNORECASE,
)
_TIME_COLUMN = re.compile(r"time|elapsed|zeit|^t\b|^(sec|seconds?|ms)$", re.IGNORECASE)
_RATE_COLUMN = re.compile(r"rate|throughput|bandwidth|speed|uplink|upload|tput|\bbw", re.IGNORECASE)
_MAHIMAHI_PACKET_BITS = 1500 * 8
_MAHIMAHI_BIN_MS = 10
_MAX_MAHIMAHI_MS = 10**8


@dataclass(frozen=True)
class Units:
    """What the user says of a trace. It overrides what the file says or suggests."""

    time: str | None = None
    rate: str | None = None
    interval_ms: float | None = None

    def __post_init__(self) -> None:
        if self.time is not None and self.time not in TIME_UNITS:
            raise ValueError(
                f"The time unit must be in {list(TIME_UNITS)}. Received: {self.time!r}"
            )
        if self.rate is not None:
            rate_scale(self.rate)
        if self.interval_ms is not None and not 0 < self.interval_ms < np.inf:
            raise ValueError(f"The interval must be positive. Received: {self.interval_ms}")


class Run(NamedTuple):
    spans_ms: np.ndarray
    mbps: np.ndarray
    number: int = 1


class _Column(NamedTuple):
    heading: str
    values: np.ndarray


@dataclass(frozen=True)
class Reading:
    format: str
    runs: list[Run]
    warnings: list[str] = field(default_factory=list)


def rate_scale(unit: str) -> float:
    """Mbit/s in one of `unit`. As usual, a capital B is bytes."""
    match = _RATE_UNIT.search(unit)
    if not match:
        raise ValueError(f"A rate unit looks like Mbit/s, kbps or MB/s. Received: {unit!r}")
    prefix, base = (match[1] or match[3] or "").lower(), match[2] or match[4]
    power = "kmg".index(prefix[0]) + 1 if prefix else 0
    bits = 8 if base.lower().startswith("byte") or (base == "B" and "PS" not in match[0]) else 1
    return bits * (1024 if prefix in ("ki", "mi", "gi") else 1000) ** power / 1e6


def _timed_run(times_ms: np.ndarray, mbps: np.ndarray) -> Run:
    """Each rate holds until the next time, and the last for a usual step."""
    steps = np.diff(times_ms)
    if (steps < 0).any():
        where = int(np.argmax(steps < 0))
        raise ValueError(f"time runs backwards after sample {where + 1}")
    if not steps.any():
        raise ValueError("it needs samples at two different times")
    return Run(np.append(steps, np.median(steps[steps > 0])), mbps)


def numbers_in_line(line: str, number: int) -> np.ndarray:
    """The numbers of one line of samples."""
    cells = split_rows(line, find_delimiter(line, ("\t", ";", ",", " ")))[0].cells
    mark = decimal_mark(cells) or ","
    return np.array([_number(cell, mark, number) for cell in cells if cell])


def read_table(text: str, units: Units) -> Reading:
    """Mahimahi's packet times, a list of rates, or columns of time and rate."""
    warnings: list[str] = []
    columns = _numeric_columns(split_rows(text, _delimiter(text)), warnings)
    first = next(iter(columns.values()))
    if len(columns) == 1:
        return _one_column(first.values, first.heading, units, warnings)
    if len(first.values) == 1 and len(columns) > 2:
        return _untimed(np.concatenate([c.values for c in columns.values()]), "", units, warnings)
    headings = {index: column.heading for index, column in columns.items()}
    time, rate = (columns[index] for index in _choose_columns(headings, warnings))
    time_unit = units.time or _time_unit(time.heading, time.values, warnings)
    rate_unit = _rate_unit(rate.heading, units, warnings)
    run = _timed_run(time.values * TIME_UNITS[time_unit], rate.values * rate_scale(rate_unit))
    return Reading(f"times in {time_unit} and rates in {rate_unit}", [run], warnings)


def _numeric_columns(rows: list[Row], warnings: list[str]) -> dict[int, _Column]:
    """The columns of numbers, each with its heading and with any unit that its cells repeat."""
    mark = decimal_mark(_split_unit(cell)[0] for row in rows for cell in row.cells)
    if mark is None:
        warnings.append("Numbers such as 1,234 are read with a decimal comma.")
        mark = ","

    def numeric(row: Row) -> list[int]:
        numbers = [parse_number(_split_unit(cell)[0], mark) for cell in row.cells]
        return [index for index, number in enumerate(numbers) if number is not None]

    counts = [len(numeric(row)) for row in rows]
    if not any(counts):
        raise ValueError("it holds no rows of numbers")
    first = next(i for i, count in enumerate(counts) if count >= min(max(counts), 2))
    indices = numeric(rows[first])
    titles = [row.cells for row in rows[max(first - 2, 0) : first]]
    body = [row for row in rows[first:] if row.cells not in titles]
    strays = [row for row in rows[:first] if numeric(row)]
    if len(body) > 1 and indices[0] not in numeric(body[-1]):
        strays.append(body.pop())
    warnings += [f"Line {row.line} is not a sample, and is left out." for row in strays]
    headings = [cells for cells in titles if len(cells) > indices[-1]] or titles[-1:]
    columns = {}
    for index in indices:
        cells = [_split_unit("".join(row.cells[index : index + 1])) for row in body]
        values = [_number(c[0], mark, row.line) for c, row in zip(cells, body, strict=True)]
        suffixes = sorted({unit for _, unit in cells if unit})
        if len(suffixes) > 1:
            raise ValueError(f"column {index + 1} mixes the units {suffixes}")
        words = suffixes + [row[index] for row in headings if index < len(row)]
        columns[index] = _Column(" ".join(words), np.array(values))
    return columns


def _split_unit(cell: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*\d)\s*([A-Za-zµ/]+)", cell)
    return (match[1], match[2]) if match and re.match(r"[-+.\d]", cell) else (cell, "")


def _delimiter(text: str) -> str:
    # Spaces delimit only where they stand between two digits, and the comma is then a decimal one.
    lines = [line for line in text.split("\n")[:2000] if line.strip()]
    spaced = sum(bool(re.fullmatch(r" *[\d.,eE+-]*\d( +[\d.,eE+-]*\d)+ *", line)) for line in lines)
    return " " if 2 * spaced > len(lines) else find_delimiter(text)


def _number(cell: str, mark: str, line: int) -> float:
    value = parse_number(cell, mark)
    if value is None:
        raise ValueError(f"line {line} has {cell[:40]!r} where a number belongs")
    return value


def _choose_columns(headings: dict[int, str], warnings: list[str]) -> tuple[int, int]:
    rates = [
        c for c, text in headings.items() if _RATE_UNIT.search(text) or _RATE_COLUMN.search(text)
    ]
    times = [c for c, text in headings.items() if _TIME_COLUMN.search(text) and c not in rates]
    time = (times or [c for c in headings if c not in rates] or list(headings))[0]
    others = [c for c in rates if c != time] or [c for c in headings if c != time]
    rate = next((c for c in others if re.search(r"(?i)\bu[pl]", headings[c])), others[0])
    if len(headings) > 2 and (len(times) != 1 or len(others) != 1):
        warnings.append(
            f"Column {time + 1} is read as the time, and column {rate + 1} as the rate."
        )
    return time, rate


def _time_unit(heading: str, times: np.ndarray, warnings: list[str]) -> str:
    for unit, words in _TIME_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", heading, re.IGNORECASE):
            return unit
    unit = "ms" if len(times) > 1 and np.median(np.diff(times)) >= 10 else "s"
    warnings.append(f"The time has no unit, and is read as {unit}; --time-unit says otherwise.")
    return unit


def _rate_unit(heading: str, units: Units, warnings: list[str]) -> str:
    if units.rate:
        return units.rate
    if match := _RATE_UNIT.search(heading):
        return match[0]
    warnings.append("The rate has no unit, and is read as Mbit/s; --rate-unit says otherwise.")
    return "Mbit/s"


def _one_column(values: np.ndarray, heading: str, units: Units, warnings: list[str]) -> Reading:
    rising = (np.diff(values) >= 0).all() and (values % 1 == 0).all() and values[0] >= 0
    said_rates = units.rate or _RATE_UNIT.search(heading) or _RATE_COLUMN.search(heading)
    if said_rates or not rising or not 0 < values[-1] <= _MAX_MAHIMAHI_MS:
        if _TIME_COLUMN.search(heading) and not said_rates:
            raise ValueError(f"it has the times {heading!r}, but no column of rates")
        return _untimed(values, heading, units, warnings)
    if len(values) < 100:
        warnings.append(
            "Rising whole numbers are read as Mahimahi times; --rate-unit makes them rates."
        )
    packets = np.bincount((values - 1).clip(0).astype(int) // _MAHIMAHI_BIN_MS)
    spans = np.diff(np.append(np.arange(len(packets)) * _MAHIMAHI_BIN_MS, values[-1]))
    run = Run(spans, packets * _MAHIMAHI_PACKET_BITS / spans / 1e3)
    return Reading("Mahimahi, one 1500-byte packet at each time in ms", [run], warnings)


def _untimed(rates: np.ndarray, heading: str, units: Units, warnings: list[str]) -> Reading:
    unit, interval = _rate_unit(heading, units, warnings), units.interval_ms or 100.0
    if units.interval_ms is None:
        warnings.append(
            "There are no times, so samples are 100 ms apart; --interval-ms says otherwise."
        )
    run = Run(np.full(len(rates), interval), rates * rate_scale(unit))
    return Reading(f"rates in {unit}, {interval:g} ms apart", [run], warnings)

"""A trace's rates and times as they are written: units, decimal marks, times of day and dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from keras_janus.core.checks import positive_number
from keras_janus.datasets.tables import THREE_DIGITS, spaced, words

DEFAULT_INTERVAL_MS = 100.0
TIME_UNITS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4, "h": 3.6e6, "d": 8.64e7}
_RATE_UNIT = re.compile(
    r"(?<![a-z])(?:(ki|mi|gi|k|m|g|kilo|mega|giga)[ _-]?)?(bits?|bytes?|b)"
    r"\s?(?:ps|(?:/|p|_|\.| |[ _]?per[ _]?)\s?s(?:ec|econd)?)(?![a-z])"
    r"|(?<![a-z])(k|m|g)(bits?)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_TIME_UNIT = re.compile(
    r"(?P<ns>ns|nsecs?|nanos.*)|(?P<us>us|μs|usecs?|micros.*)|(?P<ms>ms|msecs?|millis.*)"
    r"|(?P<s>s|secs?|seconds?|sek|sekunden?)|(?P<min>mins?|minutes?|minuten)|(?P<h>hrs?|hours?)"
)
_WITH_UNIT = re.compile(r"([-+.,\d].*?)(?<=\d)\s*([^\W\d_][^\d]*)")
_INTERVAL = re.compile(r"^([\d.]+) ?- ?[\d.]+(?=[ a-z]*$)")
# pandas writes the days before a duration.
_CLOCK = re.compile(r"(?:0 days )?(\d{1,4}(?::\d\d?){1,2})([.,]\d+)?")
# 2024.01.31_10.16.30 and 20240131101630, as loggers write them.
_LOGGED = re.compile(
    r"((?:19|20)\d\d)[-.]?([01]\d)[-.]?([0-3]\d)[_ T-]?"
    r"([0-2]\d)[-.]?([0-5]\d)[-.]?([0-5]\d(?:\.\d+)?)"
)
DATE = re.compile(
    r"\d([-/.])\d\d?\1\d|^\d{8}[_ T-]?\d\d:?\d\d:?\d\d(?!\d)"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\W{1,2}\d",
    re.IGNORECASE,
)


class Run(NamedTuple):
    """Samples that follow one another."""

    spans_ms: np.ndarray
    mbps: np.ndarray


# What the reader of a format gives: how it understood the file, and the samples.
Parsed = tuple[str, list[Run]]


@dataclass(frozen=True)
class Units:
    """What the user says of a trace. It overrides what the file says or suggests.

    A table's columns are given by heading, or by number from 1.
    """

    time: str | None = None
    rate: str | None = None
    interval_ms: float | None = None
    decimal_mark: str | None = None
    time_column: str | None = None
    rate_column: str | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("time_unit", self.time, list(TIME_UNITS)),
            ("decimal_mark", self.decimal_mark, [".", ","]),
        ):
            if value is not None and value not in choices:
                raise ValueError(f"`{name}` must be in {choices}. Received: {name}={value!r}")
        if self.rate is not None:
            rate_scale(self.rate)
        if self.interval_ms is not None:
            positive_number("interval_ms", self.interval_ms)


def split_unit(cell: str) -> tuple[str, str]:
    """`12 Mbps` as its number and its unit. The interval `0.5-1.0` is its start."""
    cell = _INTERVAL.sub(r"\1", cell)
    match = _WITH_UNIT.fullmatch(cell) if cell[-1:].isalpha() and len(cell) < 80 else None
    return (match[1], match[2]) if match else (cell, "")


def rate_unit_in(text: str) -> str | None:
    """The unit of rate that a heading or a cell names."""
    match = _RATE_UNIT.search(text) or _RATE_UNIT.search(spaced(text))
    return match[0] if match else None


def rate_scale(unit: str) -> float:
    """Mbit/s in one of `unit`. As usual, a capital B is bytes."""
    match = _RATE_UNIT.search(unit)
    if not match:
        raise ValueError(f"A rate unit looks like Mbit/s, kbps or MB/s. Received: {unit!r}")
    prefix, base = (match[1] or match[3] or "").lower(), match[2] or match[4]
    power = "kmg".index(prefix[0]) + 1 if prefix else 0
    bits = 8 if base.lower().startswith("byte") or (base == "B" and "PS" not in match[0]) else 1
    return bits * (1024 if prefix in ("ki", "mi", "gi") else 1000) ** power / 1e6


def time_unit_in(text: str) -> str | None:
    """The unit of time that a heading or a cell names."""
    return next((x.lastgroup for x in map(_TIME_UNIT.fullmatch, words(text)) if x), None)


def evident_unit(times: np.ndarray) -> str | None:
    """The unit of times that state none, if they are Unix times or a spreadsheet's dates."""
    for unit in ("s", "ms", "us", "ns"):
        if 1e12 <= times[0] * TIME_UNITS[unit] < 4e12:  # From 2001 to 2096.
            return unit
    # A spreadsheet counts days from 1900. As seconds, such steps would be too short for a log.
    return "d" if 36_000 < times[0] < 73_000 and np.ptp(times) / len(times) < 5e-3 else None


def evident_mark(cells: Sequence[str], delimiter: str | None, small_unit: bool) -> str:
    """The decimal mark of a column in which every mark has three digits after it, as in 1.234.

    `small_unit` is one in which values run into thousands, such as kbit/s or ms.
    """
    marked = list(filter(THREE_DIGITS.fullmatch, cells))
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
        return "," if mark == "." else "."
    elif not (small_unit or carries_on) and (mark == "." or delimiter == ";"):
        return mark
    raise ValueError(
        f"the {mark!r} in {marked[0]} may be a decimal mark or a thousands separator. "
        "Give the decimal mark with --decimal-mark"
    )


def is_stamp(cell: str) -> bool:
    """Whether the cell holds a time of day, with or without a date."""
    return bool(re.search(r"\d:\d", cell) or _LOGGED.fullmatch(cell))


def stamps_ms(cells: dict[int, str], unit: str | None, warnings: list[str]) -> np.ndarray:
    """Times of day, or dates with times, in milliseconds. `cells` are by their line."""
    first = next(iter(cells.values()))
    if not DATE.search(first):
        clocks = np.array([_clock_ms(line, cell, unit) for line, cell in cells.items()])
        # What seems a step of most of a day, or of an hour in 59:59.9, is the clock going round.
        hourly = first.count(":") == 1 and clocks.max() < TIME_UNITS["h"] and unit != "min"
        return np.unwrap(clocks, period=TIME_UNITS["h" if hourly else "d"])
    orders = [
        np.array([_moment_ms(line, cell, day_first) for line, cell in cells.items()])
        for day_first in ([False] if re.match(r"\d{4}", first) else [False, True])
    ]
    lengths = [np.abs(np.diff(times)).sum() for times in orders]
    if np.ptp(lengths):  # Within one day, the order of day and month makes no difference.
        order = ("month", "day")[np.argmin(lengths)]
        warnings.append(f"Dates such as {first!r} are read {order} first, for the smaller gaps.")
    return orders[np.argmin(lengths)]


def _clock_ms(line: int, cell: str, unit: str | None) -> float:
    if not (match := _CLOCK.fullmatch(cell)):
        return _moment_ms(line, cell) % TIME_UNITS["d"]
    fields = [int(field) for field in match[1].split(":")]
    last = "s" if len(fields) == 3 or match[2] else unit
    if last not in ("s", "min"):
        raise ValueError(
            f"the time {cell!r} on line {line} may be minutes and seconds, or hours and minutes. "
            "Give the unit of its last part with --time-unit s or min"
        )
    fraction = float((match[2] or "0").replace(",", "."))
    return (float(np.polyval(fields, 60)) + fraction) * TIME_UNITS[last]


def _moment_ms(line: int, cell: str, day_first: bool = False) -> float:
    match = _LOGGED.fullmatch(cell)
    text = "{}-{}-{} {}:{}:{}".format(*match.groups()) if match else cell
    try:
        try:
            moment = datetime.fromisoformat(text)  # A hundred times as fast as the parser.
        except ValueError:
            from dateutil import parser  # A device copy does not install it.

            moment = parser.parse(text, dayfirst=day_first, tzinfos=lambda _, offset: offset)
        return round(1e3 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 3)
    except (ValueError, ArithmeticError):
        raise ValueError(f"line {line} has {cell[:40]!r} where a time belongs") from None

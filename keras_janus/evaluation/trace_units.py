"""A trace's rates and times as they are written: units, times of day, and dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import numpy as np

from keras_janus.core.checks import positive_number
from keras_janus.datasets.tables import spaced, words

DEFAULT_INTERVAL_MS = 100.0
TIME_UNITS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4, "h": 3.6e6, "d": 8.64e7}
_RATE_UNIT = re.compile(
    r"(?<![a-z])(?:(ki|mi|gi|k|m|g|kilo|mega|giga)[ _-]?)?(bits?|bytes?|b)"
    r"\s?(?:ps|(?:/|p|_|\.| |[ _]?per[ _]?)\s?s(?:ec|econd)?)(?![a-z])"
    r"|(?<![a-z])(k|m|g)(bits?)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_UNIT_WORDS = {
    "ns": "ns|nsecs?|nanos.*",
    "us": "us|μs|usecs?|micros.*",
    "ms": "ms|msecs?|millis.*",
    "s": "s|secs?|seconds?|sek|sekunden?",
    "min": "mins?|minutes?|minuten",
    "h": "hrs?|hours?",
}
_CLOCK = re.compile(r"(\d{1,4}):(\d\d?)(?::(\d\d?))?([.,]\d+)?")
# 2024.01.31_10.16.30 and 20240131101630, as loggers write them.
_LOGGED = re.compile(
    r"((?:19|20)\d\d)[-.]?([01]\d)[-.]?([0-3]\d)[_ T-]?"
    r"([0-2]\d)[-.]?([0-5]\d)[-.]?([0-5]\d(?:\.\d+)?)"
)
_DATE = re.compile(
    r"\d([-/.])\d\d?\1\d|^\d{8}[_ T-]?\d\d:?\d\d:?\d\d(?!\d)"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\W{1,2}\d",
    re.IGNORECASE,
)
_DAY_MS = TIME_UNITS["d"]
_SOME_DAY = datetime(2000, 1, 1)


@dataclass(frozen=True)
class Units:
    """What the user says of a trace. It overrides what the file says or suggests."""

    time: str | None = None
    rate: str | None = None
    interval_ms: float | None = None
    decimal_mark: str | None = None

    def __post_init__(self) -> None:
        if self.time is not None and self.time not in TIME_UNITS:
            raise ValueError(
                f"The time unit must be in {list(TIME_UNITS)}. Received: {self.time!r}"
            )
        if self.rate is not None:
            rate_scale(self.rate)
        if self.interval_ms is not None:
            positive_number("interval_ms", self.interval_ms)
        if self.decimal_mark not in (None, ".", ","):
            raise ValueError(
                f"The decimal mark must be '.' or ','. Received: {self.decimal_mark!r}"
            )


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
    found = words(text)
    return next(
        (unit for unit, names in _UNIT_WORDS.items() if any(re.fullmatch(names, w) for w in found)),
        None,
    )


def is_stamp(cell: str) -> bool:
    """Whether the cell holds a time of day, with or without a date."""
    return bool(re.search(r"\d:\d", cell) or _LOGGED.fullmatch(cell))


def has_date(cell: str) -> bool:
    return bool(_DATE.search(cell))


def is_date(cell: str) -> bool:
    """Whether the cell holds a date without a time of day."""
    return has_date(cell) and not is_stamp(cell)


def date_in(cell: str) -> str | None:
    """The date in a cell that holds only that, perhaps as a spreadsheet's count of days."""
    if re.fullmatch(r"[3-7]\d{4}", cell):
        return str(date(1899, 12, 30) + timedelta(int(cell)))
    return cell if is_date(cell) else None


def evident_unit(times: np.ndarray) -> str | None:
    """The unit of times that state none, if they are Unix times or a spreadsheet's dates."""
    for unit in ("s", "ms", "us", "ns"):
        if 1e12 <= times[0] * TIME_UNITS[unit] < 4e12:  # From 2001 to 2096.
            return unit
    # A spreadsheet counts days from 1900. As seconds, such steps would be too short for a log.
    steps = np.abs(np.diff(times))
    in_days = 36_000 < times[0] < 73_000 and steps.any() and np.median(steps[steps > 0]) < 5e-3
    return "d" if in_days else None


def stamps_ms(
    cells: Sequence[str], lines: Sequence[int], unit: str | None, warnings: list[str]
) -> np.ndarray:
    """Times of day, or dates with times, as milliseconds from the first."""
    if not has_date(cells[0]):
        clocks = np.array([_clock_ms(*pair, unit) for pair in zip(cells, lines, strict=True)])
        # What seems a step of most of a day, or of an hour in 59:59.9, is the clock going round.
        hourly = cells[0].count(":") == 1 and clocks.max() < TIME_UNITS["h"] and unit != "min"
        times = np.unwrap(clocks, period=TIME_UNITS["h"] if hourly else _DAY_MS)
        return times - times[0]
    year_first = re.match(r"\d{4}", cells[0])
    orders = []
    for day_first in (False,) if year_first else (False, True):
        moments = [_moment(*pair, day_first) for pair in zip(cells, lines, strict=True)]
        orders.append(np.array([(m - moments[0]).total_seconds() * 1e3 for m in moments]))
    # Within one day, the order of day and month makes no difference.
    shortest = int(np.argmin([np.abs(np.diff(times)).sum() for times in orders]))
    if not np.array_equal(orders[0], orders[-1]):
        warnings.append(
            f"Dates such as {cells[0]!r} are read with the {('month', 'day')[shortest]} first, "
            "which leaves the smaller gaps."
        )
    return orders[shortest]


def _clock_ms(cell: str, line: int, unit: str | None) -> float:
    match = _CLOCK.fullmatch(cell.removeprefix("0 days "))  # As pandas writes a duration.
    if not match:
        return (_moment(cell, line, False) - _SOME_DAY.replace(tzinfo=UTC)).total_seconds() * 1e3
    fields = [int(field) for field in match.groups()[:3] if field]
    fraction = float((match[4] or "0").replace(",", "."))
    last = "s" if len(fields) == 3 or match[4] else unit
    if last not in ("s", "min"):
        raise ValueError(
            f"the time {cell!r} on line {line} may be minutes and seconds, or hours and minutes. "
            "Give the unit of its last part with --time-unit s or min"
        )
    return (float(np.polyval(fields, 60)) + fraction) * TIME_UNITS[last]


def _moment(cell: str, line: int, day_first: bool) -> datetime:
    match = _LOGGED.fullmatch(cell)
    text = "{}-{}-{} {}:{}:{}".format(*match.groups()) if match else cell
    try:
        try:
            moment = datetime.fromisoformat(text)  # A hundred times as fast as the parser.
        except ValueError:
            from dateutil import parser  # A device copy does not install it.

            moment = parser.parse(
                text, default=_SOME_DAY, dayfirst=day_first, tzinfos=lambda _, offset: offset
            )
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, ArithmeticError):
        raise ValueError(f"line {line} has {cell[:40]!r} where a time belongs") from None

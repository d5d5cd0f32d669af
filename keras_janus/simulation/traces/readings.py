"""What every reader of traces takes and gives."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_janus.core.checks import positive_number
from keras_janus.datasets.tables import spaced

DEFAULT_INTERVAL_MS = 100.0
TIME_UNITS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4, "h": 3.6e6, "d": 8.64e7}
_RATE_UNIT = re.compile(
    r"(?<![a-z])(?:(ki|mi|gi|k|m|g|kilo|mega|giga)[ _-]?)?(bits?|bytes?|b)"
    r"\s?(?:ps|(?:/|p|_|\.| |[ _]?per[ _]?)\s?s(?:ec|econd)?)(?![a-z])"
    r"|(?<![a-z])(k|m|g)(bits?)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)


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


class Run(NamedTuple):
    """Samples that follow one another. `number` is the run's own, or its place from 1."""

    spans_ms: np.ndarray
    mbps: np.ndarray
    number: int = 1


@dataclass(frozen=True)
class Reading:
    format: str
    runs: list[Run]
    warnings: list[str] = field(default_factory=list)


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

"""The files that the Janus paper used: `Run N`, then its samples along a line."""

import re

import numpy as np

from keras_janus.datasets.numbers import parse_number, shown_mark
from keras_janus.datasets.tables import delimiter_of, split_rows
from keras_janus.simulation.traces.readings import (
    DEFAULT_INTERVAL_MS,
    Reading,
    Run,
    Units,
    rate_scale,
)

_HEADING = re.compile(r"[ \t\"]*run[ \t]+(\d{1,9})\W*", re.IGNORECASE)


def recognises(text: str) -> bool:
    """Whether the text has runs, and is not a table whose title happens to be `Run 1`."""
    runs = _lines_by_run(text)
    lines = [line for _, numbered in runs for _, line in numbered]
    if not runs or (lines and re.search(r"[^\W\d_eE]{3}", lines[0][:40])):
        return False
    return len(runs) > 1 or len(lines) <= 4 or len(re.findall(r"[\d.]+", lines[0])) > 4


def read(text: str, units: Units) -> Reading:
    unit, runs, jumps, sources = units.rate or "Mbit/s", [], 0, set()
    for number, lines in numbers_by_run(text, units.decimal_mark):
        lengths = [len(line) for line in lines]
        if len(lines) > 1 and lengths[::2] != lengths[1::2]:
            raise ValueError(
                "a run must be one line of rates, or pairs of equally long lines of times and "
                f"rates. Received: run {number}, with lines of {lengths[:20]} numbers"
            )
        for index in range(len(lines) > 1, len(lines), 2):
            # Logged times jump both ways by amounts that cancel, so only their usual step counts.
            steps = 1e3 * np.diff(lines[index - 1]) if index else np.empty(0)
            timed = bool((steps > 0).any())
            step = (
                float(np.median(steps[steps > 0]))
                if timed
                else units.interval_ms or DEFAULT_INTERVAL_MS
            )
            jumps += int((np.abs(steps - step) > step / 2).sum())
            sources.add(f"{step:.0f} ms apart ({'by their times in s' if timed else 'assumed'})")
            runs.append(Run(np.full(lengths[index], step), lines[index] * rate_scale(unit), number))
    jumped = f"Its times jump at {jumps} places; the samples are kept evenly spaced."
    layout = f"{len(runs)} runs in {unit}, samples {' or '.join(sorted(sources))}"
    return Reading(layout, runs, [jumped] if jumps else [])


def numbers_by_run(text: str, mark: str | None = None) -> list[tuple[int, list[np.ndarray]]]:
    """Each run's number, and its lines of numbers."""
    runs = [
        (number, [_numbers(*line, mark) for line in lines])
        for number, lines in _lines_by_run(text)
        if lines
    ]
    if not runs:
        raise ValueError("its runs hold no samples")
    return runs


def _lines_by_run(text: str) -> list[tuple[int, list[tuple[int, str]]]]:
    runs: list[tuple[int, list[tuple[int, str]]]] = []
    for place, line in enumerate(text.split("\n"), 1):
        if heading := _HEADING.fullmatch(line):
            runs.append((int(heading[1]), []))
        elif runs and re.search(r"\w", line) and not line.lstrip(' \t"').startswith("#"):
            runs[-1][1].append((place, line))
    return runs


def _numbers(place: int, line: str, mark: str | None) -> np.ndarray:
    try:
        rows = split_rows(line, delimiter_of(line, "\t;, ") or ",")
    except ValueError:
        raise ValueError(f"line {place} has an unclosed quote, or an overlong cell") from None
    cells = [cell for row in rows for cell in row.cells if cell]
    mark = mark or shown_mark(cells) or ("," if any("," in cell for cell in cells) else ".")
    values = [parse_number(cell, mark) for cell in cells]
    if None in values:
        raise ValueError(
            f"line {place} has {cells[values.index(None)][:40]!r} where a number belongs"
        )
    return np.array(values)

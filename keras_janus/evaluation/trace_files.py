"""Reading a network trace, whose format is told from its content, and its pings."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from keras_janus.datasets.tables import (
    delimiter_of,
    parse_number,
    read_text,
    shown_mark,
    split_rows,
)
from keras_janus.evaluation import trace_iperf as iperf
from keras_janus.evaluation.trace import ParsedTrace, Run, Trace
from keras_janus.evaluation.trace_tables import read_table
from keras_janus.evaluation.trace_units import DEFAULT_INTERVAL_MS, Units, rate_scale

DEFAULT_RTT_MS = 40.0
MAX_MBPS = 1e6
MAX_DAYS = 10_000
_RUN_HEADING = re.compile(r"[ \t\"]*run[ \t]+(\d{1,9})\W*", re.IGNORECASE)


@dataclass(frozen=True)
class TraceFile:
    """`understood` says what was read, and `warnings` what the user should check.

    `runs` are the parts of `trace`, each with its number: the N of `Run N`, or its place from 1.
    """

    name: str
    trace: Trace
    understood: str
    warnings: list[str] = field(default_factory=list)
    runs: list[tuple[int, Trace]] = field(default_factory=list)

    @property
    def summary(self) -> dict[str, float]:
        """What `simulate --json` says of the trace."""
        seconds = self.trace.duration_ms / 1e3
        return {"trace_mean_mbps": self.trace.mean_mbps, "trace_seconds": seconds}

    def only(self, parity: Literal["even", "odd"]) -> "TraceFile":
        """The runs with even numbers, or with odd ones, as a file of their own."""
        runs = [run for run in self.runs if ("even", "odd")[run[0] % 2] == parity]
        if not runs:
            raise ValueError(f"{self.name} has no {parity} runs")
        trace = Trace.joined([trace for _, trace in runs])
        understood = f"its {len(runs)} {parity}-numbered runs; {_figures(trace)}"
        return replace(self, trace=trace, runs=runs, understood=understood)


def read_trace(
    path: Path,
    units: Units | None = None,
    rtt_ms: float | None = None,
    *,
    time_column: str | None = None,
    rate_column: str | None = None,
) -> TraceFile:
    """Reads iperf's output, the Janus paper's runs, Mahimahi, or a table of time and rate.

    Pings come from the same path with `ping` for `throughput`, unless `rtt_ms` is given. A table's
    columns may be given by heading, or by number from 1.
    """
    units = units or Units()
    try:
        text = read_text(path)
        with np.errstate(all="ignore"):  # Whatever overflows is refused by the check.
            if iperf.is_json(text):
                parsed = iperf.read_json(text)
            elif iperf.is_text(text):
                parsed = iperf.read_text_log(text)
            elif _has_runs(text):
                parsed = _read_runs(text, units)
            else:
                parsed = read_table(text, units, time_column, rate_column)
            _check(parsed)
    except ValueError as error:
        raise ValueError(f"Cannot read the trace {path}: {error}") from error
    rtts, pinged = _round_trips(path, parsed.runs, rtt_ms)
    runs = [
        (run.number, Trace(run.spans_ms, run.mbps, each))
        for run, each in zip(parsed.runs, rtts, strict=True)
    ]
    trace = Trace.joined([trace for _, trace in runs])
    understood = f"{parsed.format}; {_figures(trace)}; {pinged}"
    return TraceFile(str(path), trace, understood, parsed.warnings, runs)


def _check(parsed: ParsedTrace) -> None:
    for spans, mbps, _ in parsed.runs:
        if (wrong := ~((mbps >= 0) & (mbps <= MAX_MBPS))).any():
            raise ValueError(
                f"a rate must be at least 0 and at most {MAX_MBPS:,.0f} Mbit/s. "
                f"Received: {mbps[wrong][0]:g}"
            )
        if not ((spans >= 0).all() and 1e-3 <= spans.sum() <= MAX_DAYS * 8.64e7):
            raise ValueError(
                f"its time must run forwards, for 1 us to {MAX_DAYS:,} days. "
                f"Received: {spans.sum() / 1e3:g} s"
            )


def _figures(trace: Trace) -> str:
    return (
        f"{trace.duration_ms / 1e3:.1f} s, mean {trace.mean_mbps:.3g} Mbit/s, "
        f"nothing carried for {trace.dead_share:.0%} of the time"
    )


def _round_trips(path: Path, runs: list[Run], rtt_ms: float | None) -> tuple[list[np.ndarray], str]:
    ping_path = pings_beside(path) if rtt_ms is None else None
    if ping_path is None:
        rtt = DEFAULT_RTT_MS if rtt_ms is None else rtt_ms
        if not 0 <= rtt < np.inf:
            raise ValueError(f"The round trip must be finite and at least 0. Received: {rtt}")
        return [np.full(len(run.mbps), rtt) for run in runs], f"round trip taken as {rtt:g} ms"
    try:
        pings = [lines[-1] for _, lines in _numbers_by_run(read_text(ping_path))]
    except ValueError as error:
        raise ValueError(
            f"Cannot read the pings {ping_path}: {error}. --rtt-ms does without them"
        ) from error
    # Pings were logged apart from the rates and carry no times: each run's are spread over one.
    spread = []
    for index, run in enumerate(runs):
        series = pings[index % len(pings)].clip(0)
        spread.append(series[np.linspace(0, len(series) - 1, len(run.mbps)).astype(int)])
    median = np.median(np.concatenate(spread))
    return spread, f"pings in ms from {ping_path.name}, median {median:.0f}"


def pings_beside(path: Path) -> Path | None:
    parts = list(path.resolve().parts)
    name = parts[-1].replace("throughput", "ping")
    candidates = [Path(*parts[:-1], name)]
    if "throughput" in parts[:-1]:
        parts[len(parts) - 2 - parts[-2::-1].index("throughput")] = "ping"
        candidates.insert(0, Path(*parts[:-1], name))
    return next((p for p in candidates if p != path.resolve() and p.is_file()), None)


def _has_runs(text: str) -> bool:
    """Whether the text has runs, and is not a table whose title happens to be `Run 1`."""
    runs = _lines_by_run(text)
    lines = [line for _, numbered in runs for _, line in numbered]
    if not runs or (lines and re.search(r"[^\W\d_eE]{3}", lines[0][:40])):
        return False
    return len(runs) > 1 or len(lines) <= 4 or len(re.findall(r"[\d.]+", lines[0])) > 4


def _read_runs(text: str, units: Units) -> ParsedTrace:
    """The files that the Janus paper used: `Run N`, then its samples along a line."""
    unit, runs, jumps, spacings = units.rate or "Mbit/s", [], 0, set()
    for number, lines in _numbers_by_run(text, units.decimal_mark):
        for times, rates in _paired(number, lines):
            # Logged times jump both ways by amounts that cancel, so only their usual step counts.
            steps = 1e3 * np.diff(times)
            if (steps > 0).any():
                step, source = float(np.median(steps[steps > 0])), "by their times in s"
            else:
                step, source = units.interval_ms or DEFAULT_INTERVAL_MS, "assumed"
            jumps += int((np.abs(steps - step) > step / 2).sum())
            spacings.add(f"{step:.0f} ms apart ({source})")
            runs.append(Run(np.full(len(rates), step), rates * rate_scale(unit), number))
    jumped = f"Its times jump at {jumps} places; the samples are kept evenly spaced."
    layout = f"{len(runs)} runs in {unit}, samples {' or '.join(sorted(spacings))}"
    return ParsedTrace(layout, runs, [jumped] if jumps else [])


def _paired(number: int, lines: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """A run's lines as times and rates. A single line has no times."""
    if len(lines) == 1:
        return [(np.empty(0), lines[0])]
    lengths = [len(line) for line in lines]
    if lengths[::2] != lengths[1::2]:
        raise ValueError(
            "a run must be one line of rates, or pairs of equally long lines of times and "
            f"rates. Received: run {number}, with lines of {lengths[:20]} numbers"
        )
    return list(zip(lines[::2], lines[1::2], strict=True))


def _numbers_by_run(text: str, mark: str | None = None) -> list[tuple[int, list[np.ndarray]]]:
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
        if heading := _RUN_HEADING.fullmatch(line):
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

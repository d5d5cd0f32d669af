"""Reading a network trace, whose format is told from its content."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from keras_janus.datasets import trace_tables
from keras_janus.datasets.tables import read_text
from keras_janus.datasets.trace import Trace
from keras_janus.datasets.trace_tables import Reading, Run, Units, rate_scale

DEFAULT_RTT_MS = 40.0
_RUN_HEADING = re.compile(r"^[ \t\"]*run[ \t]+\d+\W*?$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class TraceFile:
    """`understood` says what was read; `warnings` are the guesses that the user should check."""

    name: str
    trace: Trace
    understood: str
    warnings: list[str] = field(default_factory=list)
    runs: list[tuple[int, Trace]] = field(default_factory=list)

    @property
    def summary(self) -> dict[str, float]:
        """What `simulate --json` says of the trace."""
        return {
            "trace_mean_mbps": self.trace.mean_mbps,
            "trace_seconds": self.trace.duration_ms / 1e3,
        }

    def only(self, parity: Literal["even", "odd"]) -> "TraceFile":
        """The runs with even numbers, or with odd ones, as a file of their own."""
        runs = [run for run in self.runs if ("even", "odd")[run[0] % 2] == parity]
        if not runs:
            raise ValueError(f"{self.name} has no {parity} runs")
        trace = Trace.joined([trace for _, trace in runs])
        return replace(
            self, trace=trace, runs=runs, understood=f"The {parity} of {self.understood}"
        )


def read_trace(
    path: Path,
    units: Units | None = None,
    rtt_ms: float | None = None,
    *,
    time_column: str | None = None,
    rate_column: str | None = None,
) -> TraceFile:
    """Reads runs in `.list` layout, iperf3 JSON, Mahimahi, or a table of time and rate.

    Pings come from the same path with `ping` for `throughput`, unless `rtt_ms` is given.
    """
    units, text = units or Units(), read_text(path)
    try:
        if text.lstrip().startswith("{"):
            reading = _read_iperf(text)
        elif _RUN_HEADING.search(text):
            reading = _read_runs(text, units)
        else:
            reading = trace_tables.read_table(text, units)
        for run in reading.runs:
            if not (np.isfinite(run.mbps).all() and (run.mbps >= 0).all()):
                raise ValueError(f"a rate must be at least 0. Received: {run.mbps.min()}")
    except ValueError as error:
        raise ValueError(f"Cannot read the trace {path}: {error}") from error
    rtts, pinged = _round_trips(path, reading.runs, rtt_ms)
    each = np.split(rtts, np.cumsum([len(run.mbps) for run in reading.runs])[:-1])
    runs = [
        (r.number, Trace(r.spans_ms, r.mbps, t)) for r, t in zip(reading.runs, each, strict=True)
    ]
    trace = Trace.joined([trace for _, trace in runs])
    understood = (
        f"{reading.format}; {trace.duration_ms / 1e3:.1f} s, mean {trace.mean_mbps:.3g} Mbit/s, "
        f"nothing carried for {trace.dead_share:.0%} of the time; {pinged}"
    )
    return TraceFile(str(path), trace, understood, reading.warnings, runs)


def _read_iperf(text: str) -> Reading:
    try:
        sums = [interval["sum"] for interval in json.loads(text)["intervals"]]
        spans = np.array([1e3 * (float(s["end"]) - float(s["start"])) for s in sums])
        mbps = np.array([float(s["bits_per_second"]) / 1e6 for s in sums])
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"this JSON is not iperf3's, which has intervals[].sum: {error!r}"
        ) from None
    if not np.isfinite(spans).all():
        raise ValueError("an interval's start or end is not a finite number")
    lasting = spans > 0
    if not lasting.any():
        raise ValueError("the iperf3 report has no intervals")
    return Reading("iperf3 JSON, s and bit/s", [Run(spans[lasting], mbps[lasting])])


def _read_runs(text: str, units: Units) -> Reading:
    unit, runs, jumps, sources = units.rate or "Mbit/s", [], 0, set()
    for number, lines in _run_lines(text):
        lengths = [len(line) for line in lines]
        if len(lines) > 1 and lengths[::2] != lengths[1::2]:
            raise ValueError(
                "a run must be one line of rates, or pairs of equally long lines of times and "
                f"rates. Received lines of {lengths} numbers"
            )
        for index in range(len(lines) > 1, len(lines), 2):
            # Logged times jump both ways by amounts that cancel, so only their usual step counts.
            steps = 1e3 * np.diff(lines[index - 1]) if index else np.empty(0)
            timed = bool((steps > 0).any())
            step = float(np.median(steps[steps > 0])) if timed else units.interval_ms or 100.0
            jumps += int((np.abs(steps - step) > step / 2).sum())
            sources.add(f"{step:.0f} ms apart ({'by their times in s' if timed else 'assumed'})")
            runs.append(Run(np.full(lengths[index], step), lines[index] * rate_scale(unit), number))
    warnings = [f"Its times jump at {jumps} places; the samples are kept evenly spaced."] * (
        jumps > 0
    )
    return Reading(
        f"{len(runs)} runs in {unit}, samples {' or '.join(sorted(sources))}", runs, warnings
    )


def _run_lines(text: str) -> list[tuple[int, list[np.ndarray]]]:
    runs: list[tuple[int, list[np.ndarray]]] = []
    for number, line in enumerate(text.split("\n"), 1):
        if _RUN_HEADING.match(line):
            runs.append((int(re.sub(r"\D", "", line)), []))
        elif runs and line.strip(" \t,;") and not line.lstrip(' \t"').startswith("#"):
            runs[-1][1].append(trace_tables.numbers_in_line(line, number))
    if not any(lines for _, lines in runs):
        raise ValueError("its runs hold no samples")
    return [run for run in runs if run[1]]


def _round_trips(path: Path, runs: list[Run], rtt_ms: float | None) -> tuple[np.ndarray, str]:
    ping_path = _ping_path(path) if rtt_ms is None else None
    if ping_path is None:
        rtt = DEFAULT_RTT_MS if rtt_ms is None else rtt_ms
        return np.full(sum(len(run.mbps) for run in runs), rtt), f"round trip taken as {rtt:g} ms"
    try:
        pings = [lines[-1] for _, lines in _run_lines(read_text(ping_path))]
    except ValueError as error:
        raise ValueError(f"Cannot read the pings {ping_path}: {error}") from error
    # Pings were logged apart from the rates and carry no times: each run's are spread over one.
    spread = []
    for index, run in enumerate(runs):
        series = pings[index % len(pings)]
        spread.append(series[np.linspace(0, len(series) - 1, len(run.mbps)).astype(int)])
    rtts = np.concatenate(spread).clip(0)
    return rtts, f"pings in ms from {ping_path.name}, median {np.median(rtts):.0f}"


def _ping_path(path: Path) -> Path | None:
    parts = list(path.resolve().parts)
    name = parts[-1].replace("throughput", "ping")
    candidates = [Path(*parts[:-1], name)]
    if "throughput" in parts[:-1]:
        parts[len(parts) - 2 - parts[-2::-1].index("throughput")] = "ping"
        candidates.insert(0, Path(*parts[:-1], name))
    return next((p for p in candidates if p != path.resolve() and p.is_file()), None)

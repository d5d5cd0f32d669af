"""Reading a network trace, whose format is told from its content."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from keras_janus.datasets.tables import read_text
from keras_janus.simulation.traces import iperf_json, iperf_text, janus_runs
from keras_janus.simulation.traces.readings import Reading, Run, Units
from keras_janus.simulation.traces.tables import read_table
from keras_janus.simulation.traces.trace import Trace

DEFAULT_RTT_MS = 40.0
MAX_MBPS = 1e6
MAX_DAYS = 10_000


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
            if iperf_json.recognises(text):
                reading = iperf_json.read(text)
            elif iperf_text.recognises(text):
                reading = iperf_text.read(text)
            elif janus_runs.recognises(text):
                reading = janus_runs.read(text, units)
            else:
                reading = read_table(text, units, time_column, rate_column)
            _check(reading)
    except ValueError as error:
        raise ValueError(f"Cannot read the trace {path}: {error}") from error
    rtts, pinged = _round_trips(path, reading.runs, rtt_ms)
    runs = [
        (run.number, Trace(run.spans_ms, run.mbps, each))
        for run, each in zip(reading.runs, rtts, strict=True)
    ]
    trace = Trace.joined([trace for _, trace in runs])
    understood = f"{reading.format}; {_figures(trace)}; {pinged}"
    return TraceFile(str(path), trace, understood, reading.warnings, runs)


def _check(reading: Reading) -> None:
    for spans, mbps, _ in reading.runs:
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
        pings = [lines[-1] for _, lines in janus_runs.numbers_by_run(read_text(ping_path))]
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

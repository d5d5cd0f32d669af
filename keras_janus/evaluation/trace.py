"""A link whose rate and round trip vary, and reading one from a file in any known format."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from keras_janus.datasets import tables
from keras_janus.edge.estimates import BYTES_PER_MS_PER_MBPS
from keras_janus.evaluation import trace_iperf, trace_tables
from keras_janus.evaluation.trace_units import DEFAULT_INTERVAL_MS, Parsed, Run, Units, rate_scale

DEFAULT_RTT_MS = 40.0
MAX_MBPS = 1e6
_MAX_DAYS = 10_000
_RUN_HEADING = re.compile(r"^[ \t\"]*run[ \t]+(\d{1,9})[^\w\n]*$", re.IGNORECASE | re.MULTILINE)
_PACKET_BITS, _BIN_MS, _MAX_PACKET_MS = 1500 * 8, 10, 10**8  # Mahimahi's.


class Trace:
    """Sample i lasts `spans_ms[i]`, at `mbps[i]` up and with `rtts_ms[i]`. The trace repeats."""

    def __init__(self, spans_ms: ArrayLike, mbps: ArrayLike, rtts_ms: ArrayLike) -> None:
        spans, self.mbps, self.rtts_ms = (np.asarray(x, float) for x in (spans_ms, mbps, rtts_ms))
        self.spans_ms = spans
        self._edges: list[float] = [0.0, *np.cumsum(spans).tolist()]
        carried = np.cumsum(spans * self.mbps * BYTES_PER_MS_PER_MBPS)
        self._carried: list[float] = [0.0, *carried.tolist()]
        self.duration_ms = self._edges[-1]
        self.mean_mbps = self._carried[-1] / self.duration_ms / BYTES_PER_MS_PER_MBPS

    @classmethod
    def steady(cls, mbps: float, rtt_ms: float) -> "Trace":
        return cls([1000.0], [mbps], [rtt_ms])

    def mbps_at(self, time_ms: float) -> float:
        return float(self.mbps[self._index(time_ms)])

    def rtt_at(self, time_ms: float) -> float:
        return float(self.rtts_ms[self._index(time_ms)])

    def sent_at(self, start_ms: float, size: float) -> float:
        """When the last of `size` bytes has left, integrating the rate. Infinite if never."""
        per_lap = self._carried[-1]
        if per_lap == 0:
            return math.inf
        laps, offset = divmod(start_ms, self.duration_ms)
        index = self._index(offset)
        rate = self.mbps[index] * BYTES_PER_MS_PER_MBPS
        more_laps, goal = divmod(
            self._carried[index] + (offset - self._edges[index]) * rate + size, per_lap
        )
        if goal == 0:  # The bytes end with a lap's last live sample, not at the next lap's start.
            more_laps, goal = more_laps - 1, per_lap
        index = bisect_left(self._carried, goal) - 1
        within = (goal - self._carried[index]) / (self.mbps[index] * BYTES_PER_MS_PER_MBPS)
        return float((laps + more_laps) * self.duration_ms + self._edges[index] + within)

    def _index(self, time_ms: float) -> int:
        return min(bisect_right(self._edges, time_ms % self.duration_ms), len(self.mbps)) - 1


@dataclass(frozen=True)
class TraceFile:
    """`understood` says what was read, and `warnings` what the user should check."""

    name: str
    trace: Trace
    understood: str
    warnings: Sequence[str] = ()

    @property
    def summary(self) -> dict[str, float]:
        """What `simulate --json` says of the trace."""
        seconds = self.trace.duration_ms / 1e3
        return {"trace_mean_mbps": self.trace.mean_mbps, "trace_seconds": seconds}


def read_trace(path: Path, units: Units | None = None, rtt_ms: float | None = None) -> TraceFile:
    """Reads iperf's output, the Janus paper's runs, Mahimahi, or a table of time and rate.

    Pings come from the same path with `ping` for `throughput`, unless `rtt_ms` is given.
    """
    warnings: list[str] = []
    try:
        with np.errstate(all="ignore"):  # Whatever overflows is refused by the check.
            layout, runs = _parse(tables.read_text(path), units or Units(), warnings)
            spans, mbps = (np.concatenate([run[part] for run in runs]) for part in (0, 1))
            _check(spans, mbps)
    except ValueError as error:
        raise ValueError(f"Cannot read the trace {path}: {error}") from error
    rtts, pinged = _round_trips(path, runs, rtt_ms)
    trace = Trace(spans, mbps, rtts)
    understood = (
        f"{layout}; {trace.duration_ms / 1e3:.1f} s, mean {trace.mean_mbps:.3g} Mbit/s, nothing "
        f"carried for {spans[mbps == 0].sum() / trace.duration_ms:.0%} of the time; {pinged}"
    )
    return TraceFile(str(path), trace, understood, list(dict.fromkeys(warnings)))


def _parse(text: str, units: Units, warnings: list[str]) -> Parsed:
    if parsed := trace_iperf.read_log(text, warnings) or _read_runs(text, units, warnings):
        return parsed
    delimiter = trace_tables.delimiter_of(text)
    rows = tables.split_rows(text, delimiter or "\t")
    if parsed := trace_iperf.read_csv(rows, warnings):
        return parsed
    if len(rows) == 1 and len(rows[0].cells) > 2:  # Samples along a line.
        rows = [tables.Row(1, [cell]) for cell in rows[0].cells]
    table = trace_tables.find_table(rows, delimiter, units)
    if trace_tables.may_be_packets(table, units):
        parsed = _read_mahimahi(table.cells(0), units, warnings)
    return parsed or trace_tables.read_table(table, delimiter, units, warnings)


def _check(spans_ms: np.ndarray, mbps: np.ndarray) -> None:
    if (wrong := ~((mbps >= 0) & (mbps <= MAX_MBPS))).any():
        raise ValueError(
            f"a rate must be at least 0 and at most {MAX_MBPS:,.0f} Mbit/s. "
            f"Received: {mbps[wrong][0]:g}, as sample {wrong.argmax() + 1}"
        )
    if not ((spans_ms >= 0).all() and 1e-3 <= spans_ms.sum() <= _MAX_DAYS * 8.64e7):
        raise ValueError(
            f"its time must run forwards, for 1 us to {_MAX_DAYS:,} days. "
            f"Received: {spans_ms.sum() / 1e3:g} s"
        )


def pings_beside(path: Path) -> Path | None:
    """The file with `ping` for `throughput` in its name, and in its nearest such folder's."""
    path = path.resolve()
    name, folder = path.name.replace("throughput", "ping"), path.parent
    roots = [parent for parent in path.parents if parent.name == "throughput"][:1]
    folders = [*(root.with_name("ping") / folder.relative_to(root) for root in roots), folder]
    return next((x / name for x in folders if x / name != path and (x / name).is_file()), None)


def _round_trips(path: Path, runs: list[Run], rtt_ms: float | None) -> tuple[np.ndarray, str]:
    if rtt_ms is not None or not (ping_path := pings_beside(path)):
        rtt = DEFAULT_RTT_MS if rtt_ms is None else rtt_ms
        return np.full(sum(len(run.mbps) for run in runs), rtt), f"round trip taken as {rtt:g} ms"
    try:
        pings = [_numbers(lines[-1]) for _, lines in _lines_by_run(tables.read_text(ping_path))]
        if not pings:
            raise ValueError("it has no `Run N` with samples")
    except ValueError as error:
        raise ValueError(
            f"Cannot read the pings {ping_path}: {error}. --rtt-ms does without them"
        ) from error
    # Pings were logged apart from the rates and carry no times: each run's are spread over one.
    spread = []
    for index, run in enumerate(runs):
        series = pings[index % len(pings)].clip(0)
        spread.append(series[np.linspace(0, len(series) - 1, len(run.mbps)).astype(int)])
    rtts = np.concatenate(spread)
    return rtts, f"pings in ms from {ping_path.name}, median {np.median(rtts):.0f}"


def _read_mahimahi(cells: list[str], units: Units, warnings: list[str]) -> Parsed | None:
    """Mahimahi has a line for each packet, with its millisecond: whole numbers that never fall."""
    if len(cells) > 1 and not tables.is_number(cells[-1]):  # A remark, or a line cut short.
        cells = cells[:-1]
    times = np.array([tables.parse_number(cell) for cell in cells], float)
    whole_and_sorted = not (times % 1).any() and (np.diff(times, prepend=0) >= 0).all()
    if not (whole_and_sorted and 0 < times[-1] <= _MAX_PACKET_MS) or "," in cells[0]:
        return None
    distinct = len(np.unique(times))
    # A steady link lists each millisecond. Long repeats of a few other values may be rates.
    if units.time is None and distinct < min(times[-1], 20) and len(times) >= 3 * distinct:
        raise ValueError(
            f"whole numbers that repeat, such as {times[-1]:.0f}, may be rates or Mahimahi's "
            "times. For rates give --rate-unit, and for Mahimahi --time-unit ms"
        )
    if units.time is None and len(times) < 100:
        warnings.append("Rising whole numbers are Mahimahi's times; --rate-unit makes them rates.")
    starts, packets = np.unique((times - 1).clip(0) // _BIN_MS * _BIN_MS, return_counts=True)
    edges = np.unique(np.concatenate([[0], starts, starts + _BIN_MS]).clip(max=times[-1]))
    spans, bits = np.diff(edges), np.zeros(len(edges) - 1)
    bits[np.searchsorted(edges, starts)] = packets * _PACKET_BITS
    return "Mahimahi, one 1500-byte packet at each time in ms", [Run(spans, bits / spans / 1e3)]


def _read_runs(text: str, units: Units, warnings: list[str]) -> Parsed | None:
    """The Janus paper's files: `Run N`, then a line of rates, or lines of times and of rates."""
    found = _lines_by_run(text)
    if not found or re.search(r"[^\W\d_eE]{3}", (first := found[0][1])[0][:40]):
        return None  # Words follow, so `Run 1` is the title of a table.
    if len(first) > 4 and len(re.findall(r"[\d.]+", first[0])) <= 4:
        return None  # So do many short rows.
    unit, runs, jumps, spacings = units.rate or "Mbit/s", [], 0, set()
    for number, written in found:
        lines = [_numbers(line, units.decimal_mark) for line in written]
        lengths = [len(line) for line in lines]
        if len(lines) == 1:
            lines.insert(0, np.empty(0))
        elif lengths[::2] != lengths[1::2]:
            raise ValueError(
                "a run must be one line of rates, or pairs of equally long lines of times and "
                f"rates. Received: run {number}, with lines of {lengths[:20]} numbers"
            )
        for times, rates in zip(lines[::2], lines[1::2], strict=True):
            # Logged times jump both ways by amounts that cancel, so only their usual step counts.
            steps = 1e3 * np.diff(times)
            step, source = units.interval_ms or DEFAULT_INTERVAL_MS, "assumed"
            if (steps > 0).any():
                step, source = float(np.median(steps[steps > 0])), "by their times in s"
            jumps += int((np.abs(steps - step) > step / 2).sum())
            spacings.add(f"{step:.0f} ms apart ({source})")
            runs.append(Run(np.full(len(rates), step), rates * rate_scale(unit)))
    if jumps:
        warnings.append(f"Its times jump at {jumps} places; the samples are kept evenly spaced.")
    return f"{len(runs)} runs in {unit}, samples {' or '.join(sorted(spacings))}", runs


def _lines_by_run(text: str) -> list[tuple[int, list[str]]]:
    """The number and the lines of each run that has any, without comments."""
    parts = _RUN_HEADING.split(text)
    lines = (re.findall(r'^(?![ \t"]*#)[^\w\n]*\w.*', x, re.MULTILINE) for x in parts[2::2])
    return [(int(number), own) for number, own in zip(parts[1::2], lines, strict=True) if own]


def _numbers(line: str, mark: str | None = None) -> np.ndarray:
    rows = tables.split_rows(line, tables.delimiter_of(line, "\t;, ") or ",")
    cells = [cell for row in rows for cell in row.cells if cell]
    mark = mark or tables.shown_mark(cells) or ("," if any("," in x for x in cells) else ".")
    values = [tables.parse_number(cell, mark) for cell in cells]
    if None in values:
        raise ValueError(f"a run has {cells[values.index(None)][:40]!r} where a number belongs")
    return np.array(values)

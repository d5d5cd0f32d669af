"""What iperf3 and iperf 2 write, as text, CSV or JSON, and the uplink as its receiver saw it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_janus.datasets.tables import (
    Row,
    parse_number,
    shown_mark,
)
from keras_janus.evaluation.trace import ParsedTrace, Run

_NUMBER = r"\d{1,15}(?:\.\d+)?"
_SPAN = rf"(?P<start>{_NUMBER})- ?(?P<end>{_NUMBER})"
_LINE = re.compile(
    rf"\[\s*(?P<stream>\*?\s*\d+|SUM)(?:-\d+)?\](?:\[(?P<role>[TR]X-[CS])\])?\s+{_SPAN}\s+sec\s+"
    rf"{_NUMBER}\s+[KMGT]?Bytes\s+(?P<rate>{_NUMBER})\s+(?P<prefix>[KMGT]?)(?P<unit>bits|Bytes)/sec"
    r"(?P<rest>.*)"
)
_BANNER = re.compile(
    r"Connecting to host|Client connecting to|Accepted connection from|Server listening on"
)
_ERROR = re.compile(r"iperf3: (?:error|interrupt) - (.*)")
_LOSS = re.compile(r"ms\s+(\d{1,15})/\s*(\d{1,15})")
_OBJECT = re.compile(r'\{\s*"')
_SIGNATURE = re.compile(r'\A\s*(\[\s*)?\{|"(intervals|event)"\s*:\s*["\[]')
# C's printf writes these where iperf3 divides by zero, and JSON has no word for them.
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(nan|inf)\b(\(ind\))?')
_EVENTS = "start", "end", "error", "server_output_json", "server_output_text"
# A sender's total this near the receiver's needs no remark.
_CLOSE = 0.03


class Interval(NamedTuple):
    start: float
    end: float
    mbps: float


@dataclass
class Measurement:
    """One run of iperf, as one end logged it. The uplink is from the client to the server."""

    intervals: list[Interval] = field(default_factory=list)
    by_receiver: bool = False
    reverse: bool = False
    udp: bool = False
    received_mbps: float | None = None
    error: str | None = None


def _uplink(format_name: str, measurements: list[Measurement], warnings: list[str]) -> ParsedTrace:
    """Joins a log's measurements of the uplink. One that was written twice counts once."""
    distinct = [m for i, m in enumerate(measurements) if i == 0 or m != measurements[i - 1]]
    uplinks = [m for m in distinct if not m.reverse and any(i.end > i.start for i in m.intervals)]
    reverse, errors = sum(m.reverse for m in distinct), [m.error for m in distinct if m.error]
    if not uplinks:
        if reverse:
            raise ValueError(
                "iperf ran in reverse (-R), which measures the downlink. Run it without -R"
            )
        raise ValueError(
            "the iperf report has no intervals"
            + (f". It says {errors[0][:200]!r}" if errors else "")
        )
    if reverse:
        warnings.append(f"Of its tests, {reverse} measured the downlink (-R), and are left out.")
    warnings += [f"iperf says {error[:200]!r}." for error in errors]
    runs = [_run(m, number, warnings) for number, m in enumerate(uplinks, 1)]
    ends = sorted({"receiver" if m.by_receiver else "sender" for m in uplinks})
    count = f", {len(runs)} tests one after another" * (len(runs) > 1)
    layout = f"{format_name}{count}, the {' and '.join(ends)}'s intervals"
    return ParsedTrace(layout, runs, list(dict.fromkeys(warnings)))


def _run(measurement: Measurement, number: int, warnings: list[str]) -> Run:
    starts, ends, mbps = np.array([i for i in measurement.intervals if i.end > i.start]).T
    spans, received = 1e3 * (ends - starts), measurement.received_mbps
    if measurement.by_receiver:
        return Run(spans, mbps, number)
    if measurement.udp and not received:
        raise ValueError(
            "a UDP sender logs what it offered, not what arrived. Use the receiver's log, or run "
            "iperf3 with --get-server-output"
        )
    # A sender counts what its buffer took. After an interruption the receiver's total is 0.
    sent = np.average(mbps, weights=spans)
    if received and sent > 0 and abs(received / sent - 1) > _CLOSE:
        warnings.append(
            f"The sender's intervals average {sent:.3g} Mbit/s, and are scaled to the receiver's "
            f"{received:.3g}. Run iperf3 with --get-server-output for the receiver's own."
        )
        mbps = mbps * (received / sent)
    return Run(spans, mbps, number)


@dataclass
class _Log:
    """One end's lines about one test. Intervals and totals are kept by stream."""

    on_server: bool = False
    answers_client: bool = False
    reverse: bool = False
    udp: bool = False
    error: str | None = None
    headers: list[str] = field(default_factory=list)
    streams: dict[str, list[Interval]] = field(default_factory=lambda: defaultdict(list))
    sent: dict[str, float] = field(default_factory=dict)
    received: dict[str, float] = field(default_factory=dict)


def is_text(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_LINE, _BANNER, _ERROR))


def read_text_log(text: str) -> ParsedTrace:
    if "Client connecting to" in text and re.search("Server listening on|full-duplex", text):
        raise ValueError(
            "iperf 2 ran in both directions, and its lines do not say which is the uplink"
        )
    return _uplink("iperf text", _text_measurements(text), [])


def csv_rows(rows: list[Row]) -> list[Row]:
    """The rows under any title, if they are those of iperf 2's `-y C`."""
    wide = [row for row in rows if len(row.cells) > 6 and not row.comment]
    return wide if wide and len(wide[0].cells) >= 9 and re.fullmatch(_SPAN, wide[0].cell(6)) else []


def read_csv(rows: list[Row]) -> ParsedTrace:
    logs, mark = [_Log()], shown_mark(row.cell(8) for row in rows)
    for row in rows:
        span = re.fullmatch(_SPAN, row.cell(6))
        rate = parse_number(row.cell(8), mark or ".")
        if not span or rate is None:
            raise ValueError(f"line {row.line} lacks the interval or the bit/s of iperf 2's CSV")
        interval = Interval(float(span["start"]), float(span["end"]), rate / 1e6)
        # Only the server's report of a UDP test has more cells, for its jitter and loss.
        by_server = len(row.cells) > len(rows[0].cells)
        _add(logs, "SUM" if row.cell(5) == "-1" else row.cell(5), interval, "receiver" * by_server)
    unsaid = "iperf 2's CSV does not give the direction, which is taken to be the uplink."
    return _uplink("iperf 2 CSV", [_log_measurement(log) for log in logs], [unsaid])


def _text_measurements(text: str) -> list[Measurement]:
    """The tests in a log. A server's output within a client's takes the place of its intervals."""
    found: list[Measurement] = []
    for log in _logs(text):
        measurement = _log_measurement(log)
        if log.answers_client and found:
            if measurement.intervals:
                found[-1].intervals, found[-1].by_receiver = measurement.intervals, True
        elif log.streams or log.reverse or log.error:
            found.append(measurement)
    return found


def _logs(text: str) -> list[_Log]:
    logs = [_Log()]
    for line in text.split("\n"):
        log = logs[-1]
        if match := _LINE.search(line):
            _add_line(logs, match)
        elif "Server output:" in line:
            logs.append(_Log(on_server=True, answers_client=True))
        elif banner := _BANNER.search(line):
            on_server = banner[0].startswith(("Accepted", "Server"))
            if log.streams or log.reverse or log.error or not (on_server and log.answers_client):
                logs.append(_Log(on_server))
        elif error := _ERROR.search(line):
            log.error = error[1].strip()
        elif "Interval" in line:
            log.headers.append(line)
        logs[-1].reverse |= "Reverse mode" in line or "(reverse)" in line
        logs[-1].udp |= "atagrams" in line
    return logs


def _add_line(logs: list[_Log], line: re.Match[str]) -> None:
    if line["role"] in ("RX-C", "TX-S") or "(omitted)" in line["rest"]:
        return
    power = " KMGT".index(line["prefix"] or " ")
    bits = 8 * 1024**power if line["unit"] == "Bytes" else 1000**power
    interval = Interval(float(line["start"]), float(line["end"]), float(line["rate"]) * bits / 1e6)
    _add(logs, line["stream"], interval, line["rest"])
    logs[-1].reverse |= line["stream"].startswith("*")
    logs[-1].on_server |= line["role"] == "RX-S"


def _add(logs: list[_Log], stream: str, interval: Interval, remarks: str) -> None:
    log = logs[-1]
    earlier = log.streams.get(stream)
    if "receiver" in remarks:
        log.received[stream] = interval.mbps
    elif "sender" in remarks:
        log.sent[stream] = interval.mbps
    elif interval.start == 0 and earlier and interval.end > 0.9 * earlier[-1].end:
        # Older versions do not mark totals. One with losses is the receiver's if it comes second.
        loss = _LOSS.search(remarks)
        if loss and stream in log.sent:
            log.received[stream] = interval.mbps
        elif loss and int(loss[2]):
            log.received[stream] = interval.mbps * (1 - int(loss[1]) / int(loss[2]))
        log.sent.setdefault(stream, interval.mbps)
    else:
        if interval.start == 0 and (earlier or log.sent or log.received):  # A new test.
            logs.append(_Log(log.on_server, udp=log.udp))
        logs[-1].streams[stream].append(interval)


def _log_measurement(log: _Log) -> Measurement:
    sent, received = (
        totals.get("SUM", sum(totals.values())) for totals in (log.sent, log.received)
    )
    # Only a sender's intervals have retransmissions, and only a receiver's have jitter.
    first = log.headers[0] if log.headers and not any("Role" in h for h in log.headers) else ""
    sends = "Retr" in first or ("Datagrams" in first and "Jitter" not in first)
    receives = "Jitter" in first or (bool(first) and not sends and "Retr" in log.headers[-1])
    if log.on_server:
        reverse = sends or (sent > 0 and not received and "Bitrate" in first)
    else:
        reverse = receives
    streams = [series for name, series in log.streams.items() if name != "SUM"]
    return Measurement(
        _added(streams or list(log.streams.values())),
        by_receiver=log.on_server,
        reverse=log.reverse or reverse,
        udp=log.udp,
        received_mbps=received or None,
        error=log.error,
    )


def _added(streams: list[list[Interval]]) -> list[Interval]:
    """Parallel streams as one. Their intervals need not end together."""
    intervals = [interval for series in streams for interval in series]
    edges = np.unique([edge for interval in intervals for edge in interval[:2]])
    mbps, covered = np.zeros(len(edges)), np.zeros(len(edges), bool)
    for start, end, rate in intervals:
        within = slice(*np.searchsorted(edges, [start, end]))
        mbps[within] += rate
        covered[within] = True
    return [Interval(edges[i], edges[i + 1], mbps[i]) for i in np.flatnonzero(covered)]


def is_json(text: str) -> bool:
    return bool(_SIGNATURE.search(text))


def read_json(text: str) -> ParsedTrace:
    warnings: list[str] = []
    try:
        measurements = [_report_measurement(report) for report in _reports(text, warnings)]
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else "is laid out differently"
        raise ValueError(
            f"iperf3's JSON has intervals[].sum, with start, end and bits_per_second. This {cause}"
        ) from None
    if not measurements:
        raise ValueError("this JSON is not iperf3's, which has intervals[].sum")
    return _uplink("iperf3 JSON", measurements, warnings)


def _objects(text: str, warnings: list[str]) -> Iterator[dict[str, Any]]:
    """The JSON objects in a log, which may have iperf3's messages around them."""
    # With --bidir, older versions write "sum" twice, and the first is the uplink.
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    text, position = _NOT_A_NUMBER.sub("null", text), 0
    while match := _OBJECT.search(text, position):
        try:
            found, position = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            cause = f"JSON is damaged or cut short on line {error.lineno} ({error.msg})"
            if position == 0:
                raise ValueError(f"its {cause}") from None
            warnings.append(f"Its {cause}, and is read up to there.")
            return
        yield found


def _reports(text: str, warnings: list[str]) -> list[dict[str, Any]]:
    reports: list[dict[str, Any]] = []
    for found in _objects(text, warnings):
        if "event" not in found:
            reports += [found] * ("intervals" in found)
            continue
        if found["event"] == "start" or not reports:
            reports.append({"intervals": []})
        if found["event"] == "interval":
            reports[-1]["intervals"].append(found["data"])
        elif found["event"] in _EVENTS:
            reports[-1][found["event"]] = found.get("data")
        else:
            raise ValueError(f"iperf3 writes no event called {found['event']!r:.40}")
    return reports


def _report_measurement(report: dict[str, Any]) -> Measurement:
    start, end = report.get("start") or {}, report.get("end") or {}
    settings = start.get("test_start") or {}
    sums = [interval["sum"] for interval in report["intervals"]]
    on_server = "accepted_connection" in start
    receiving = bool(sums) and sums[0].get("sender") is False
    measurement = Measurement(
        [_interval(entry) for entry in sums if not _is_set(entry.get("omitted"))],
        by_receiver=on_server or receiving,
        reverse=_is_set(settings.get("reverse")) or (receiving and "connecting_to" in start),
        udp=settings.get("protocol") == "UDP",
        error=str(report["error"]) if report.get("error") else None,
    )
    if (total := (end.get("sum_received") or {}).get("bits_per_second")) is not None:
        measurement.received_mbps = _number(total) / 1e6
    elif (total := end.get("sum") or {}).get("lost_percent") is not None:  # UDP before 3.11.
        arrived = 1 - _number(total["lost_percent"]) / 100
        measurement.received_mbps = _number(total["bits_per_second"]) / 1e6 * arrived
    servers = _text_measurements(report.get("server_output_text") or "")
    if "intervals" in (report.get("server_output_json") or {}):
        servers.append(_report_measurement(report["server_output_json"]))
    if servers and servers[-1].intervals:
        measurement.intervals, measurement.by_receiver = servers[-1].intervals, True
    return measurement


def _interval(entry: dict[str, Any]) -> Interval:
    return Interval(
        _number(entry["start"]), _number(entry["end"]), _number(entry["bits_per_second"]) / 1e6
    )


def _is_set(flag: Any) -> bool:
    return flag in (1, "1", "true")


def _number(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"a time or rate must be a finite number. Received: {value!r:.40}")

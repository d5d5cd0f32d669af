"""What iperf3 and iperf 2 print, and iperf 2's CSV."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from keras_janus.datasets.numbers import parse_number, shown_mark
from keras_janus.datasets.tables import Row
from keras_janus.simulation.traces.iperf import Interval, Measurement, to_reading
from keras_janus.simulation.traces.readings import Reading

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


def recognises(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_LINE, _BANNER, _ERROR))


def read(text: str) -> Reading:
    if "Client connecting to" in text and re.search("Server listening on|full-duplex", text):
        raise ValueError(
            "iperf 2 ran in both directions, and its lines do not say which is the uplink"
        )
    return to_reading("iperf text", measurements(text), [])


def csv_rows(rows: list[Row]) -> list[Row]:
    """The rows under any title, if they are those of iperf 2's `-y C`."""
    wide = [row for row in rows if len(row.cells) > 6 and not row.comment]
    return wide if wide and len(wide[0].cells) >= 9 and re.fullmatch(_SPAN, wide[0].cell(6)) else []


def read_csv(rows: list[Row]) -> Reading:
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
    return to_reading("iperf 2 CSV", [_measurement(log) for log in logs], [unsaid])


def measurements(text: str) -> list[Measurement]:
    """The tests in a log. A server's output within a client's takes the place of its intervals."""
    found: list[Measurement] = []
    for log in _logs(text):
        measurement = _measurement(log)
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


def _measurement(log: _Log) -> Measurement:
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

"""What iperf3 and iperf 2 write, as text, CSV or JSON, and the uplink as its receiver saw it."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_janus.datasets.tables import Row, parse_number, shown_mark
from keras_janus.evaluation.trace_units import Parsed, Run

_NUMBER = r"\d{1,15}(?:\.\d+)?"
_SPAN = rf"(?P<start>{_NUMBER})- ?(?P<end>{_NUMBER})"
_LINE = re.compile(
    rf"\[\s*(?P<stream>\*?\s*\d+|SUM)(?:-\d+)?\](?:\[(?P<role>[TR]X-[CS])\])?\s+{_SPAN}\s+sec\s+"
    rf"{_NUMBER}\s+[KMGT]?Bytes\s+(?P<rate>{_NUMBER})\s+(?P<prefix>[KMGT]?)(?P<unit>bits|Bytes)/sec"
    r"(?P<rest>.*)"
)
_CLIENT = re.compile("(?=Connecting to host|Client connecting to)")
_SERVER = re.compile("(?=Accepted connection from|Server listening on)")
_ERROR = re.compile(r"iperf3: (?:error|interrupt) - (.*)")
_LOSS = re.compile(r"ms\s+(\d{1,15})/\s*([1-9]\d{0,14})")
_JSON = re.compile(r'\A\s*(\[\s*)?\{|"(intervals|event)"\s*:\s*["\[]')
# C's printf writes these where iperf3 divides by zero, and JSON has no word for them.
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(nan|inf)\b(\(ind\))?')
_CLOSE = 0.03  # A sender's total this near the receiver's needs no remark.

Interval = tuple[float, float, float]  # Its start and end in seconds, and its Mbit/s.


@dataclass
class Test:
    """One run of iperf, as one end logged it. The uplink is from the client to the server.

    Intervals, and the totals that were `sent` and `received`, are kept by stream.
    """

    by_receiver: bool = False
    reverse: bool = False
    udp: bool = False
    error: str | None = None
    streams: dict[str, list[Interval]] = field(default_factory=dict)
    sent: dict[str, float] = field(default_factory=dict)
    received: dict[str, float] = field(default_factory=dict)

    def take_intervals(self, server_output: list["Test"]) -> None:
        """The server's, which the client's log may quote, take the place of its own."""
        if server_output and server_output[-1].streams:
            self.streams, self.by_receiver = server_output[-1].streams, True


def read_log(text: str, warnings: list[str]) -> Parsed | None:
    """None, unless it is JSON or iperf's text."""
    if _JSON.search(text):
        return _uplink("iperf3 JSON", _json_tests(text, warnings), warnings)
    if not any(pattern.search(text) for pattern in (_LINE, _CLIENT, _SERVER, _ERROR)):
        return None
    if "Client connecting to" in text and re.search("Server listening on|full-duplex", text):
        raise ValueError("iperf 2 ran both ways, and its lines do not say which is the uplink")
    return _uplink("iperf text", _text_tests(text), warnings)


def read_csv(rows: list[Row], warnings: list[str]) -> Parsed | None:
    """None, unless the rows under any title are those of iperf 2's `-y C`."""
    rows = [row for row in rows if len(row.cells) > 6 and not row.comment]
    if not (rows and len(rows[0].cells) >= 9 and re.fullmatch(_SPAN, rows[0].cell(6))):
        return None
    tests, mark = [Test()], shown_mark(row.cell(8) for row in rows) or "."
    for row in rows:
        span, rate = re.fullmatch(_SPAN, row.cell(6)), parse_number(row.cell(8), mark)
        if not span or rate is None:
            raise ValueError(f"line {row.line} lacks the interval or the bit/s of iperf 2's CSV")
        # Only the server's report of a UDP test has more cells, for its jitter and loss.
        remark = "receiver" if len(row.cells) > len(rows[0].cells) else ""
        _add(tests, "SUM" if row.cell(5) == "-1" else row.cell(5), span, rate / 1e6, remark)
    warnings.append("iperf 2's CSV does not give the direction, which is taken to be the uplink.")
    return _uplink("iperf 2 CSV", tests, warnings)


def _uplink(format_name: str, tests: list[Test], warnings: list[str]) -> Parsed:
    """Joins a log's tests of the uplink. One that was written twice counts once."""
    tests = [test for i, test in enumerate(tests) if i == 0 or test != tests[i - 1]]
    uplinks = [test for test in tests if test.streams and not test.reverse]
    if reverse := sum(test.reverse for test in tests):
        warnings.append(f"Of its tests, {reverse} measured the downlink (-R), and are left out.")
    warnings += [f"iperf says {test.error[:200]!r}." for test in tests if test.error]
    if not uplinks:
        raise ValueError(" ".join(["it has no iperf3 intervals of the uplink.", *warnings]))
    runs = [_run(test, warnings) for test in uplinks]
    ends = sorted({"receiver" if test.by_receiver else "sender" for test in uplinks})
    count = f", {len(runs)} tests one after another" * (len(runs) > 1)
    return f"{format_name}{count}, the {' and '.join(ends)}'s intervals", runs


def _run(test: Test, warnings: list[str]) -> Run:
    streams = [intervals for name, intervals in test.streams.items() if name != "SUM"]
    spans_ms, mbps = _added([x for each in streams or test.streams.values() for x in each])
    if test.by_receiver:
        return Run(spans_ms, mbps)
    received = _total(test.received)
    if test.udp and not received:
        raise ValueError(
            "a UDP sender logs what it offered, not what arrived. Use the receiver's log, or run "
            "iperf3 with --get-server-output"
        )
    # A sender counts what its buffer took. After an interruption the receiver's total is 0.
    sent = spans_ms @ mbps / spans_ms.sum()
    if received and sent > 0 and abs(received / sent - 1) > _CLOSE:
        warnings.append(
            f"The sender's intervals average {sent:.3g} Mbit/s, and are scaled to the receiver's "
            f"{received:.3g}. Run iperf3 with --get-server-output for the receiver's own."
        )
        mbps *= received / sent
    return Run(spans_ms, mbps)


def _added(intervals: list[Interval]) -> tuple[np.ndarray, np.ndarray]:
    """Parallel streams as one. Their intervals need not end together."""
    edges = np.unique([interval[:2] for interval in intervals])
    mbps, covered = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1, bool)
    for start, end, rate in intervals:
        within = slice(*np.searchsorted(edges, [start, end]))
        mbps[within] += rate
        covered[within] = True
    return 1e3 * np.diff(edges)[covered], mbps[covered]


def _total(by_stream: dict[str, float]) -> float:
    return by_stream.get("SUM", sum(by_stream.values()))


def _text_tests(text: str) -> list[Test]:
    tests: list[Test] = []
    for part in _CLIENT.split(text):
        own, _, quoted = part.partition("Server output:")
        tests += [test for section in _SERVER.split(own) for test in _section_tests(section)]
        if tests:
            tests[-1].take_intervals(_section_tests(quoted))
    return tests


def _section_tests(text: str) -> list[Test]:
    """Those under one banner. There may be several, if the banners were filtered out."""
    on_server, error = bool(_SERVER.match(text)) or "[RX-S]" in text, _ERROR.search(text)
    tests = [Test(on_server, udp="atagrams" in text)]
    for line in _LINE.finditer(text):
        if line["role"] not in ("RX-C", "TX-S") and "(omitted)" not in line["rest"]:
            power = " KMGT".index(line["prefix"] or " ")
            bits = 8 * 1024**power if line["unit"] == "Bytes" else 1000**power
            _add(tests, line["stream"], line, float(line["rate"]) * bits / 1e6, line["rest"])
    tests[-1].error = error[1].strip() if error else None
    # Only a sender's intervals have retransmissions, and only a receiver's have jitter.
    headers = [x for x in text.split("\n") if "Interval" in x and "Role" not in x] or [""]
    sends = "Retr" in headers[0] or ("Datagrams" in headers[0] and "Jitter" not in headers[0])
    receives = "Jitter" in headers[0] or (not sends and "Retr" in headers[-1])
    for test in tests:
        only_sent = _total(test.sent) and not _total(test.received) and "Bitrate" in headers[0]
        said = re.search(r"Reverse mode|\(reverse\)", text) or "*" in "".join(test.streams)
        test.reverse = bool(said or ((sends or only_sent) if on_server else receives))
    return [test for test in tests if test.streams or test.reverse or test.error]


def _add(tests: list[Test], stream: str, span: re.Match[str], mbps: float, remark: str) -> None:
    """A line is a total, an interval of the last test, or the first of a new one."""
    test, start, end = tests[-1], float(span["start"]), float(span["end"])
    earlier = test.streams.get(stream)
    if "receiver" in remark or "sender" in remark:
        (test.received if "receiver" in remark else test.sent)[stream] = mbps
    elif start == 0 and earlier and end > 0.9 * earlier[-1][1]:
        # Older versions do not mark totals. One with losses is the receiver's if it comes second.
        if loss := _LOSS.search(remark):
            arrived = 1 if stream in test.sent else 1 - int(loss[1]) / int(loss[2])
            test.received[stream] = mbps * arrived
        test.sent.setdefault(stream, mbps)
    else:
        if start == 0 and (earlier or test.sent or test.received):
            tests.append(replace(test, streams={}, sent={}, received={}))
        tests[-1].streams.setdefault(stream, []).append((start, end, mbps))


def _json_tests(text: str, warnings: list[str]) -> list[Test]:
    objects = list(_objects(_NOT_A_NUMBER.sub("null", text), warnings))
    try:
        return [_json_test(report) for report in _reports(objects)]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise ValueError(
            "iperf3's JSON has intervals[].sum, with numbers for start, end and bits_per_second"
        ) from None


def _objects(text: str, warnings: list[str]) -> Iterator[dict[str, Any]]:
    """The JSON objects in a log, which may have iperf3's messages around them."""
    # With --bidir, older versions write "sum" twice, and the first is the uplink.
    decoder, position = json.JSONDecoder(object_pairs_hook=lambda pairs: dict(pairs[::-1])), 0
    while match := re.compile(r'\{\s*"').search(text, position):
        try:
            found, position = decoder.raw_decode(text, match.start())
        except (json.JSONDecodeError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            warnings.append(f"Its JSON is damaged or cut short on line {line}, and ends there.")
            return
        yield found


def _reports(objects: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The events of `--json-stream` are gathered into the report that `--json` would give."""
    reports: list[dict[str, Any]] = []
    for found in objects:
        if (event := found.get("event")) is None:
            reports += [found] if "intervals" in found else []
            continue
        if event == "start" or not reports:
            reports.append({"intervals": []})
        if event == "interval":
            reports[-1]["intervals"].append(found["data"])
        else:
            reports[-1][event] = found.get("data")
    return reports


def _json_test(report: dict[str, Any]) -> Test:
    start, end = report.get("start") or {}, report.get("end") or {}
    settings, sums = start.get("test_start") or {}, [x["sum"] for x in report["intervals"]]
    receiving = bool(sums) and sums[0].get("sender") is False
    test = Test(
        by_receiver=receiving or "accepted_connection" in start,
        reverse=bool(settings.get("reverse")) or (receiving and "connecting_to" in start),
        udp=settings.get("protocol") == "UDP",
        error=str(report.get("error") or ""),
    )
    for entry in (entry for entry in sums if not entry.get("omitted")):
        span = float(entry["start"]), float(entry["end"])
        test.streams.setdefault("SUM", []).append((*span, float(entry["bits_per_second"]) / 1e6))
    if (total := end.get("sum_received") or {}).get("bits_per_second"):
        test.received["SUM"] = float(total["bits_per_second"]) / 1e6
    elif (total := end.get("sum") or {}).get("lost_percent") is not None:  # UDP before 3.11.
        test.received["SUM"] = total["bits_per_second"] / 1e6 * (1 - total["lost_percent"] / 100)
    test.take_intervals(_text_tests(report.get("server_output_text") or ""))
    if "intervals" in (report.get("server_output_json") or {}):
        test.take_intervals([_json_test(report["server_output_json"])])
    return test

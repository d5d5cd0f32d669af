"""iperf3's `--json` reports and `--json-stream` events."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from keras_janus.simulation.traces import iperf_text
from keras_janus.simulation.traces.iperf import Interval, Measurement, to_reading
from keras_janus.simulation.traces.readings import Reading

_OBJECT = re.compile(r'\{\s*"')
_SIGNATURE = re.compile(r'\A\s*(\[\s*)?\{|"(intervals|event)"\s*:\s*["\[]')
# C's printf writes these where iperf3 divides by zero, and JSON has no word for them.
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(nan|inf)\b(\(ind\))?')


def recognises(text: str) -> bool:
    return bool(_SIGNATURE.search(text))


def read(text: str) -> Reading:
    warnings: list[str] = []
    try:
        measurements = [_measurement(report) for report in _reports(text, warnings)]
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else "is laid out differently"
        raise ValueError(
            f"iperf3's JSON has intervals[].sum, with start, end and bits_per_second. This {cause}"
        ) from None
    if not measurements:
        raise ValueError("this JSON is not iperf3's, which has intervals[].sum")
    return to_reading("iperf3 JSON", measurements, warnings)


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
        elif found["event"] in (
            "start",
            "end",
            "error",
            "server_output_json",
            "server_output_text",
        ):
            reports[-1][found["event"]] = found.get("data")
        else:
            raise ValueError(f"iperf3 writes no event called {found['event']!r:.40}")
    return reports


def _measurement(report: dict[str, Any]) -> Measurement:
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
    servers = iperf_text.measurements(report.get("server_output_text") or "")
    if "intervals" in (report.get("server_output_json") or {}):
        servers.append(_measurement(report["server_output_json"]))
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

"""Logs of iperf3 3.12 and iperf 2.1, taken on a loopback interface that was limited to 8 Mbit/s."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from keras_janus.evaluation.trace import read_trace

LOGS = Path(__file__).parents[1] / "data" / "iperf"


def read(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return read_trace(tmp_path / "log")


def log(name):
    return (LOGS / name).read_text()


@pytest.mark.parametrize(
    ("name", "total_mbps", "end"),
    [
        ("plain.txt", 7.49, "sender"),
        ("plain.server.txt", 7.49, "receiver"),
        ("parallel.txt", 7.42, "sender"),
        ("one_interval.txt", 7.49, "sender"),
        ("omit.txt", 7.47, "receiver"),
        ("verbose_bytes.txt", 7.50, "sender"),
        ("bidir_parallel.txt", 4.20, "receiver"),
        ("bidir.server.txt", 2.50, "receiver"),
        ("udp_parallel.txt", 7.80, "sender"),
        ("udp_bidir.txt", 3.20, "sender"),
        ("udp_server_output.txt", 7.80, "receiver"),
        ("server_json.txt", 7.48, "receiver"),
        ("interrupted.txt", 9.68, "sender"),
        ("iperf2.txt", 7.52, "sender"),
        ("iperf2_parallel.csv", 8e-6 * (996284 + 3229100) / 4.6, "sender"),
    ],
)
def test_text_agrees_with_iperfs_own_total(name, total_mbps, end):
    source = read_trace(LOGS / name)
    assert source.trace.mean_mbps == pytest.approx(total_mbps, rel=0.01)
    assert f"the {end}'s intervals" in source.understood


@pytest.mark.parametrize("name", ["omit", "bidir", "bidir.server", "udp_bidir", "server_text"])
def test_json_agrees_with_iperfs_own_total(name):
    total = json.loads(log(f"{name}.json"))["end"]["sum_received"]
    expected = {"trace_mean_mbps": total["bits_per_second"] / 1e6, "trace_seconds": total["end"]}
    assert read_trace(LOGS / f"{name}.json").summary == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (log("reverse.txt"), "downlink"),
        (log("reverse.txt").replace("Reverse mode", ""), "downlink"),
        (log("reverse.server.txt"), "downlink"),
        (log("reverse.server.json"), "downlink"),
        (log("refused.txt"), "Connection refused"),
        (log("refused.json"), "Connection refused"),
        (log("bidir.json")[:900], "cut short"),
        (re.sub(".*receiver", "", log("udp_parallel.txt")), "--get-server-output"),
    ],
    ids=lambda value: value[-12:].strip(),
)
def test_a_log_without_the_uplink_is_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)


def test_a_log_of_several_tests_keeps_its_uplinks(tmp_path):
    source = read(
        tmp_path,
        "".join(map(log, ["omit.txt", "reverse.txt", "refused.txt", "bidir_parallel.txt"])),
    )
    first, second = (read_trace(LOGS / name).trace for name in ("omit.txt", "bidir_parallel.txt"))
    np.testing.assert_array_equal(source.trace.mbps, [*first.mbps, *second.mbps])
    assert "2 tests one after another" in source.understood
    assert "1 measured the downlink" in source.warnings[0]
    assert "4 tests one after another" in read_trace(LOGS / "iperf2.server.txt").understood


def test_lines_picked_out_with_grep(tmp_path):
    lines = [line for line in log("parallel.txt").split("\n") if "SUM" in line]
    assert read(tmp_path, "\n".join(lines)).trace.mean_mbps == pytest.approx(7.42, rel=0.01)


def test_an_interrupted_test_is_read_as_far_as_it_goes(tmp_path):
    assert "interrupt" in read_trace(LOGS / "interrupted.json").warnings[0]
    intervals = json.loads(log("bidir.json"))["intervals"]
    events = "\n".join(json.dumps({"event": "interval", "data": data}) for data in intervals)
    source = read(tmp_path, events[:-20])
    assert source.trace.duration_ms == pytest.approx(2000, rel=0.01)
    assert "cut short on line 3" in source.warnings[0]

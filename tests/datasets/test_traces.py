import json
import math

import numpy as np
import pytest

from keras_janus.datasets.trace import Trace
from keras_janus.datasets.trace_files import read_trace
from keras_janus.datasets.trace_tables import Units

RATES = [12.5, 0, 2.25, 8]
IPERF = {
    "intervals": [
        {"sum": {"start": i / 10, "end": (i + 1) / 10, "bits_per_second": rate * 1e6}}
        for i, rate in enumerate(RATES)
    ]
}
SPELLINGS = {
    "runs": "\n####\nRun 1\n12.5,0\n####\nRun 2\n2.25,8,\n",
    "timed runs": "####\nRun 1\n7.0,7.1\n12.5,0\n0,0.1\n2.25,8\n",
    "iperf3": json.dumps(IPERF),
    "two columns": "0 12.5\n0.1 0\n0.2  2.25\n0.3 8\n",
    "one column": "12.5\n0\n2.25\n8\n",
    "spreadsheet": "\ufeffDrive 3;\r\n;\r\nZeit (s);Rate (Mbit/s)\r\n"
    "0;12,5\r\n;\r\n0,1;0\r\n0,2;2,25\r\n0,3;8",
    "quoted commas": 'time_ms,rate_Mbps\n0,"12,5"\n100,0\n200,"2,25"\n300,8\n',
    "other units": "note,kB/s,t [ms]\na,1562.5,0\nb,0,100\nc,281.25,200\nd,1000,300\n",
    "units in cells": "0 ms;12,5 Mbps\n100 ms;0 Mbps\n200 ms;2,25 Mbps\n300 ms;8 Mbps\n",
    "thousands": "time (s)\trate (kbps)\n0.0\t12,500\n0.1\t0\n0.2\t2,250\n0.3\t8,000\n",
}


def read(tmp_path, text, encoding="utf-8", **arguments):
    (tmp_path / "trace.txt").write_bytes(text.encode(encoding))
    return read_trace(tmp_path / "trace.txt", **arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_link(tmp_path, name, encoding):
    source = read(tmp_path, SPELLINGS[name], encoding)
    np.testing.assert_allclose(source.trace.mbps, RATES)
    assert source.trace.duration_ms == pytest.approx(400)
    assert bool(source.warnings) == (name in ("two columns", "one column"))


def test_a_runs_times_may_jump(tmp_path):
    source = read(tmp_path, "Run 1\n0,0.1,3.2,0.3,0.4,0.5\n1,2,3,4,5,6\n")
    assert source.trace.duration_ms == pytest.approx(600)
    assert "jump at 2 places" in source.warnings[0]


def test_mahimahi(tmp_path):
    source = read(tmp_path, "\n".join(str(ms) for ms in range(1, 501)))
    assert (source.trace.mean_mbps, source.trace.duration_ms) == pytest.approx((12, 500))


def test_the_user_settles_the_units(tmp_path):
    source = read(tmp_path, "0 8\n1 16\n", units=Units("min", "kbit/s"))
    assert (source.trace.mean_mbps, source.trace.duration_ms) == pytest.approx((0.012, 120_000))
    assert not source.warnings


def test_pings_are_found_beside_the_rates(tmp_path):
    for kind, values in [("throughput", "1,2,3,4"), ("ping", "30,70")]:
        (tmp_path / kind / "lte").mkdir(parents=True)
        (tmp_path / kind / "lte" / f"{kind}.list").write_text(f"Run 1\n{values}\n")
    trace = read_trace(tmp_path / "throughput" / "lte" / "throughput.list").trace
    assert (trace.rtt_at(0), trace.rtt_at(399)) == (30, 70)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows of numbers"),
        ("0,1\n1,oops\n2,3\n", "line 2 has 'oops'"),
        ("time,rate\n0,\n0.5,\n", "no column of rates"),
        ("0 s,1 Mbps\n1 s,9 kbps\n", "mixes the units"),
        ("0,1\n2,1\n1,1\n", "backwards"),
        ("0,1\n1,-4\n", "at least 0"),
        ("Run 1\n1,2\n1,2,3\n", r"\[2, 3\]"),
        ('{"a": 1}', "iperf3"),
    ],
)
def test_errors(tmp_path, text, cause):
    with pytest.raises(ValueError, match=rf"trace\.txt.*{cause}"):
        read(tmp_path, text)


def test_transfers_match_stepping_through_the_trace():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0, 4, 20) * (rng.random(20) < 0.6)
    trace = Trace([100] * 20, rates, [0] * 20)
    for start, size in zip(rng.integers(0, 5000, 30), rng.uniform(1, 6e5, 30), strict=True):
        now, left = int(start), size
        while left > 0:
            left -= 125 * rates[now // 100 % 20]
            now += 1
        assert now - 1 <= trace.sent_at(start, size) <= now


def test_a_dead_link_never_delivers():
    assert Trace.steady(0, 10).sent_at(0, 1) == math.inf

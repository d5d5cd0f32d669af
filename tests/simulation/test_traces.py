import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest

from keras_janus.evaluation.trace import Trace, read_trace
from keras_janus.evaluation.trace_units import Units

RATES = [12.5, 0, 2.25, 8]
STATED = Units("s", "Mbit/s")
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
    "spreadsheet": "\ufeffDrive 3;\r\n;\r\nZeit (s);Rate (Mbit/s)\r\n"
    "0;12,5\r\n;\r\n0,1;0\r\n0,2;2,25\r\n0,3;8",
    "quoted commas": 'time_ms,rate_Mbps\n0,"12,5"\n100,0\n200,"2,25"\n300,8\n',
    "other units": "note,kB/s,t [ms]\na,1562.5,0\nb,0,100\nc,281.25,200\nd,1000,300\n",
    "units in cells": "0 ms;12,5 Mbps\n100 ms;0 Mbps\n200 ms;2,25 Mbps\n300 ms;8 Mbps\n",
    "thousands": "time (s)\trate (kbps)\n0.0\t12,500\n0.1\t0\n0.2\t2,250\n0.3\t8,000\n",
    "decimal commas and spaces": "# t[s] rate[Mbps]\n0,0 12,5\n0,1 0\n0,2 2,25\n0,3 8\n",
    "units after spaces": "Time (s)  Rate (Mbit/s)\n0  12.5\n0.1  0\n0.2  2.25\n0.3  8\n",
    "headings in a comment": "# time_ms,upload_kbps\n0,12500\n100,0\n200,2250\n300,8000\n",
    "a row of units": "Upload test\nInterval,1\nTime,Upload\nms,kB/s\n"
    "0,1562.5\n100,0\n200,281.25\n300,1000\n",
    "look-alike headings": "#,ping_time,loss_rate,Speed (km/h),UL_MCS,ElapsedMs,ULThroughputMbps\n"
    "1,9,1,3,7,0,12.5\n2,8,1,3,7,100,0\n3,7,1,3,7,200,2.25\n4,6,1,3,7,300,8\n",
    "mixed units": "0 s,12.5 Mbps\n100 ms,0 bps\n0.2 s,2250 kbps\n0.3 s,1 MB/s\n",
    "Unix time": "timestamp,tx_bps\n1700000000000,12.5e6\n1700000000100,0\n"
    "1700000000200,2.25e6\n1700000000300,8e6\n",
    "newest first": "time_s,mbps\n0.3,8\n0.2,2.25\n0.1,0\n0,12.5\n",
    "durations": "duration_ms,mbps\n100,12.5\n100,0\n100,2.25\n100,8\n",
    "intervals": "Interval (s),Mbps\n0.0-0.1,12.5\n0.1-0.2,0\n0.2-0.3,2.25\n0.3-0.4,8\n",
    "a coarse clock": "ms,mbps\n0,12.5\n0,0\n200,2.25\n200,8\n",
    "a staircase": "ms,mbps\n0,12.5\n100,12.5\n100,0\n200,0\n200,2.25\n300,2.25\n300,8\n",
    "repeated headings": "ms,mbps\n0,12.5\n100,0\nms,mbps\n200,2.25\n300,8\n",
    "a table called Run 1": "Run 1\nms,mbps\n0,12.5\n100,0\n200,2.25\n300,8\n",
    "runs from a spreadsheet": "Run 1;;\n12,5;0;\nRun 2;;\n2,25;8;\n",
}


def read(tmp_path, text, encoding="utf-8", units=None, **columns):
    (tmp_path / "trace.txt").write_bytes(text.encode(encoding))
    return read_trace(tmp_path / "trace.txt", replace(units or Units(), **columns))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_link(tmp_path, name, encoding):
    source = read(tmp_path, SPELLINGS[name], encoding)
    np.testing.assert_allclose(source.trace.mbps, RATES)
    assert source.trace.duration_ms == pytest.approx(400)
    assert bool(source.warnings) == (name == "a coarse clock")


@pytest.mark.parametrize(
    "times",
    [
        ["23:59:58", "23:59:59", "00:00:01"],
        ["11:59:58 PM", "11:59:59 PM", "12:00:01 AM"],
        ["59:58.0", "59:59.0", "00:01.0"],
        ["2024-03-31T01:59:58+01:00", "2024-03-31T01:59:59+01:00", "2024-03-31T03:00:01+02:00"],
        ["01/02/2024 23:59:58", "01/02/2024 23:59:59", "02/02/2024 00:00:01"],
        ["2/1/24 11:59:58 PM", "2/1/24 11:59:59 PM", "2/2/24 12:00:01 AM"],
        ["31.01.2024 23:59:58", "31.01.2024 23:59:59", "01.02.2024 00:00:01"],
        [f"Sat Dec 28 04:50:{second} CET 2024" for second in (10, 11, 13)],
        [f"0 days 00:00:0{second}" for second in (0, 1, 3)],
        ["20241231235958", "20241231235959", "20250101000001"],
        [f"{45322.5 + second / 86400:.10f}" for second in (0, 1, 3)],
        [str((1_700_000_000 + second) * 10**9) for second in (0, 1, 3)],
    ],
    ids=lambda times: times[0],
)
def test_times(tmp_path, times):
    rows = [f"{time},{rate}" for time, rate in zip(times, (9, 0, 3), strict=True)]
    summary = read(tmp_path, "\n".join(["time,upload_mbps", *rows])).summary
    assert summary == pytest.approx({"trace_mean_mbps": 3, "trace_seconds": 4.5}, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "mbps", "seconds", "warning"),
    [
        ("Date,Time,Mbps\n2024-01-01,10:00:00,2\n2024-01-03,10:00:00,4\n", 3, 4 * 86400, None),
        ("Date,Time,Mbps\n45292,10:00:00,2\n45294,10:00:00,4\n", 3, 4 * 86400, None),
        ("Timestamp;DL_bitrate;UL_bitrate\n10:00:00;9;2000\n10:00:01;9;4000\n", 3, 2, None),
        ("date,ms,mbps\n2024-01-01,0,2\n2024-01-01,500,4\n", 3, 1, None),
        ("time (hh:mm),Mbps\n09:14,2\n09:15,4\n", 3, 120, None),
        ("09:14:00 2 Mbps\n09:14:01 4 Mbps\n", 3, 2, None),
        ("s;Mbps\n0;1,125\n1;2\n", 1.5625, 2, None),
        ("ms;Mbps\n0;2\n500;2\n1.000;5\n", 3, 1.5, None),
        ("2,Mbits/sec\n4,Mbits/sec\n", 3, 0.2, "no times"),
        ("s,mbps\n0,2\n1,#N/A\n2,2\n", 2, 4, "Line 3 holds no sample"),
        ("s,mbps\n0,2\n1,4\nTotal,6\nMean,3\n", 3, 2, "Line 4 holds no sample"),
        ("note,mbps,s\na,2,0\nb,4,1\nTotal,6,9\n", 3, 2, "Line 4 holds no sample"),
        ("s,kind,mbps\n0,mean,2\n1,mean,4\n", 3, 2, None),
        ("s,K B/s\n0,250\n1,500\n", 3, 2, None),
        ("2 Mbps;0 s\n4 Mbps;1 s\n", 3, 2, None),
        ("s,direction,mbps\n0,down,90\n0,up,2\n1,down,90\n1,up,4\n", 3, 2, "2 rows of the down"),
        ("s,card,mbps\n0,a,1\n0,b,2\n1,a,3\n1,b,6\n", 3, 2, "Several rows have each time"),
        ("1\n" * 4, 48, 0.001, "Mahimahi"),
        ("12\n", 1, 0.012, "Mahimahi"),
        ("5\n90000000\n", 24e-3 / 9e4, 9e4, "Mahimahi"),
    ],
)
def test_layouts(tmp_path, text, mbps, seconds, warning):
    source = read(tmp_path, text)
    assert source.summary == pytest.approx({"trace_mean_mbps": mbps, "trace_seconds": seconds})
    assert warning in " ".join(source.warnings) if warning else not source.warnings


@pytest.mark.parametrize(
    ("text", "arguments", "mbps", "seconds"),
    [
        ("s,download_mbps\n0,2\n1,4\n", {"rate_column": "Download Mbps"}, 3, 2),
        (
            "My test\na,b,c\n7,0,2\n7,1,4\n",
            {"time_column": "b", "rate_column": "c", "units": STATED},
            3,
            2,
        ),
        ("2,7,0\n4,7,1\n", {"time_column": "3", "rate_column": "1", "units": STATED}, 3, 2),
        ("s,mbps\n0,2\n1,4\n", {"time_column": "none", "units": Units(interval_ms=100)}, 3, 0.2),
        ("s;kbps\n0;2.000\n1;4.000\n", {"units": Units(decimal_mark=",")}, 3, 2),
        ("time,mbps\n09:14,2\n09:15,4\n", {"units": Units("s")}, 3, 2),
        ("20\n" * 10, {"units": Units(rate="Mbps", interval_ms=100)}, 20, 1),
        ("20\n" * 10, {"units": Units("ms")}, 6, 0.02),
    ],
)
def test_options_settle_what_is_ambiguous(tmp_path, text, arguments, mbps, seconds):
    summary = read(tmp_path, text, **arguments).summary
    assert summary == pytest.approx({"trace_mean_mbps": mbps, "trace_seconds": seconds})


@pytest.mark.parametrize(
    ("text", "flags", "mbps", "seconds"),
    [
        ("0 12.5\n0.1 0\n0.2  2.25\n0.3 8\n", {"time_unit": "s", "rate_unit": "Mbps"}, 5.6875, 0.4),
        ("12.5\n0\n2.25\n8\n", {"interval_ms": 100, "rate_unit": "Mbps"}, 5.6875, 0.4),
        ("Uplink throughput test\n0 2\n1 4\n", {"time_unit": "s", "rate_unit": "Mbps"}, 3, 2),
        ("Date,2024-01-01\n0,2\n1,4\n", {"time_unit": "s", "rate_unit": "Mbps"}, 3, 2),
        ("time,mbps\n0,2\n15,4\n", {"time_unit": "s"}, 3, 30),
        ("time_s,upload\n0,2000\n1,4000\n", {"rate_unit": "kbps"}, 3, 2),
        ("0 s,2 Mbps\n1 s,4000 kbps\n2 s,3\n", {"rate_unit": "Mbps"}, 3, 3),
        ("Rate (Mbit/s)\n12,5\n3,25\n2,25\n", {"interval_ms": 100}, 6, 0.3),
        (",upload_mbps\n0,2\n1,4\n", {"interval_ms": 1000}, 3, 2),
        ("upload\n2\n4\n", {"interval_ms": 1000, "rate_unit": "Mbps"}, 3, 2),
        ("s,rx_mbps\n0,2\n1,4\n", {"rate_column": "rx_mbps"}, 3, 2),
        ("s,y,note\n0,2 Mbps,a\n1,4 Mbps,b\n", {"rate_column": "y"}, 3, 2),
        (",Download,Upload\ns,Mbps,Mbps\n0,9,2\n1,9,4\n", {"rate_column": "3"}, 3, 2),
        (
            "Timestamp;DL_bitrate;UL_bitrate\n0 s;9;2.000\n1 s;9;4.000\n",
            {"decimal_mark": ","},
            3,
            2,
        ),
        ("time_s,clock_s,mbps\n0,0,2\n9,1,4\n", {"time_column": "2"}, 3, 2),
        ("s\tkbps\n0\t850.125\n1\t149.875\n", {"decimal_mark": "."}, 0.5, 2),
        ("s\tkbps\n0\t850,125\n1\t149,875\n", {"decimal_mark": ","}, 0.5, 2),
        ("s,kbps\n0,998\n1,2.000\n", {"decimal_mark": "."}, 0.5, 2),
        ("s;Mbps\n0;150\n1;1,125\n", {"decimal_mark": ","}, 75.5625, 2),
    ],
)
def test_what_a_file_leaves_unsaid_is_asked_for_at_once(tmp_path, text, flags, mbps, seconds):
    with pytest.raises(ValueError, match="Cannot read") as error:
        read(tmp_path, text)
    asked = re.findall(r"--([a-z]+)-([a-z]+)", str(error.value))
    other_way = {"time_column"} if "interval_ms" in flags else set()
    assert set(map("_".join, asked)) == flags.keys() | other_way

    units = Units(*map(flags.get, ("time_unit", "rate_unit", "interval_ms", "decimal_mark")))
    columns = {name: flags.get(name) for name in ("time_column", "rate_column")}
    source = read(tmp_path, text, units=units, **columns)
    assert source.summary == pytest.approx({"trace_mean_mbps": mbps, "trace_seconds": seconds})
    assert not source.warnings


def test_an_unknown_column_lists_the_columns(tmp_path):
    with pytest.raises(ValueError, match=r"1 's', 2 'mbps'. Received: '3'"):
        read(tmp_path, "s,mbps\n0,2\n1,4\n", rate_column="3")


def test_runs_follow_one_another(tmp_path):
    source = read(tmp_path, "Run 1\n1,1\nRun 4\n0,0.1\n2,2\n0,0.1\n4,4\nRun 3\n9,9\n")
    assert source.trace.mbps.tolist() == [1, 1, 2, 2, 4, 4, 9, 9]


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
        ("", "it is empty"),
        ("time,rate\n", "no rows of numbers"),
        ("s,mbps\n0,1\n1,oops\n2,3\n", "line 3 has 'oops'"),
        ("time,rate\n0,\n0.5,\n", "column 2, holds no samples"),
        ("time_s\n0\n0.5\n", "no column of rates"),
        ("time_s,ping_ms\n0,30\n1,40\n", "no column of rates"),
        ("time_s,download_mbps\n0,30\n1,40\n", "only the downlink.*--rate-column"),
        ("t,wifi_mbps,lte_mbps\n0,1,2\n1,3,4\n", "2 'wifi_mbps', 3 'lte_mbps'.*--rate-column"),
        ("a,b,upload_mbps\n0,1,2\n1,3,4\n", "--time-column"),
        ("0,1,2\n1,3,4\n", "no headings.*--time-column.*--rate-column"),
        ("time,upload\n0,9000000\n1,8000000\n", "--rate-unit"),
        ("time,mbps\n09:14,1\n09:15,2\n", "'09:14' on line 2.*--time-unit"),
        ("time,mbps\n09:14:00,1\n99:99:xx,2\n09:14:02,2\n", "line 3.*where a time belongs"),
        ("s;kbps\n0;1.500\n1;2.250\n", "1.500.*--decimal-mark"),
        ("0,1 Mbps\n1,2 knots\n2,1 Mbps\n", "line 2 has 'knots'"),
        ('time,mbps,note\n0,1,"open\n1,2,x\n', "line 2 has an unclosed quote"),
        ('Run 1\n"\n"1,2\n', "an unclosed quote"),
        pytest.param('0,"1\n' + "1,2\n" * 40_000, "line 1 has an unclosed quote", id="long quote"),
        ("s,mbps\n0,1\n1,1e999\n2,3\n", "line 3"),
        ("s,mbps\n0,1\n1e300,2\n", "days"),
        ("PK\x03\x04", "a spreadsheet as CSV"),
        ("s,mbps\n0,1\n2,1\n1,1\n", "backwards on line 4.*--time-column"),
        ("s,direction,mbps\n0,DL,9\n1,DL,9\n", "all of the downlink"),
        ("s,mbps\n0,1\n1,-4\n", "at least 0"),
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

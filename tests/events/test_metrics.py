import json
import shutil
import subprocess

import pytest

from keras_janus.edge.metrics import DeviceMetrics
from tests.events.support import heads_of, result_of, scraped
from tests.pages import ROOT, blocks


def test_frames_are_counted_by_label_and_trouble():
    odd = 'b"\\}'
    heads, later, metrics = heads_of(("a", odd)), heads_of(("a",)), DeviceMetrics()
    for letters, more in [
        ("a", {"sure": True, "dropped": 3}),
        ("A", {"sure": False, "late": True}),
        (odd, {"sure": False, "dropped": 1}),
    ]:
        metrics.count(result_of(letters, heads, region="left", **more))
    metrics.count(result_of("a", later, unknown=None))
    with metrics.served("127.0.0.1", 0) as port:
        assert scraped(port) == {
            ("frames_total", "a", "left"): 2,
            ("frames_total", odd, "left"): 1,
            ("unknown_frames_total", "a", "left"): 1,
            ("unknown_frames_total", odd, "left"): 0,
            ("unsure_frames_total", "left"): 2,
            ("late_frames_total", "left"): 1,
            ("dropped_frames_total", "left"): 4,
            ("frames_total", "a", ""): 1,
            ("late_frames_total", ""): 0,
            ("dropped_frames_total", ""): 0,
            ("model_info", later.model_id): 1,
        }
        with pytest.raises(ValueError, match=f"in use.*port={port}"):
            DeviceMetrics().served("127.0.0.1", port).__enter__()


def test_a_class_has_series_before_its_first_frame_so_that_rates_count_it():
    metrics, many = DeviceMetrics(), heads_of(tuple(map(str, range(1000))))
    for heads in (heads_of(("a", "b")), heads_of(("a", "b", "taught")), many):
        metrics.count(result_of("a", heads))
    with metrics.served("127.0.0.1", 0) as port:
        samples = scraped(port)
    assert samples["frames_total", "b", ""] == samples["unknown_frames_total", "taught", ""] == 0
    assert len(samples) < 20


STEADY, STILL, STOPS = "0+60x60", "0+0x60", "0+60x5 300+0x54"
# The counts of frames and of unknown ones by label, a minute apart, and the alerts after an hour.
CAMERAS = {
    "sound": ({"empty": (STEADY, STILL), "kiwi": (STEADY, "0+3x60")}, []),
    "idle": ({"empty": (STEADY, STILL), "kiwi": (STILL, STILL)}, []),
    "covered": ({"empty": (STEADY, STEADY), "kiwi": (STILL, STILL)}, ["Drift"]),
    "new items": ({"empty": (STEADY, STILL), "kiwi": ("0+2x60", "0+2x60")}, ["UnknownItems"]),
    "dead": ({"empty": (STOPS, STILL)}, ["NoFrames"]),
    "dead from the start": ({}, ["NoFrames"]),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool (Debian's prometheus)")
def test_the_manuals_alerts_as_prometheus_evaluates_them(tmp_path):
    (tmp_path / "rules.yml").write_text(blocks(ROOT / "docs" / "operations.md", "yaml")[0])
    cases = []
    for name, (counts, alerts) in CAMERAS.items():
        where = f'job="keras-janus", instance="{name}"'
        series = {f"up{{{where}}}": "1+0x60" if counts else "0+0x60"}
        for label, values in counts.items():
            for metric, each in zip(("frames", "unknown_frames"), values, strict=True):
                series[f'janus_device_{metric}_total{{{where}, region="a", label="{label}"}}'] = (
                    each
                )
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = [{"labels": f'{{alertname="{x}"}}', "value": 1} for x in alerts]
        cases.append(
            {
                "name": name,
                "interval": "1m",
                "input_series": [{"series": key, "values": x} for key, x in series.items()],
                "promql_expr_test": [{"expr": firing, "eval_time": "1h", "exp_samples": expected}],
            }
        )
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", "cases.yml"], cwd=tmp_path, check=True)

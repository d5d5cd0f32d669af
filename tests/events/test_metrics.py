import pytest

from keras_janus.edge.metrics import DeviceMetrics
from tests.events.support import heads_of, result_of, scraped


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

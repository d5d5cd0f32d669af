import pytest

from keras_janus.datasets.samples import class_indices, list_images
from keras_janus.evaluation.trace import read_trace
from tests.datasets.cases import CASES, each_case, names_the_cause

AMBIGUOUS = {
    "traces/bytes_per_interval.log",
    "traces/constant_rate.txt",
    "traces/constant_rate_short.txt",
    "traces/german_thousands_all.csv",
    "lists/labels_from_one_no_header.csv",
    "lists/name_of_two_classes.csv",
}


def assert_refused(read, case):
    assert case.get("may_refuse") or case["must_refuse"]
    with pytest.raises(ValueError, match=r"\w") as error:
        read()
    assert names_the_cause(error.value, case)


@each_case("trace")
def test_traces(case):
    if case["file"] in AMBIGUOUS or case.get("must_refuse"):
        return assert_refused(lambda: read_trace(CASES / case["file"]), case)
    summary = read_trace(CASES / case["file"]).summary
    assert summary["trace_mean_mbps"] == pytest.approx(case["mean_mbps"], rel=0.02)
    assert summary["trace_seconds"] == pytest.approx(case["seconds"], rel=0.03)


@each_case("list")
def test_lists(case):
    names = case.get("classes", [f"class_{index}" for index in range(7)])
    entries = list_images(CASES / case["file"])
    assert all(entry.path.is_file() for entry in entries)
    if case["file"] in AMBIGUOUS:
        return assert_refused(lambda: class_indices(entries, names, 7), case)
    assert class_indices(entries, names, 7) == case["labels"]

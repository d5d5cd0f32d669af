"""Any file is read or refused with a ValueError, and a table's dress does not change its values."""

import csv
import io
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_janus.datasets.samples import class_indices, list_images
from keras_janus.evaluation.trace import read_trace
from tests.datasets.cases import CASES

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
PIECES = [
    *'",;\t \n#{}[]:-.0\0²/\\',
    "1e999",
    "nan",
    "null",
    "9" * 400,
    "Run 1\n",
    "Mbps",
    "..",
    "ms",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(CASES / "lists", tmp_path_factory.mktemp("fuzz") / "lists")


@st.composite
def damaged(draw, paths):
    text = draw(st.sampled_from(sorted(paths))).read_text()
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start] + draw(st.sampled_from(PIECES)) + text[start + draw(st.integers(0, 9)) :]
        )
    return text


@QUICK
@given(text=damaged(list((CASES / "traces").iterdir())))
def test_a_damaged_trace_is_a_usable_link_or_is_refused(folder, text):
    (folder / "trace").write_text(text, "utf-8")
    try:
        trace = read_trace(folder / "trace").trace
    except ValueError as error:
        refusal = str(error)
    else:
        assert 0 < trace.duration_ms < math.inf
        assert 0 <= trace.mean_mbps < math.inf
        assert trace.sent_at(5, 1000) >= 5
        return
    assert refusal.startswith("Cannot read the trace")


@QUICK
@given(text=damaged(list((CASES / "lists").glob("*.csv"))))
def test_a_damaged_list_gives_classes_or_is_refused(folder, text):
    (folder / "list").write_text(text, "utf-8")
    try:
        classes = class_indices(list_images(folder / "list"), list("abcdefg"), 7)
    except ValueError as error:
        refusal = str(error)
    else:
        assert set(classes) <= {None, *range(7)}
        return
    assert refusal.startswith(("Cannot read the list", "line "))


@QUICK
@given(
    hundredths=st.lists(st.integers(0, 10**7), min_size=2, max_size=8),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], ["Upload speed über time", "", "", ""]]),
    note=st.text(st.characters(categories=["L", "N", "P", "Zs"]), max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_is_the_same_however_it_is_saved(
    folder, hundredths, order, delimiter, marks, quoting, title, note, encoding
):
    rows = [["Time (s)", "Upload (kbit/s)", "Download (kbit/s)", "Note"]]
    for second, value in enumerate(hundredths):
        rate = f"{value / 100:,.2f}".translate(str.maketrans(",.", marks))
        rows.append([second, rate, 5, f"a{note}"])
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([title, *([row[i] for i in order] for row in rows)])
    (folder / "table").write_bytes(text.getvalue().encode(encoding))
    source = read_trace(folder / "table")
    np.testing.assert_allclose(source.trace.mbps, np.array(hundredths) / 1e5)
    assert (source.trace.duration_ms, source.warnings) == (1000 * len(hundredths), [])

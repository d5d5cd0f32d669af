import subprocess
import sys

import numpy as np
import pytest

from keras_janus.core.saved_work import SavedWork


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path))


def test_work_goes_on_after_a_kill_but_not_for_another_identity():
    code = (
        "import os; from keras_janus.core.saved_work import SavedWork\n"
        "work = SavedWork('sums', [1]); work.step('first', sum, [1, 2]); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    for identity, wanted in (([1], 3), ([2], 0)):
        with SavedWork("sums", identity) as work:
            assert work.step("first", sum, []) == wanted


def test_two_runs_of_the_same_work_keep_apart():
    with SavedWork("sums", 1) as first, SavedWork("sums", 1) as second:
        first.save("stage", {"x": np.array(1)})
        assert second.load("stage") == {}
        second.save("stage", {"x": np.array(2)})
        first.discard()
    with SavedWork("sums", 1) as third:
        second.discard()
        assert third.load("stage") == {"x": 2}


def test_a_damaged_state_is_passed_over():
    with SavedWork("sums", 1) as work:
        work.save("stage", {"x": np.arange(3)})
        work.step("first", sum, [1])
    for path in work.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    with SavedWork("sums", 1) as work:
        assert (work.load("stage"), work.step("first", sum, [2])) == ({}, 2)

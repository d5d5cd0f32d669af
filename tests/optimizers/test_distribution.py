"""Two replicas that accumulate equal one device's large batch."""

import functools
import json
import socket

import numpy as np
import pytest

from tests.optimizers.distributed_runs import RUNS, X, Y
from tests.optimizers.support import (
    LARGE,
    as_bytes,
    assert_close,
    fit,
    network,
    start_python,
    state,
    tensorflow_only,
    wait_for,
)

pytestmark = [tensorflow_only, pytest.mark.slow]
PROGRAM = ("-m", "tests.optimizers.distributed_runs")


@functools.cache
def one_device(run):
    base, options = RUNS[run]
    return state(fit(network(base(**options)), X, Y, LARGE))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Run `fit` on two logical CPUs, and a custom loop on two workers, side by side."""
    folder = tmp_path_factory.mktemp("distribution")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [start_python(*PROGRAM, "worker", folder, TF_CONFIG=json.dumps(t)) for t in tasks]
    wait_for(*workers, start_python(*PROGRAM, "mirrored", folder))
    return folder


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("strategy", ["mirrored", "workers"])
def test_replicas_agree_and_equal_one_device(results, strategy, run):
    stem = results / f"{strategy}-{run}"
    with np.load(f"{stem}-0.npz") as first, np.load(f"{stem}-1.npz") as second:
        assert as_bytes(first.values()) == as_bytes(second.values())
        assert_close(first.values(), one_device(run))

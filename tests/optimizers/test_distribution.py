"""Two replicas that accumulate equal one device's large batch."""

import functools
import json
import socket

import numpy as np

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

pytestmark = tensorflow_only
PROGRAM = ("-m", "tests.optimizers.distributed_runs")


@functools.cache
def one_device(run):
    base, options = RUNS[run]
    return state(fit(network(base(**options)), X, Y, LARGE))


def check_replicas(folder, runs):
    for run in runs:
        with np.load(folder / f"{run}-0.npz") as first, np.load(folder / f"{run}-1.npz") as second:
            assert as_bytes(first.values()) == as_bytes(second.values())
            assert_close(first.values(), one_device(run))


def test_mirrored_strategy_in_fit(tmp_path):
    wait_for(start_python(*PROGRAM, "mirrored", tmp_path))
    check_replicas(tmp_path, RUNS)


def test_two_workers_in_a_custom_loop(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    wait_for(*(start_python(*PROGRAM, "worker", tmp_path, TF_CONFIG=json.dumps(t)) for t in tasks))
    check_replicas(tmp_path, ["clipped", "averaged"])

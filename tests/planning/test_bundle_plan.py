"""`Bundle.profile`, `plan` and `simulate`. The scheduler's oracle is written from the paper."""

import json
import math
import os

import numpy as np
import pytest
from scipy.optimize import brentq

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.app import app
from keras_janus.evaluation.simulator import forecast
from keras_janus.runtime.profiles import profile_path
from tests.planning.support import WITH_SMALL, strategy

BLOCKS, TOKENS, POINTS = 4, 37, [0, 1, 2, 3, 5]  # Of `tiny_model`. 5 is the edge alone.
PREPROCESS_MS, RESERVE_MS, MS_A_TOKEN, IMAGE_BYTES, TOKEN_BYTES = 2.0, 1.5, 0.5, 9000, 100


def line(base=0.0, slope=0.0):
    return {"base": base, "slope": slope, "r2": None}


@pytest.fixture
def bundle(tiny_bundle, tmp_path, monkeypatch):
    """On a machine whose stored profile has a block take half a millisecond an input token."""
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path / "cache"))
    stages = {"preprocess": line(PREPROCESS_MS)}
    stages |= dict.fromkeys(["attend", "last_attend"], line(slope=MS_A_TOKEN))
    manifest = BundleFolder.open(tiny_bundle).manifest
    stages |= {f"variant {network}": line(slope=80) for network in manifest.networks[1:]}
    free = {"encode": line(), "decode": line()}
    profile = {
        "version": 1,
        "engine": "litert",
        "stages": stages,
        "image_codecs": {x: free | {"size": line(IMAGE_BYTES)} for x in ("jpeg90", "lzw")},
        "token_codecs": {x: free | {"size": line(slope=TOKEN_BYTES)} for x in ("quant", "lzw")},
    }
    (path := profile_path(manifest, "litert", None)).parent.mkdir(parents=True)
    path.write_text(json.dumps(profile))
    return kj.Bundle(tiny_bundle)


def allowance(usual, rare, wide):
    """The multiple of its prediction that a new client expects a tenth of times to exceed."""

    def beyond(x):
        return (1 - rare) / (1 + x ** (1 / usual)) + rare / (1 + x ** (1 / wide))

    return brentq(lambda x: beyond(x) - 0.1, 1, 3)


def papers_scheduler(deadline_ms, mbps, rtt_ms, speedup, points):
    """Raises alpha until the fastest point meets the deadline. Else the fastest of all."""
    edge_allowance, link_allowance = allowance(0.04, 0.04, 0.15), allowance(0.08, 0.1, 1.0)
    tried, step = [], 0
    while sum(math.floor(2 ** (step * left / 100)) for left in range(1, BLOCKS + 1)) <= TOKENS - 1:
        counts = [TOKENS]
        for block in range(1, BLOCKS + 1):
            wanted = math.floor(2 ** (step * (BLOCKS - block) / 100)) if step else 0
            counts.append(counts[-1] - min(wanted, (counts[-1] - 1) // 2))
        in_time = []
        for point in points:
            edge_ms, reply_ms = MS_A_TOKEN * sum(counts[: min(point, BLOCKS)]), 0.0
            if point <= BLOCKS:
                size = counts[point] * TOKEN_BYTES if point else IMAGE_BYTES
                cloud_ms = MS_A_TOKEN * sum(counts[point:BLOCKS]) / speedup
                reply_ms = size * 8 / (mbps * 1000) + rtt_ms + cloud_ms
            tried.append((PREPROCESS_MS + edge_ms + reply_ms, step / 100, point))
            allowed_ms = edge_ms * edge_allowance + reply_ms * link_allowance
            if PREPROCESS_MS + allowed_ms + RESERVE_MS <= deadline_ms:
                in_time.append(tried[-1])
        if in_time:
            return min(in_time)
        step += 1
    return min(tried)


@pytest.mark.parametrize("allow_images", [True, False])
def test_the_plan_is_that_of_the_papers_scheduler(bundle, allow_images):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(30):
        deadline_ms, rtt_ms, speedup = rng.uniform(35, 95), rng.uniform(0, 30), rng.uniform(2, 30)
        mbps = 10 ** rng.uniform(-0.7, 1)
        plan = bundle.plan(
            deadline_ms=deadline_ms,
            mbps=mbps,
            rtt_ms=rtt_ms,
            cloud_speedup=speedup,
            policy="janus",
            allow_images=allow_images,
        )
        points = POINTS[not allow_images :]
        ms, alpha, point = papers_scheduler(deadline_ms, mbps, rtt_ms, speedup, points)
        assert (plan.alpha, plan.point) == (alpha, point)
        assert plan.predicted_ms == pytest.approx(ms, abs=0.01)
        seen |= {point, "pruned" if alpha else "unpruned", "late" if ms > deadline_ms else "timely"}
    assert seen >= {points[0], 1, 5, "pruned", "unpruned", "late", "timely"}


@pytest.mark.parametrize(("mbps", "sends"), [(0.1, False), (100, True)])
def test_a_simulated_client_does_what_was_planned(bundle, mbps, sends):
    link = {"deadline_ms": 70, "mbps": mbps, "rtt_ms": 10, "cloud_speedup": 20}
    rows = bundle.simulate(**link, server_load=0, latency_only=True, frames=1)
    for row in (row for row in rows if row["policy"] in ("janus", "adaptive")):
        plan = bundle.plan(**link, policy=row["policy"])
        assert (plan.point < 5) == sends
        assert (row["image_share"], row["edge_share"]) == (plan.point == 0, not sends)
        assert row["latency_p50_ms"] == pytest.approx(plan.predicted_ms, abs=1)


@pytest.mark.parametrize(("deadline_ms", "variant"), [(20, "small"), (900, None)])
def test_a_small_network_that_runs_first_counts_in_the_time(deadline_ms, variant):
    plan = forecast(strategy(calibration=WITH_SMALL, codecs=None), deadline_ms, 5, 40, 0.0)
    assert plan.variant == variant
    assert plan.predicted_ms == pytest.approx(10 if variant else 10 + 12 * 197 * 0.1)


def test_a_constant_link_is_a_flat_trace_from_python_and_from_the_command(bundle, tmp_path, capsys):
    (trace := tmp_path / "flat.csv").write_text("time (s),rate (Mbit/s)\n0,5\n0.5,5\n")
    options = {"deadline_ms": [30, 100], "latency_only": True, "frames": 6}
    rows = bundle.simulate(mbps=5, **options)
    for row, wanted in zip(rows, bundle.simulate(trace=trace, **options), strict=True):
        assert row == pytest.approx(wanted | {"trace": "5 Mbit/s"})
    flags = "--mbps 5 --deadline-ms 30 --deadline-ms 100 --latency-only --frames 6 --json"
    assert app(["simulate", os.fspath(bundle), *flags.split()]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == rows


def test_profile_replaces_the_stored_one_with_what_it_returns(bundle):
    found = bundle.profile()
    path = profile_path(BundleFolder.open(bundle).manifest, "litert", None)
    assert found == json.loads(path.read_text())
    assert found["stages"]["attend"]["slope"] < MS_A_TOKEN


BAD = {"mbps": [0, -1, math.inf, math.nan, "5", True], "deadline_ms": [0, "soon"]}
BAD |= {"rtt_ms": [-1, math.nan], "cloud_speedup": [0], "edge_slowdown": [None], "threads": [0]}


@pytest.mark.parametrize(
    ("method", "bad"),
    [
        ("plan", BAD | {"policy": ["fast"], "codec": ["zip"], "min_agreement": [2]}),
        ("simulate", BAD | {"frames": [2.5], "server_load": [1, "0"], "mean_cost": [2]}),
        ("simulate", {"trace": ["both.csv"], "mbps": [None], "deadline_ms": [None, []]}),
        ("simulate", {"latency_only": [False], "max_images": [0]}),
    ],
)
def test_a_bad_argument_is_named(bundle, method, bad):
    good = {"deadline_ms": 100, "mbps": 5}
    if method == "simulate":
        good["latency_only"] = True
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=f"Received: .*{name}="):
                getattr(bundle, method)(**good | {name: value})


def test_an_unreadable_trace_raises_among_good_ones(bundle, tmp_path):
    (trace := tmp_path / "flat.csv").write_text("time (s),rate (Mbit/s)\n0,5\n1,5\n")
    with pytest.raises(ValueError, match=r"missing\.csv"):
        bundle.simulate(trace=[trace, tmp_path / "missing.csv"], deadline_ms=50, latency_only=True)

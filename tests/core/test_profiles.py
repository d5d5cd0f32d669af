"""Profiling on a simulated clock, whose stages take known times plus other programs' delays."""

import json
from dataclasses import replace

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.profile import Line
from keras_janus.runtime import profiler, profiles
from keras_janus.runtime.engine import Engine


@pytest.fixture
def bundle(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path))
    return BundleFolder.open(tiny_bundle)


@pytest.fixture
def machine(monkeypatch):
    """Sets the milliseconds that a stage takes, as a function of its tokens and the time."""
    clock, run = [0.0], Engine.run

    def set_up(stage_ms):
        def timed(engine, *arguments, on_stage=None, **options):
            def lap(kind, tokens):
                clock[0] += stage_ms(tokens, clock[0])
                on_stage(kind, tokens)

            return run(engine, *arguments, on_stage=on_stage and lap, **options)

        monkeypatch.setattr(Engine, "run", timed)
        monkeypatch.setattr(profiler, "now_ms", lambda: clock[0])

    return set_up


def quiet(tokens, _now=0):
    return 0.2 + 0.02 * tokens


def delayed(share, until_ms=np.inf):
    rng = np.random.default_rng(0)
    return lambda n, now: quiet(n) + (now < until_ms and rng.random() < share) * rng.uniform(2, 12)


def hopeless(tokens, _now):
    return 3.0 + 5 * (tokens % 3)


def profile_of(bundle, **options):
    return profiles.edge_engine(bundle, "litert", 1, **options)[1]


def stored(bundle):
    return profiles.read_profile(profiles.profile_path(bundle.manifest, "litert", 1))


@pytest.mark.parametrize(("share", "until_ms"), [(0, 0), (0.3, np.inf), (1, 6000)])
def test_delays_leave_the_quiet_machines_fit(bundle, machine, share, until_ms):
    machine(delayed(share, until_ms))
    profile = profile_of(bundle, strict=True)
    for kind in ("attend", "mlp"):
        line = profile.stages[kind]
        assert (line.base, line.slope, line.r2) == pytest.approx((0.2, 0.02, 1))
    assert profile.error < 0.01
    assert stored(bundle) == profile


@pytest.mark.parametrize(("ms", "jitter"), [(0.03, 0.02), (2, 0.1)], ids=["tiny model", "GPU"])
def test_flat_times_are_a_good_profile(bundle, machine, ms, jitter):
    machine(lambda tokens, _: ms + jitter * (tokens % 2))
    line = profile_of(bundle, strict=True).stages["mlp"]
    assert (line(20), line.r2) == (pytest.approx(ms, abs=jitter), None)
    assert stored(bundle)


def test_a_bad_fit_is_refused_and_leaves_the_stored_one(bundle, machine):
    machine(quiet)
    engine, good = profiles.edge_engine(bundle, "litert", 1)
    machine(hopeless)
    path = profiles.profile_path(bundle.manifest, "litert", 1)
    with pytest.raises(ValueError, match=r"too busy.*Received: 0\.\d+ for attend"):
        profiles.make_profile(path, engine, bundle.manifest)
    assert stored(bundle) == good
    path.unlink()
    with pytest.raises(ValueError, match="too busy"):
        profile_of(bundle, strict=True)


@pytest.mark.parametrize("deadline_ms", [None, 60_000])
def test_a_client_on_a_busy_machine_answers_by_an_estimate(bundle, machine, photo, deadline_ms):
    machine(hopeless)
    line = profile_of(bundle, rough=deadline_ms is None).stages["mlp"]
    assert line(30) == pytest.approx(3 * line(10))
    assert line(10) > 0
    with kj.Client(bundle.folder, deadline_ms=deadline_ms, threads=1) as client:
        assert client.classify(photo).answered_by == "edge"
    assert stored(bundle) is None


def test_a_stored_bad_fit_is_measured_again(bundle, machine):
    machine(quiet)
    good = profile_of(bundle)
    bad = replace(good, stages=good.stages | {"mlp": Line(9, 0.001, 0.007)})
    profiles.profile_path(bundle.manifest, "litert", 1).write_text(json.dumps(bad.to_json()))
    assert profile_of(bundle).stages["mlp"].slope == pytest.approx(0.02)
    assert not stored(bundle).bad_fits


def test_only_a_good_sketch_is_kept_and_a_whole_profile_replaces_it(bundle, machine):
    def slope(stage_ms, **options):
        machine(stage_ms)
        return profile_of(bundle, **options).stages["mlp"].slope

    def slower(tokens, _now):
        return 2 * quiet(tokens)

    assert slope(hopeless, rough=True) > 0.1
    assert slope(quiet, rough=True) == slope(slower, rough=True) == pytest.approx(0.02)
    assert slope(slower, rough=True, only=[None]) == pytest.approx(0.04)
    assert slope(slower) == slope(quiet, rough=True) == pytest.approx(0.04)

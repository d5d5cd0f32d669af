import asyncio
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration, with_calibration
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.cli.demo_stand_ins import ThrottlingProxy
from keras_janus.cloud.server import ServerProcess
from keras_janus.edge.strategy import Strategy
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime import profiler
from keras_janus.runtime.profiles import edge_engine
from tests.planning.support import profile
from tests.server.support import altered_bundle


@pytest.fixture(scope="module")
def logits_at(tiny_model, photo):
    return lambda alpha: np.asarray(kj.prune(tiny_model, alpha)(tiny_model.preprocess(photo)))[0]


def test_alone_it_takes_any_kind_of_image(tiny_bundle, photo, logits_at):
    with kj.Client(tiny_bundle) as client:
        for image in (photo, str(photo), photo.read_bytes(), np.asarray(Image.open(photo))):
            result = client.classify(image)
            np.testing.assert_allclose(result.logits, logits_at(0), atol=1e-4)
    assert result.label == f"class_{logits_at(0).argmax()}" == result.top()[0]["label"]
    assert (result.answered_by, result.plan.point, result.late) == ("edge", 5, False)


def test_alone_the_deadline_picks_the_plan(tiny_bundle, photo):
    with kj.Client(tiny_bundle, deadline_ms=60_000) as client:
        easy, impossible = client.classify(photo), client.classify(photo, deadline_ms=1e-3)
    assert not easy.plan.schedule.prunes
    assert (easy.late, impossible.late) == (False, True)


@pytest.mark.parametrize("point", range(5))
def test_a_forced_split_equals_keras(tiny_bundle, server, photo, logits_at, point):
    with kj.Client(tiny_bundle, server.url, point=point, alpha=0.9, codec="float32") as client:
        result = client.classify(photo)
    assert (result.answered_by, result.plan.point) == ("cloud", point)
    assert {"preprocess", "encode", "network", "cloud"} <= result.stages_ms.keys()
    np.testing.assert_allclose(result.logits, logits_at(0.9), atol=1e-4)


def test_threads_get_their_own_answers(tiny_model, tiny_bundle, server, photos):
    paths = sorted(photos.iterdir()) * 4
    client = kj.Client(tiny_bundle, server.url, point=2, codec="float32")
    with client, ThreadPoolExecutor(8) as pool:
        logits = [result.logits for result in pool.map(client.classify, paths)]
    np.testing.assert_allclose(logits, tiny_model(tiny_model.preprocess(paths)), atol=1e-4)


def test_the_connection_is_kept_alive(tiny_bundle, server, photo, monkeypatch):
    opened, connect = [], socket.create_connection
    monkeypatch.setattr("keras_janus.edge.planner._PROBE_INTERVAL_MS", 1e9)  # Only frames.
    monkeypatch.setattr(socket, "create_connection", lambda *a: opened.append(a) or connect(*a))
    with kj.Client(tiny_bundle, server.url, point=1) as client:
        assert all(client.classify(photo).answered_by == "cloud" for _ in range(5))
    assert len(opened) == 1


AFTER_MAIN = """
import sys, threading, keras_janus as kj
client = kj.Client(sys.argv[1], sys.argv[2], point=1)
def camera():
    threading.main_thread().join()
    print(client.classify(sys.argv[3]).answered_by)
threading.Thread(target=camera).start()
"""


def test_a_thread_that_outlives_the_main_one(tiny_bundle, server, photo):
    command = [sys.executable, "-c", AFTER_MAIN, tiny_bundle, server.url, photo]
    assert subprocess.check_output(command, text=True).strip() == "cloud"


def test_closing_answers_the_frame_in_flight(tiny_bundle, photo, logits_at):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as pool:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        client = kj.Client(tiny_bundle, url, point=2)
        silent.accept()[0].close()  # The opening probe's.
        frame = pool.submit(client.classify, photo)
        with silent.accept()[0]:
            client.close()
            np.testing.assert_allclose(frame.result().logits, logits_at(0), atol=1e-4)


def test_a_refused_connection_is_logged_once(tiny_bundle, photo, logits_at, caplog):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with kj.Client(tiny_bundle, url, point=2, alpha=0.9) as client:
            results = [client.classify(photo) for _ in range(5)]
    assert all(result.answered_by == "edge" and result.fallback for result in results)
    np.testing.assert_allclose(results[-1].logits, logits_at(0.9), atol=1e-4)
    assert caplog.text.count("No answer from") == 1


def test_a_wrong_token_is_raised(tiny_bundle, photo):
    with ServerProcess(tiny_bundle, "--engine", "litert", KERAS_JANUS_TOKEN="right") as guarded:
        for token in (None, "wrong"):
            with pytest.raises(ValueError, match="token"):
                kj.Client(tiny_bundle, guarded.url, token=token)
        with kj.Client(tiny_bundle, guarded.url, token="right", point=1) as client:
            assert client.classify(photo).answered_by == "cloud"


def test_another_model_is_raised(tiny_bundle, server, tmp_path):
    other = altered_bundle(tiny_bundle, tmp_path / "other", model_hash="0" * 64)
    with pytest.raises(ValueError, match="another model"):
        kj.Client(other, server.url)


@pytest.mark.parametrize(
    "arguments",
    [
        {"deadline_ms": 0},
        {"deadline_ms": float("nan")},
        {"policy": "best"},
        {"fallback": "never"},
        {"point": 6},
        {"alpha": 9},
        {"min_agreement": 95},
        {"codec": "gzip"},
        {"threads": 0},
        {"threads": 10**9},
        {"cost": 0},
        {"cost": 1e-6},
        {"cost": 0.5, "alpha": 0.1},
        {"offload": "always"},
        {"offload": "unsure", "policy": "janus"},
        {"runtime": "torch"},
        {"server": "localhost:8000"},
        {"point": 0, "allow_images": False},
    ],
)
def test_bad_arguments(tiny_bundle, arguments):
    with pytest.raises(ValueError, match="Received"):
        kj.Client(tiny_bundle, **arguments)


@pytest.mark.parametrize("cost", [1, np.float32(0.75), 0.33])
def test_a_cost_gives_the_pruned_models_answer(tiny_model, tiny_bundle, photo, cost):
    with kj.Client(tiny_bundle, cost=cost) as client:
        result = client.classify(photo)
    expected = kj.prune(tiny_model, cost=cost)(tiny_model.preprocess(photo))[0]
    np.testing.assert_allclose(result.logits, expected, atol=1e-4)
    assert cost - 0.06 < result.plan.cost <= cost
    assert result.expected_agreement == (1 if cost == 1 else None)


def by_tokens(*args, **kwargs):
    """Plans as if time went with tokens. So tiny a model is in truth no faster when pruned."""
    return edge_engine(*args, **kwargs)[0], profile(0.1)


def test_a_deadline_that_forces_an_unmeasured_level_is_said_once(tiny_bundle, photo, caplog):
    with kj.Client(tiny_bundle, load_engine=by_tokens) as client:
        client.classify(photo, deadline_ms=60_000)
        assert not caplog.text
        assert all(client.classify(photo, deadline_ms=1e-3).plan.cost < 1 for _ in range(3))
    assert caplog.text.count("has not been measured") == caplog.text.count("distill") == 1


def test_a_frame_with_its_own_deadline_does_not_profile(tiny_bundle, photo, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path))
    with kj.Client(tiny_bundle) as client:
        monkeypatch.delattr(profiler, "_Timer")
        assert client.classify(photo, deadline_ms=1e-3).late


def test_closing_frees_the_engine(tiny_bundle, server, photo):
    client = kj.Client(tiny_bundle, server.url, point=2)
    client.classify(photo)
    stages = weakref.ref(client._device.engine.models[None][0])
    gc.disable()
    try:
        client.close()
        assert stages() is None
    finally:
        gc.enable()
    with pytest.raises(ValueError, match="closed"):
        client.classify(photo)


def test_classify_async(tiny_model, tiny_bundle, photos):
    paths = sorted(photos.iterdir())

    async def classify_all(client):
        return await asyncio.gather(*map(client.classify_async, paths))

    with kj.Client(tiny_bundle) as client:
        logits = [result.logits for result in asyncio.run(classify_all(client))]
    np.testing.assert_allclose(logits, tiny_model(tiny_model.preprocess(paths)), atol=1e-4)


FORKING = """
import json, multiprocessing, sys, keras_janus as kj
client = kj.Client(sys.argv[1], sys.argv[2], point=2, codec="float32", threads=2)
def answer(path):
    result = client.classify(path)
    return result.answered_by, result.logits.tolist()
paths = sys.argv[3:]
before = answer(paths[0])
with multiprocessing.get_context("fork").Pool(3) as pool:
    print(json.dumps([before, *pool.map(answer, paths[1:-1], 1), answer(paths[-1])]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork")
def test_forked_children_get_their_own_answers(tiny_model, tiny_bundle, server, photos):
    paths = sorted(photos.iterdir()) * 3
    command = [sys.executable, "-c", FORKING, tiny_bundle, server.url, *paths]
    sides, logits = zip(*json.loads(subprocess.check_output(command, timeout=120)), strict=True)
    assert set(sides) == {"cloud"}
    np.testing.assert_allclose(logits, tiny_model(tiny_model.preprocess(paths)), atol=1e-4)


def test_a_reply_does_not_wait_for_the_engines_turn(tiny_bundle, server, photo):
    with (
        ThrottlingProxy(server.port, Trace.steady(100, 400)) as proxy,
        kj.Client(tiny_bundle, proxy.url, point=0) as client,
        ThreadPoolExecutor(1) as pool,
        next(
            iter(client._device.engine._turns.values())
        ),  # As a long frame of another thread's would hold it.
    ):
        result = pool.submit(client.classify, photo, deadline_ms=300).result(timeout=30)
    assert result.answered_by == "cloud"
    assert "fallback" in result.stages_ms


def test_numpy_numbers_give_a_plain_plan(tiny_bundle, server, photo):
    with kj.Client(tiny_bundle, server.url, point=np.int64(2), alpha=np.float32(0.5)) as client:
        plan = client.classify(photo, deadline_ms=np.float32(60_000)).plan
    assert json.dumps([plan.point, plan.alpha]) == "[2, 0.5]"


def test_a_frame_during_a_reload_has_one_model_and_its_plans(
    tiny_bundle, photo, tmp_path, monkeypatch
):
    bundle = BundleFolder.open(shutil.copytree(tiny_bundle, tmp_path / "bundle"))
    during, of, calibration = [], Strategy.of, read_calibration(bundle)

    def with_a_frame(*arguments):  # As from a thread that was decoding when the reload began.
        during.append(device.answer(DecodedImage(photo, bundle.manifest), 0.0, 1e-3))
        return of(*arguments)

    with kj.Client(bundle.folder, deadline_ms=1e-3, load_engine=by_tokens) as client:
        device, before = client._device, client.classify(photo)
        monkeypatch.setattr(Strategy, "of", with_a_frame)
        with updating(bundle) as (writer, manifest):
            unpruned = replace(calibration, levels=calibration.levels[:1])
            writer.commit(with_calibration(writer, manifest, unpruned))
        after = client.classify(photo)
    assert before.model != after.model
    assert [(x.model, x.plan) for x in during] == [(before.model, before.plan)]

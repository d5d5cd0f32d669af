import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import Bundle, commit
from keras_janus.demo.stand_ins import ServerProcess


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
    other = shutil.copytree(tiny_bundle, tmp_path / "other")
    commit(other, replace(Bundle.open(other).manifest, model_hash="0" * 64))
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
        {"server": "localhost:8000"},
        {"point": 0, "allow_images": False},
    ],
)
def test_bad_arguments(tiny_bundle, arguments):
    with pytest.raises(ValueError, match="Received"):
        kj.Client(tiny_bundle, **arguments)

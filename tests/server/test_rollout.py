"""Several bundles, reloading them, and devices of the first release."""

import json
import logging
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.catalog import Catalog
from keras_janus.cloud.server import ServerProcess
from keras_janus.cloud.settings import Settings
from tests.server.support import (
    INFER,
    LENGTH,
    RELEASED,
    Caller,
    altered_bundle,
    eventually,
    message,
    metric,
    tensors,
)

STORED = dict(np.load(RELEASED / "expected.npz"))
OLD = BundleFolder.open(RELEASED / "bundle").manifest
OLD_REQUEST = message(STORED["packet 1 float32"].tobytes())


def assert_old(reply):
    np.testing.assert_allclose(reply.logits, STORED["logits"], atol=1e-4)


def test_the_first_releases_packets_are_answered_as_it_reads_them(url):
    cloud = keras.saving.load_model(RELEASED / "cloud.keras")
    whole = keras.saving.load_model(BundleFolder.open(RELEASED / "bundle").file("cloud"))
    edge = keras.saving.load_model(RELEASED / "edge.keras")
    sizes = np.asarray(edge(whole.preprocess(STORED["picture"]))["sizes"])
    names = [key.removeprefix("packet ") for key in STORED if key.startswith("packet ")]
    assert len(names) == 11
    for name in (name for name in names if "pca" not in name):
        packet, values = STORED[f"packet {name}"].tobytes(), STORED[f"values {name}"][None]
        reply = Caller(url).post(*message(packet, binary_data_output=True, timeout=60_000_000))
        length = int(reply.headers[LENGTH])
        assert {"server_ms", "compute_ms", "queue_ms"} <= {
            *json.loads(reply.body[:length])["parameters"]
        }
        expected = whole(values) if name[0] == "0" else cloud({"tokens": values, "sizes": sizes})
        tolerance = 0.02 if "jpeg" in name else 1e-4  # JPEG decoders may differ by a level or two.
        np.testing.assert_allclose(
            np.frombuffer(reply.body[length:], "<f4"), expected[0], atol=tolerance
        )


def test_a_device_is_told_of_its_own_model_or_else_the_first(url, packets):
    caller, first = Caller(url), packets.manifest.model_hash
    cases = {"": first, "f" * 64: first, OLD.model_hash: OLD.model_hash}
    fingerprints = set()
    for asked, told in cases.items():
        query = f"?model_hash={asked}" if asked else ""
        info = caller.get(f"/janus/v1/info{query}").json
        assert (info["name"], info["model_hash"], info["profile"]["version"]) == ("vit", told, 1)
        assert {"jpeg90", "quant"} <= {*info["codecs"]}
        probed = caller.post(b"", {}, f"/janus/v1/probe{query}").json
        assert probed["fingerprint"] == info["fingerprint"]
        fingerprints.add(info["fingerprint"])
    assert len(fingerprints) == 2


def test_a_plain_client_chooses_by_version_or_hash(url, good):
    caller, pixels = Caller(url), STORED["picture"][None]
    assert caller.post(*tensors(pixels=pixels)).json["model_version"] == "1"
    routes = [f"/v2/models/vit/versions/{v}/infer" for v in ("2", OLD.model_hash[:8].upper())]
    for route in (*routes, f"{INFER}?model_hash={OLD.model_hash}"):
        reply = caller.post(*tensors(pixels=pixels), route)
        assert reply.json["model_version"] == "2"
        assert_old(reply)
        assert caller.post(*good, route).status == 409
    assert_old(caller.post(*tensors({"model_hash": OLD.model_hash}, pixels=pixels)))
    for asked in ("f" * 64, OLD.model_hash[:7], ""):
        reply = caller.post(*tensors(pixels=pixels), f"{INFER}?model_hash={asked}")
        assert (reply.status, OLD.model_hash[:16] in reply.json["error"]) == (409, True)


def test_a_reload_finishes_what_the_former_model_holds(
    gated, tiny_bundle, tmp_path, good, assert_right
):
    server = gated(shutil.copytree(tiny_bundle, tmp_path / "served"))
    in_hand = [server.occupy(good), server.enqueue(good)]
    former = weakref.ref(server.catalog.models[0].engines)
    shutil.copytree(RELEASED / "bundle", tmp_path / "served", dirs_exist_ok=True)
    server.catalog.reload()
    in_hand.append(server.enqueue(OLD_REQUEST))
    server.engine.gate.set()
    assert_right(in_hand[0].reply())
    assert_right(in_hand[1].reply())
    assert_old(in_hand[2].reply())
    assert Caller(server.url).post(*good).status == 409
    eventually(lambda: former() is None)


def test_a_model_that_moves_to_another_folder_is_not_loaded_again(tiny_bundle, tmp_path):
    links, targets = [tmp_path / "old", tmp_path / "new"], [RELEASED / "bundle", tiny_bundle]
    for link, target in zip(links, targets, strict=True):
        link.symlink_to(target)
    catalog = Catalog(links, Settings(engine="litert", threads=1))
    before = [model.engines for model in catalog.models]
    for link, target in zip(links, reversed(targets), strict=True):
        link.unlink()
        link.symlink_to(target)
    catalog.reload()
    assert [model.engines for model in catalog.models] == before[::-1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / OLD.files["edge"].name).write_bytes(b"half"), "its hash"),
        (lambda folder: (folder / OLD.files["edge"].name).unlink(), "is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "damaged"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_damaged_bundle_leaves_the_former_one(
    gated, tiny_bundle, tmp_path, good, assert_right, damage, cause
):
    served = shutil.copytree(tiny_bundle, tmp_path / "served")
    server = gated(served)
    shutil.copytree(RELEASED / "bundle", served, dirs_exist_ok=True)
    damage(served)
    ((level, line),) = server.catalog.reload()
    assert (level, cause in line, line.count(str(served))) == (logging.WARNING, True, 2), line
    assert_right(Caller(server.url).post(*good))


def test_sighup_under_load_drops_no_request(tiny_bundle, tmp_path, good, assert_right):
    first = shutil.copytree(tiny_bundle, tmp_path / "first")
    second = shutil.copytree(tiny_bundle, tmp_path / "second\x1b[2J")
    stop = threading.Event()

    def device():
        caller, frames = Caller(server.url), 0
        while not stop.wait(0.01):
            assert_right(caller.post(*good))
            frames += 1
        return frames

    def reload(outcome, count):
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: metric(server.url, "janus_reloads_total", outcome=outcome) == count)

    with ServerProcess(first, str(second), "--engine", "litert", "--threads", "1") as server:
        with ThreadPoolExecutor(4) as pool:
            devices = [pool.submit(device) for _ in range(4)]
            try:
                assert Caller(server.url).post(*OLD_REQUEST).status == 409
                shutil.copytree(RELEASED / "bundle", second, dirs_exist_ok=True)
                reload("done", 1)
                assert_old(Caller(server.url).post(*OLD_REQUEST))
                altered_bundle(tiny_bundle, first, labels=tuple("abcdefg"))
                reload("done", 2)
                for file in second.iterdir():  # In place, as `cp` starts on each.
                    file.write_bytes(b"")
                reload("failed", 1)
                assert_old(Caller(server.url).post(*message(STORED["packet 1 lzw"].tobytes())))
                assert (
                    Caller(server.url).post(*message(STORED["packet 1 quant"].tobytes())).status
                    == 200
                )
            finally:
                stop.set()
        answered = sum(running.result() for running in devices)
        assert metric(server.url, "janus_frames_total") == answered + 3 > 3
        assert metric(server.url, "janus_frames_total", model_hash=OLD.model_hash[:16]) == 3
        eventually(lambda: "stays model" in "".join(server.log.copy()))
    assert "\x1b" not in "".join(server.log)

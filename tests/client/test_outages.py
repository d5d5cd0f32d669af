import signal
import time

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.demo_stand_ins import ThrottlingProxy, slowed_client
from keras_janus.cloud.server import ServerProcess
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime.engine import NamedStages
from keras_janus.runtime.profiles import edge_engine


def slowed_to(unpruned_ms, folder, url, **arguments):
    bundle = BundleFolder.open(folder)
    times = edge_engine(bundle)[1].cumulative_ms(bundle.manifest.schedule, bundle.manifest.geometry)
    return slowed_client(folder, url, slowdown=unpruned_ms / times[-1], **arguments)


def until(side, client, photo):
    """Classifies until `side` answers. Every frame on the way must get an answer too."""
    for _ in range(200):
        result = client.classify(photo)
        assert np.isfinite(result.logits).all()
        if result.answered_by == side:
            return result
        time.sleep(0.02)
    raise AssertionError(f"The {side} never answered")


@pytest.mark.parametrize(
    "connect",
    [
        lambda *where: kj.Client(*where, deadline_ms=200, point=2),
        lambda *where: kj.Client(*where, deadline_ms=200, point=0, fallback="on_failure"),
        lambda *where: slowed_to(120, *where, deadline_ms=60),
        lambda *where: slowed_to(120, *where, deadline_ms=60, policy="janus"),
    ],
    ids=["fast, racing", "fast, on failure", "slowed", "slowed, the paper's rule"],
)
def test_no_frame_is_lost_when_the_server_stalls_dies_and_returns(tiny_bundle, photo, connect):
    with (
        ServerProcess(tiny_bundle, "--engine", "litert") as first,
        connect(tiny_bundle, first.url) as client,
    ):
        until("cloud", client, photo)
        first.process.send_signal(signal.SIGSTOP)
        assert [client.classify(photo).answered_by for _ in range(2)] == ["edge"] * 2
        first.process.send_signal(signal.SIGCONT)
        until("cloud", client, photo)
        first.process.kill()
        first.process.wait()
        assert [client.classify(photo).answered_by for _ in range(2)] == ["edge"] * 2
        with ServerProcess(tiny_bundle, "--engine", "litert", port=first.port):
            until("cloud", client, photo)


def test_the_fallback_goes_on_from_the_cut(tiny_model, tiny_bundle, server, photo, monkeypatch):
    blocks, attend = [], NamedStages.attend
    with (
        ThrottlingProxy(server.port, Trace.steady(100, 2)) as proxy,
        kj.Client(tiny_bundle, proxy.url, point=2, alpha=0.9, deadline_ms=300) as client,
    ):
        until("cloud", client, photo)
        proxy.play(Trace.steady(0, 2))
        monkeypatch.setattr(NamedStages, "attend", lambda *x: blocks.append(x[2]) or attend(*x))
        result = client.classify(photo)
    assert blocks == [1, 2, 3, 4]  # Starting again would give the same answer.
    expected = kj.prune(tiny_model, 0.9)(tiny_model.preprocess(photo))[0]
    assert result.answered_by == "edge"
    assert result.bytes_sent > 0
    np.testing.assert_allclose(result.logits, expected, atol=1e-4)


def test_without_images_only_tokens_are_sent(tiny_bundle, server, photo):
    with slowed_to(120, tiny_bundle, server.url, deadline_ms=100, allow_images=False) as client:
        assert until("cloud", client, photo).plan.point > 0

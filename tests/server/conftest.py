import contextlib

import numpy as np
import pytest
import tritonclient.http as triton

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Cut
from keras_janus.runtime.packet import Packets
from tests.server.support import RELEASED, gated_server, message


@pytest.fixture(scope="package")
def url(tiny_bundle):
    """A server of `tiny_bundle`, with the released bundle as its second version."""
    flags = "--engine", "litert", "--threads", "2", "--workers", "2"
    with ServerProcess(tiny_bundle, str(RELEASED / "bundle"), *flags) as server:
        yield server.url


@pytest.fixture
def triton_client(url):
    with triton.InferenceServerClient(url.removeprefix("http://")) as opened:
        yield opened


@pytest.fixture
def gated(tiny_bundle):
    with contextlib.ExitStack() as stack:
        yield lambda *folders, **settings: stack.enter_context(
            gated_server(*(folders or [tiny_bundle]), **settings)
        )


@pytest.fixture(scope="package")
def packets(tiny_bundle):
    return Packets(BundleFolder.open(tiny_bundle).manifest)


@pytest.fixture(scope="package")
def cut_frames(tiny_model, packets, photos):
    """Lossless packets cut from Keras's edge half, each with the uncut Keras model's logits."""
    schedule = kj.Schedule(merge=[4, 3, 2, 0])
    images = tiny_model.preprocess(sorted(photos.iterdir()))
    logits = np.asarray(kj.prune(tiny_model, schedule=schedule)(images))
    frames = {}
    for point in (1, 2):
        cut = kj.split(tiny_model, point, schedule=schedule)[0](images)
        states = zip(np.asarray(cut["tokens"]), np.asarray(cut["sizes"]), strict=True)
        plan = Cut(point, schedule, "float32")
        written = [packets.write(plan, None, Activations(point, *state)) for state in states]
        frames[point] = list(zip(written, logits, strict=True))
    return frames


@pytest.fixture(scope="package")
def packet(cut_frames):
    return cut_frames[2][0][0]


@pytest.fixture(scope="package")
def good(packet):
    return message(packet)


@pytest.fixture(scope="package")
def assert_right(cut_frames):
    """Checks a reply to `good`."""
    return lambda reply: np.testing.assert_allclose(reply.logits, cut_frames[2][0][1], atol=1e-4)


@pytest.fixture(scope="package")
def photo_logits(tiny_model, photo):
    return np.asarray(tiny_model(tiny_model.preprocess([photo])))

"""A stand-in for the model, so that a test can see which pixels a stream gave it."""

import os
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest, StoredFile
from keras_janus.core.network import Network, Origin
from keras_janus.core.schedule import Schedule
from keras_janus.edge.result import Result
from keras_janus.edge.streams import Stream, StreamOptions
from keras_janus.media.preprocessing import Preprocessing, check_regions
from keras_janus.teaching.heads import Heads


def watched(source, read=np.mean, *, shape=(32, 48, 3), kind="softmax", resize=None, **options):
    """A stream whose logits are `read(pixels)`."""
    preprocessing = Preprocessing(shape[-3:-1], resize)
    model = Network(None, Origin.EXPORTED, shape, preprocessing, None, Schedule((0,), (0,)), None)
    manifest = Manifest("", {}, (model,), None, 1, None, {"edge": StoredFile("", "")}, kind)

    def answer(shot, _):
        logits = np.atleast_1d(read(shot.pixels(model))).astype(np.float64)
        return Result(logits, None, "cloud", 50.0, bytes_sent=100, output_kind=kind, cost=1.0)

    heads = Heads(BundleFolder(Path("absent"), manifest), {})
    regions = check_regions(options.pop("regions", None))
    return Stream(answer, lambda: heads, source, StreamOptions(regions, **options)).results()


def slowly(read, seconds):
    def slow(pixels):
        time.sleep(seconds)
        return read(pixels)

    return slow


def values(results):
    return [int(result.logits[0]) for result in results]


def eventually(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def released():
    return not any(thread.name == "keras-janus-source" for thread in threading.enumerate())


def piped(data):
    reading, writing = os.pipe()

    def send():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(data)

    threading.Thread(target=send, daemon=True).start()
    return os.fdopen(reading, "rb")


@contextmanager
def serving(handler, certificate=None):
    """The URL of a server on loopback, with TLS if it has a certificate and its key."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # Clients hang up in the middle of a reply.
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def until(stream, done):
    """The results up to the first for which `done` holds."""
    results = [next(stream)]
    while not done(results[-1]):
        assert len(results) < 1000
        results.append(next(stream))
    return results

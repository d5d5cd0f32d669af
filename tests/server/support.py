"""Talking to a server with none of the client's code, and a server whose engine a test controls."""

import contextlib
import http.client
import json
import shutil
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import writing
from keras_janus.cloud import limits, server
from keras_janus.cloud.catalog import Catalog
from keras_janus.cloud.service import Service
from keras_janus.cloud.settings import Settings
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import WorkerPool

# What the first release stored: a bundle of another model than `tiny_bundle`'s, and its packets.
RELEASED = Path(__file__).parents[1] / "data" / "formats" / "v1"
INFER = "/v2/models/vit/infer"
LENGTH = "Inference-Header-Content-Length"
PATIENCE_SECONDS = 60  # Only a failing test waits this long.


def eventually(condition, seconds=PATIENCE_SECONDS):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "The condition never held"
        time.sleep(0.01)
    return value


def message(data, name="packet", **parameters):
    """The body and headers of a binary request, written from the protocol's description."""
    tensor = struct.pack("<I", len(data)) + data
    entry = {"name": name, "datatype": "BYTES", "shape": [1]}
    entry["parameters"] = {"binary_data_size": len(tensor)}
    text = json.dumps({"inputs": [entry], "parameters": parameters}).encode()
    return text + tensor, {LENGTH: str(len(text))}


def tensors(parameters=None, outputs=None, **arrays):
    """The body and headers of a plain JSON request."""
    datatypes = {"float32": "FP32", "float16": "FP16", "uint8": "UINT8"}
    inputs = [
        {"name": n, "datatype": datatypes[x.dtype.name], "shape": x.shape, "data": x.tolist()}
        for n, x in arrays.items()
    ]
    return json.dumps({"inputs": inputs, "parameters": parameters, "outputs": outputs}), {}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def logits(self):
        assert self.status == 200, self.body
        return np.array(self.json["outputs"][0]["data"])


class Caller(http.client.HTTPConnection):
    """One connection. A request may be sent now and its reply read later."""

    def __init__(self, url):
        super().__init__(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)

    def start(self, body, headers, route=INFER):
        self.request("POST", route, body, headers)
        return self

    def reply(self):
        response = self.getresponse()
        return Reply(response.status, response.headers, response.read())

    def post(self, body, headers, route=INFER):
        return self.start(body, headers, route).reply()

    def get(self, route, headers=None):
        self.request("GET", route, headers=headers or {})
        return self.reply()

    def __del__(self):
        self.close()


def raw_socket(url, first_bytes=b""):
    parts = urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port), PATIENCE_SECONDS)
    connection.sendall(first_bytes)
    return connection


def head(length, headers=None):
    """A request up to its body."""
    fields = {"Host": "localhost", "Content-Length": length, **(headers or {})}
    lines = [f"POST {INFER} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
    return "\r\n".join(lines).encode()


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def samples(url, headers=None):
    reply = Caller(url).get("/metrics", headers)
    assert reply.status == 200, reply.body
    return [
        s for family in text_string_to_metric_families(reply.body.decode()) for s in family.samples
    ]


def metric(url, name, **labels):
    return sum(
        s.value for s in samples(url) if s.name == name and labels.items() <= s.labels.items()
    )


class GatedEngine(Engine):
    """The real engine behind a gate. `batches` has the size of each batch that reached the gate."""

    def __init__(self, engine):
        self._engine, self.name = engine, engine.name
        self.gate, self.batches, self.failure = threading.Event(), [], None
        self.gate.set()

    def finish(self, states, schedule):
        self.batches.append(len(states))
        assert self.gate.wait(PATIENCE_SECONDS)
        if self.failure:
            raise self.failure
        return self._engine.finish(states, schedule)


@dataclass
class GatedServer:
    url: str
    engine: GatedEngine
    service: Service
    catalog: Catalog

    def occupy(self, request):
        """Shuts the gate, and returns once a worker is held at it with `request`."""
        self.engine.gate.clear()
        before = len(self.engine.batches)
        caller = Caller(self.url).start(*request)
        eventually(lambda: len(self.engine.batches) > before)
        return caller

    def enqueue(self, request):
        """Returns once `request` waits behind the shut gate."""
        before = set(self.service._waiting)
        caller = Caller(self.url).start(*request)
        eventually(lambda: set(self.service._waiting) - before)
        return caller


@contextlib.contextmanager
def gated_server(*folders, max_batch=1, workers=1, token=None, **settings):
    """The real HTTP server, on a thread of this process. The first bundle's engine is gated."""
    settings = Settings(engine="litert", threads=1, max_batch=max_batch, **settings)
    routes = server.Routes(folders, settings, token)
    engines = routes.catalog.models[0].engines
    engine = GatedEngine(engines.pool.engines[0])
    engines.pool, engines.workers, engines.batches = WorkerPool(*[engine] * workers), workers, True
    del engines  # A reload must be able to free them.
    with limits.bind("127.0.0.1", 0) as listener:
        running = server.http_server(routes.app, listener, settings)
        listener.listen()
        scheme = "https" if settings.tls_cert else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield GatedServer(url, engine, routes.service, routes.catalog)
        finally:
            engine.gate.set()
            running.should_exit = True
            thread.join()


def altered_bundle(source, folder, **changes):
    """A copy of a bundle, with these fields of its manifest changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    with writing(folder) as writer:
        writer.commit(replace(BundleFolder.open(source).manifest, **changes))
    return folder


def from_cloud(client, image):
    """The first result that the server gives. On a busy machine the edge may answer before it."""
    return eventually(lambda: (r := client.classify(image)).answered_by == "cloud" and r)


def certificate(folder, passphrase=None):
    """The paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    chain, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    secret = ["-passout", f"pass:{passphrase}"] if passphrase else ["-nodes"]
    rest = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", chain, "-keyout", key, *secret]
    subprocess.run([*command.split(), *rest], check=True, capture_output=True)
    return chain, key

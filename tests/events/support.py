"""Receivers on loopback, and a stand-in for the model whose answers a test writes as letters."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from getpass import getuser
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import Lessons
from keras_janus.bundle.manifest import Manifest, StoredFile
from keras_janus.core.network import Network, Origin
from keras_janus.core.schedule import Schedule
from keras_janus.edge.result import Result
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.teaching.heads import Heads
from tests.streams.support import eventually, serving

LABELS = (".", "a", "b", "c")


def heads_of(labels=LABELS, kind="softmax", size=8, resize=None, lessons=()):
    recipe = Preprocessing((size, size), resize)
    model = Network(
        None, Origin.EXPORTED, (size, size, 3), recipe, None, Schedule((0,), (0,)), None
    )
    files = {"edge": StoredFile("", "")}
    manifest = Manifest("", {}, (model,), labels, len(labels), None, files, kind)
    heads = Heads(BundleFolder(Path("absent"), manifest), {})
    heads.lessons = Lessons(lessons=tuple(lessons))
    return heads


def result_of(letters, heads, **more):
    """Each letter's class has the logit 2, and the others -2. A capital makes it unknown."""
    labels, kind = heads.manifest.labels, heads.manifest.output_kind
    logits = np.array([2.0 if label in letters.lower() else -2.0 for label in labels])
    fields = {"output_kind": kind, "model": heads.model_id, "unknown": letters.isupper(), **more}
    return Result(logits, None, "edge", 1.0, _labels=labels, **fields)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def webhook(status=lambda record: 200):
    """Its URL, and each request as its status, its headers and its JSON."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            record = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((code := status(record), self.headers, record))
            self.send_response(code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url, requests


class Mosquitto:
    """It keeps its sessions through a restart."""

    def __init__(self, folder, *settings):
        if not shutil.which("mosquitto"):
            pytest.skip("needs Mosquitto, an MQTT broker, on PATH (conda-forge has it)")
        self.port, self._settings = free_port(), folder / "mosquitto.conf"
        self.url, self._log = f"mqtt://127.0.0.1:{self.port}", folder / "mosquitto.log"
        lines = [f"user {getuser()}", "persistence true", f"persistence_location {folder}/"]
        lines += ["max_queued_messages 10000"]  # For a subscriber that comes back late.
        lines += [f"listener {self.port} 127.0.0.1", *(settings or ["allow_anonymous true"])]
        self._settings.write_text("\n".join([*lines, ""]))

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(["mosquitto", "-c", self._settings], stderr=log)
        eventually(lambda: " running" in self._log.read_text())
        return self

    def stop(self, *_):
        self._process.terminate()
        self._process.wait()

    __enter__, __exit__ = start, stop


@contextmanager
def subscribed(port, prepare=lambda client: None):
    """Each message so far, as its topic, its text and its QoS. The session outlives an outage."""
    from paho.mqtt.client import CallbackAPIVersion, Client

    messages, ready = [], threading.Event()
    client = Client(CallbackAPIVersion.VERSION2, f"test-{free_port()}", clean_session=False)
    client.on_connect = lambda *_: ready.is_set() or client.subscribe("#", qos=2)
    client.on_subscribe = lambda *_: ready.set()
    client.on_message = lambda *x: messages.append((x[2].topic, x[2].payload.decode(), x[2].qos))
    client.reconnect_delay_set(1, 1)
    prepare(client)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        eventually(ready.is_set)
        yield messages
    finally:
        client.disconnect()


def retained(port):
    """What a new subscriber is given, by topic. Its own message comes after all of those."""
    from paho.mqtt.publish import single

    with subscribed(port) as messages:
        single("end", "", hostname="127.0.0.1", port=port)
        eventually(lambda: texts(messages, "end"))
    return {topic: text for topic, text, _ in messages}


def texts(messages, topic):
    return [text for name, text, _ in list(messages) if name == topic]


def scraped(port):
    """The device's samples, by the end of their name and their labels' values."""
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (x.name.removeprefix("janus_device_"), *(x.labels[k] for k in sorted(x.labels))): x.value
        for family in families
        for x in family.samples
        if x.name.startswith("janus_device_") and not x.name.endswith("_created")
    }

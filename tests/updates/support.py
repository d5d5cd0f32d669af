"""Released bundles as old and new models, and a static web server that can misbehave."""

import hashlib
import json
import shutil
import sqlite3
import ssl
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import keras_janus as kj

FORMATS = Path(__file__).parents[1] / "data" / "formats"
OLD, NEW, THIRD = (FORMATS / name / "bundle" for name in ("v1", "v2", "trained-7d42461"))
NOT_FETCHED = ("pictures-", "head-", "basis-")
COLOURS = {"red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250), "white": (250, 250, 250)}


def picture(colour, shade=0):
    return np.full((32, 32, 3), COLOURS[colour], np.uint8) + np.uint8(shade)


def assert_answers_as(device, released):
    """By the logits that Keras gave when that bundle was released."""
    stored = np.load(released.parent / "expected.npz")
    with kj.Client(device, runtime="litert", threads=1) as client:
        logits = client.classify(stored["picture"]).logits
    np.testing.assert_allclose(logits, stored.get("logits", stored.get("logits 1")), atol=1e-4)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def device_files(*folders):
    names = {x["name"] for folder in folders for x in manifest_of(folder)["files"].values()}
    return {
        name for name in names if not name.endswith(".keras") and not name.startswith(NOT_FETCHED)
    }


def file_of(folder, role):
    return folder / manifest_of(folder)["files"][role]["name"]


def contents(folder, cache=False):
    """Every file in it or below it, but the locks and, unless it is asked for, the cache."""
    paths = (x for x in folder.rglob("*") if x.is_file() and x.suffix != ".lock")
    paths = (x for x in paths if cache or x.parent.name != "lessons-cache")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def stored_pictures(folder):
    with closing(sqlite3.connect(Path(folder, "lessons.sqlite"))) as database:
        return [data for (data,) in database.execute("SELECT data FROM blobs")]


def edited(source, folder, change):
    """A copy of a bundle whose manifest `change` has edited, under a right checksum."""
    data = manifest_of(shutil.copytree(source, folder, dirs_exist_ok=True) if source else folder)
    del data["checksum"]
    change(data)
    data["checksum"] = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(data))
    return folder


def with_file(source, folder, role, suffix, content):
    digest = hashlib.sha256(content).hexdigest()
    entry = {"name": f"{role}-{digest[:12]}{suffix}", "sha256": digest}
    edited(source, folder, lambda data: data["files"].update({role: entry}))
    (folder / entry["name"]).write_bytes(content)
    return folder


LESSON_FILES = ("published.json", "lessons.sqlite")


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.asked.append(self)
        if self.name in LESSON_FILES and not Path(self.translate_path(self.path)).exists():
            self.server.asked.pop()  # Every update looks for these.
            return self.reply(status=404)
        if not self.server.instead(self):
            super().do_GET()

    do_POST = do_GET

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def drip(self, start):
        with suppress(OSError):
            for data in [start, *[b" "] * 300]:
                self.wfile.write(data)
                time.sleep(0.01)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def site(folder, instead=lambda request: False, certificate=None):
    """Serves `folder` on loopback, but for the requests that `instead` answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.asked, server.instead = [], instead
        server.url = f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

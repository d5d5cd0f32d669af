"""Fetching a checkpoint, from a stand-in for the hub on loopback."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import keras_janus as kj
from tests.checkpoints.inputs import FIXTURES, TINY

PROCESSOR = "preprocessor_config.json"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        *_, revision, filename = self.path.split("/")
        self.server.seen.add((revision, self.headers["Authorization"]))
        path, blocked = self.server.folder / filename, filename in self.server.blocked
        body = path.read_bytes() if path.exists() and not blocked else b""
        self.send_response(403 if blocked else 200 if body else 404)
        if not blocked:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if not blocked and not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = shutil.copytree(TINY / "deit", tmp_path / "files")
        server.blocked, server.seen = set(), set()
        server.read = lambda: kj.ViT.from_preset("us/tiny", cache_dir=tmp_path / "cache")
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_revision_token_and_cache_dir_reach_the_hub(hub, tmp_path):
    kj.ViT.from_preset("hf://us/tiny", revision="v2", token="secret", cache_dir=tmp_path / "mine")
    assert hub.seen == {("v2", "Bearer secret")}
    assert list((tmp_path / "mine").rglob("model.safetensors"))


def test_a_file_out_of_reach_is_not_an_absent_one(hub, monkeypatch):
    hub.blocked = {PROCESSOR}
    with pytest.raises(FileNotFoundError, match=f"fetching its {PROCESSOR}"):
        hub.read()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match=f"fetching its {PROCESSOR}"):
        hub.read()


@pytest.mark.parametrize("absent", [False, True])
def test_what_loaded_once_loads_offline(hub, monkeypatch, absent):
    if absent:
        (hub.folder / PROCESSOR).unlink()
    online = hub.read().preprocessing
    assert (online.resize is None) == absent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.read().preprocessing == online


def test_shards_serve_where_nothing_is_known_of_a_whole_file(hub):
    hub.folder, hub.blocked = FIXTURES / "vit_sharded_bfloat16", {"model.safetensors"}
    assert hub.read().config.hidden_dim == 8

"""The server on a real Ray, started by each test on loopback."""

import contextlib
import importlib.util
import inspect
import ipaddress
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from keras_janus.cloud.settings import Settings
from tests.server.support import (
    RELEASED,
    Caller,
    certificate,
    eventually,
    from_cloud,
    message,
    samples,
)

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]

CONFIG = Path(__file__).parents[2] / "examples" / "ray_serve.yaml"
TOKEN = "only-for-this-test"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
STARTUP_SECONDS = 240
# Ray's own command, on a cluster that stays on loopback.
SERVE_RUN = """
import signal, sys
from keras_janus.cloud.ray_launch import local_cluster
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
with local_cluster(cpus=2):
    from ray.serve.scripts import cli
    cli(["run", sys.argv[1]])
"""
# A cluster for others to join. It tells its address, and the environment that lets them in.
HOLD_CLUSTER = """
import json, os, signal, sys
from keras_janus.cloud.ray_launch import local_cluster
with local_cluster(cpus=2) as address:
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    names = [name for name in os.environ if name == "HOME" or name.startswith("RAY_")]
    print(json.dumps([address, {name: os.environ[name] for name in names}]), flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def stopped_by(number, process):
    """Yields a function that lists the process's descendants. None may outlive the block."""
    root, family = psutil.Process(process.pid), set()

    def descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(root.children(recursive=True))
        return [member for member in family if is_alive(member)]

    try:
        yield descendants
        descendants()
        process.send_signal(number)
        assert process.wait(STARTUP_SECONDS) == 0
        eventually(lambda: not descendants())
    finally:
        for member in [*descendants(), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def ask_each(processes, question):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield process, question(process)


def replicas_among(processes):
    titles = ask_each(processes, psutil.Process.cmdline)
    return [process for process, title in titles if "ServeReplica" in "".join(title)]


@contextlib.contextmanager
def load(call, threads):
    """Repeats `call` on each thread until the block ends. Yields the list of its results."""
    results, stop = [], threading.Event()

    def repeat():
        while not stop.wait(0.005):
            results.append(call())

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            stop.set()
            for thread in running:
                thread.result()


def await_working_replicas(url, count, seen, headers=None):
    """Scrapes until `seen` has the names of `count` replicas that have answered a frame."""

    def enough():
        with contextlib.suppress(AssertionError):  # A scrape may go to a replica as it dies.
            answered = [s for s in samples(url, headers) if s.name == "janus_latency_seconds_count"]
            seen.update(s.labels["replica"] for s in answered if s.value)
        return len(seen) >= count

    eventually(enough, STARTUP_SECONDS)


@pytest.fixture(autouse=True)
def _patient_ray(monkeypatch):
    """On a busy machine Ray would take a slow proxy for a dead one."""
    for check in ("READY", "HEALTH"):
        monkeypatch.setenv(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", str(STARTUP_SECONDS))


@pytest.fixture(scope="module")
def expected(tiny_model, photo):
    return np.asarray(tiny_model(tiny_model.preprocess([photo])))[0]


def assert_released_packet_is_finished(url, headers=None):
    stored = np.load(RELEASED / "expected.npz")
    body, length = message(stored["packet 1 float32"].tobytes())
    logits = Caller(url).post(body, length | (headers or {})).logits
    np.testing.assert_allclose(logits, stored["logits"], atol=1e-4)


def test_two_replicas_survive_a_reload_and_a_kill_under_load(
    tiny_bundle, photo, expected, tmp_path
):
    second = shutil.copytree(tiny_bundle, tmp_path / "second")
    flags = str(second), "--engine", "litert", "--replicas", "2", "--threads", "1"
    server = ServerProcess(tiny_bundle, *flags, KERAS_JANUS_TOKEN=TOKEN)
    options = {"token": TOKEN, "point": 2, "codec": "float32", "threads": 1}
    with (
        stopped_by(signal.SIGTERM, server.process) as descendants,
        kj.Client(tiny_bundle, server.url, **options) as client,
    ):
        body, headers = message(b"hello")
        assert Caller(server.url).post(body, headers).status == 401
        refusal = Caller(server.url).post(body, headers | BEARER)
        assert (refusal.status, "Not a Janus packet" in refusal.json["error"]) == (400, True)

        family = [psutil.Process(server.process.pid), *descendants()]
        hosts = {
            ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
            for _, sockets in ask_each(family, psutil.Process.net_connections)
            for each in sockets
            if each.status == psutil.CONN_LISTEN
        }
        assert {host.is_loopback for host in hosts} == {True}, hosts

        seen = set()
        with load(lambda: client.classify(photo), threads=4) as results:
            await_working_replicas(server.url, 2, seen, BEARER)
            shutil.copytree(RELEASED / "bundle", second, dirs_exist_ok=True)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: "is now" in "".join(server.log.copy()), STARTUP_SECONDS)
            for _ in range(20):  # Either replica may get it.
                assert_released_packet_is_finished(server.url, BEARER)
            victim, _ = replicas_among(descendants())
            victim.kill()
            killed_at = len(results)
            await_working_replicas(server.url, 3, seen, BEARER)  # Its replacement works too.
        from_cloud(client, photo)
    assert any(result.answered_by == "cloud" for result in results[killed_at:])
    assert max(np.abs(result.logits - expected).max() for result in results) < 1e-4
    assert "Traceback" not in "".join(server.log)


def test_the_config_file_serves_and_scales_up(tiny_bundle, photo, expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config, url = tmp_path / "config.yaml", f"http://127.0.0.1:{port}"
    text = CONFIG.read_text().replace("8000", str(port)).replace("engine: auto", "engine: litert")
    config.write_text(
        text.replace("bundle: bundle", f"bundle: [{tiny_bundle}, {RELEASED / 'bundle'}]")
    )
    process = subprocess.Popen([sys.executable, "-c", SERVE_RUN, config])

    def ready():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return Caller(url).get("/v2/health/ready").status == 200

    with stopped_by(signal.SIGINT, process):
        eventually(ready, STARTUP_SECONDS)
        assert_released_packet_is_finished(url)
        request = message(photo.read_bytes(), "image")
        with load(lambda: Caller(url).post(*request).logits, threads=16) as answers:
            await_working_replicas(url, 2, set())
    assert np.abs(np.array(answers) - expected).max() < 1e-4


def test_joining_a_cluster_brings_tls_and_the_token(tiny_bundle, photo, tmp_path):
    chain, key = certificate(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    cluster = subprocess.Popen([sys.executable, "-c", HOLD_CLUSTER], **pipes)
    with cluster, stopped_by(signal.SIGINT, cluster) as descendants:
        address, environment = json.loads(next(x for x in cluster.stdout if x.startswith(b'["')))
        flags = f"--engine litert --threads 1 --ray-address {address}".split()
        flags += ["--tls-cert", str(chain), "--tls-key", str(key)]
        server = ServerProcess(tiny_bundle, *flags, KERAS_JANUS_TOKEN=TOKEN, **environment)
        with stopped_by(signal.SIGINT, server.process):
            assert server.url.startswith("https://")
            with pytest.raises(ValueError, match="token"):
                from_cloud(kj.Client(tiny_bundle, server.url, point=2, ca_file=chain), photo)
            with kj.Client(tiny_bundle, server.url, point=2, ca_file=chain, token=TOKEN) as client:
                from_cloud(client, photo)
            assert len(replicas_among(descendants())) == 1
        eventually(lambda: not replicas_among(descendants()))


@pytest.mark.parametrize(
    ("owner", "name", "text"),
    [
        ("ray.serve._private.replica", None, 'add_port_to_grpc_server(self._server, "[::]'),
        ("ray.serve.context", None, "def _get_global_client("),
        ("ray.serve._private.client", None, "def get_serve_details("),
        ("ray", "init", '"_node_ip_address"'),
    ],
)
def test_ray_still_has_the_private_names_that_we_use(owner, name, text):
    module = importlib.import_module(owner)
    source = inspect.getsource(getattr(module, name) if name else module)
    assert text in source, f"{owner} has changed: adapt keras_janus/cloud/ray_serve.py"


def test_a_replica_behind_an_open_proxy_needs_a_token(tiny_bundle, monkeypatch):
    from keras_janus.cloud import ray_serve

    monkeypatch.setattr(ray_serve, "proxy_options", lambda: {"host": "0.0.0.0"})
    with pytest.raises(ValueError, match="KERAS_JANUS_TOKEN"):
        ray_serve._Replica([tiny_bundle], Settings(), None)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "needs `bundle`"),
        ({"bundle": []}, "a list of them"),
        ({"bundle": "b", "port": 1}, "http_options"),
        ({"bundle": "b", "replicas": 0}, "replicas=0"),
    ],
)
def test_bad_args_are_named(args, cause):
    from keras_janus.cloud.ray_serve import build

    with pytest.raises(ValueError, match=cause):
        build(args)

"""Reloading a server's bundles under 16 clients. Linux only.

    python benchmarks/reload.py BUNDLE   # ViT-B on two cores: under a minute

The server holds two copies of BUNDLE under different model hashes, and eight clients send packets
to each without a pause. Both copies are changed and reloaded several times, and then one is broken.
The clients never retry and have no edge to fall back on, so any frame that the server drops counts.
Expect none, every answer from the sender's own version and equal to its answer before the first
reload, and the memory of former models given back. The exit status is 1 if an expectation fails.
"""

import argparse
import http.client
import json
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from load import progress, server_counts

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import writing
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, Cut
from keras_janus.runtime import protocol
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.profiler import sample_pixels

CLIENTS = 16
MAX_GROWTH = 0.15


class Device:
    """One connection, which sends the same frame again and again."""

    def __init__(self, port: int, version: int, folder: Path) -> None:
        bundle = BundleFolder.open(folder)
        pixels = sample_pixels(bundle.manifest.image_shape)
        plan = Cut(0, bundle.manifest.schedule, DEFAULT_IMAGE_CODEC)
        packet = Packets(bundle.manifest).write(plan, pixels, Activations(0, pixels))
        self._request = protocol.write_request(
            protocol.InferRequest("packet", packet, binary=False)
        )
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._version, self._expected = str(version), self._ask()["outputs"][0]["data"]

    def run(self, stop: threading.Event) -> list[tuple[float, float, bool]]:
        """Each frame's start, its end, and whether it got the right answer."""
        frames = []
        while not stop.is_set():
            started = time.perf_counter()
            try:
                reply = self._ask()
                same = np.allclose(reply["outputs"][0]["data"], self._expected, atol=1e-3)
                right = same and reply["model_version"] == self._version
            except (OSError, http.client.HTTPException, KeyError):
                self._connection.close()
                right = False
            frames.append((started, time.perf_counter(), right))
        return frames

    def _ask(self) -> dict:
        self._connection.request("POST", "/v2/models/vit/infer", *self._request)
        return json.loads(self._connection.getresponse().read())


def alter(folder: Path, **changes: object) -> BundleFolder:
    with writing(folder) as writer:
        return writer.commit(replace(BundleFolder.open(folder).manifest, **changes))


def change(folder: Path, turn: int) -> BundleFolder:
    """New labels make the server load the bundle again, and leave its devices' packets valid."""
    manifest = BundleFolder.open(folder).manifest
    labels = tuple(f"{turn}-{index}" for index in range(manifest.num_outputs))
    return alter(folder, labels=labels)


def reload(server: ServerProcess, outcome: str) -> tuple[float, float]:
    """Sends SIGHUP, and returns when it did and when the reload ended."""

    def counts() -> dict[str, int]:
        return server_counts(server.url, "janus_reloads_total", "outcome")

    before, started = counts(), time.perf_counter()
    server.process.send_signal(signal.SIGHUP)
    while (after := counts()) == before:
        time.sleep(0.05)
    if after.get(outcome) == before.get(outcome):
        sys.exit(f"The reload's outcome was not {outcome!r}: {after}")
    return started, time.perf_counter()


def settle(server: ServerProcess, seconds: float) -> None:
    """Waits until the frames now in hand are answered, and `seconds` more."""

    def computed() -> int:
        return sum(server_counts(server.url, "janus_frames_total", "model_hash").values())

    target = computed() + CLIENTS
    give_up = time.perf_counter() + 120
    while computed() < target and time.perf_counter() < give_up:
        time.sleep(0.2)
    time.sleep(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--engine", choices=["litert", "onnx", "keras"], default="litert")
    parser.add_argument("--reloads", type=int, default=5)
    parser.add_argument("--pause", type=float, default=3, help="seconds between reloads")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        old, new = (shutil.copytree(args.bundle, Path(scratch, name)) for name in ("old", "new"))
        manifest = BundleFolder.open(new).manifest
        alter(new, model_hash=manifest.model_hash[::-1])
        with (
            ServerProcess(old, str(new), "--engine", args.engine) as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            devices = [Device(server.port, 1 + i % 2, (old, new)[i % 2]) for i in range(CLIENTS)]
            stop, process = threading.Event(), psutil.Process(server.process.pid)
            running = [pool.submit(device.run, stop) for device in devices]
            spans, sizes = [], []
            try:
                for turn in range(args.reloads + 1):
                    settle(server, args.pause)
                    sizes.append(process.memory_info().rss / 1e6)
                    progress(f"{turn}/{args.reloads} reloads: {sizes[-1]:.0f} MB")
                    files = change(new, turn).manifest.files
                    if turn < args.reloads:
                        change(old, turn)
                        spans.append(reload(server, "done"))
                for stored in files.values():
                    (new / stored.name).write_bytes(b"damaged")
                reload(server, "failed")
                settle(server, 0)
            finally:
                stop.set()
            frames = [frame for device in running for frame in device.result()]

    lost = sum(not right for *_, right in frames)
    waits: dict[str, list[float]] = {"during a reload": [], "otherwise": []}
    for start, end, _ in frames:
        during = any(start < last and first < end for first, last in spans)
        waits["during a reload" if during else "otherwise"].append(end - start)
    seconds = statistics.median(last - first for first, last in spans)
    print(
        f"{args.reloads} reloads of both bundles, {seconds:.1f} s each, and one of a damaged bundle"
    )
    print(f"{len(frames)} frames from {CLIENTS} clients: {lost} lost or wrong")
    for when, each in waits.items():
        if each:
            print(f"{when}: median {statistics.median(each):.2f} s, longest {max(each):.2f} s")
    print(f"the server, at first and after each reload: {', '.join(f'{s:.0f}' for s in sizes)} MB")
    met = not lost and sizes[-1] < sizes[0] * (1 + MAX_GROWTH)
    sys.exit(0 if met else "An expectation failed")


if __name__ == "__main__":
    main()

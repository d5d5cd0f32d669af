"""The client and the server under overload, over a long run, and over many files. Linux only.

    python benchmarks/load.py overload BUNDLE   # ViT-B on two cores: about two minutes
    python benchmarks/load.py soak BUNDLE       # about half an hour
    python benchmarks/load.py inputs BUNDLE     # about a minute

overload: 64 clients offer twice the server's measured capacity, for twelve frames each. Expect an
          answer for every frame, and resident sizes that level off: the peak over the last quarter
          of the frames within 1% of the peak over the first half.
soak:     10,000 frames, each under another plan than the last. Expect the resident size of the
          client and of the server to grow by under 5% after the first tenth.
inputs:   `keras-janus classify` on n files and on ten times as many. Expect ten times the time,
          start-up aside, and the same peak memory.

The exit status is 1 if an expectation fails. All traffic stays on loopback.
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.schedule import alpha_grid
from keras_janus.edge.client import Client
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.profiles import edge_engine

CLIENTS = 64
MAX_GROWTH = 0.05
MAX_LATE_GROWTH = 0.01


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def client_class(bundle: BundleFolder):
    """The real client, but with one engine for all instances: 64 ViT-Bs would not fit in memory."""
    shared = edge_engine(bundle, "litert")

    return partial(Client, load_engine=lambda *_, **__: shared)


class Memory:
    """Resident sizes of this process and of the server, in MB.

    The anonymous part is checked too: a system that evicts mapped files would hide a leak.
    """

    def __init__(self, server: ServerProcess) -> None:
        self._processes = {"client": psutil.Process(), "server": psutil.Process(server.process.pid)}
        self._sizes: dict[str, list[float]] = defaultdict(list)

    def sample(self) -> str:
        for name, process in self._processes.items():
            used = process.memory_info()
            self._sizes[name].append(used.rss / 1e6)
            self._sizes[f"{name} (anonymous)"].append((used.rss - used.shared) / 1e6)
        return ", ".join(f"{name} {self._sizes[name][-1]:.0f} MB" for name in self._processes)

    def report(self, warm_up: float) -> bool:
        """Compares the peak with the peak of the first `warm_up` share of the samples."""
        flat = True
        for name, sizes in self._sizes.items():
            warm, peak = max(sizes[: max(round(len(sizes) * warm_up), 1)]), max(sizes)
            print(
                f"{name}: {warm:.0f} MB when warm, {peak:.0f} MB at most ({peak / warm - 1:+.1%})"
            )
            flat &= peak / warm - 1 < MAX_GROWTH
        return flat

    def levels_off(self) -> bool:
        """Prints each quarter's peak, and compares the last with the first half's."""
        level = True
        for name, sizes in self._sizes.items():
            peaks = [quarter.max() for quarter in np.array_split(sizes, 4)]
            growth = peaks[3] / max(peaks[:2]) - 1
            verdict = "levels off" if growth < MAX_LATE_GROWTH else "still grows"
            listed = ", ".join(f"{peak:.0f}" for peak in peaks)
            print(f"{name}: {listed} MB by quarter; {verdict} ({growth:+.1%})")
            level &= growth < MAX_LATE_GROWTH
        return level


def server_counts(url: str, counter: str, label: str) -> dict[str, int]:
    with build_opener(ProxyHandler({})).open(f"{url}/metrics", timeout=60) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    samples = [s for family in families for s in family.samples if s.name == counter]
    return {sample.labels[label]: int(sample.value) for sample in samples}


def overload(bundle: BundleFolder, server: ServerProcess, rounds: int) -> bool:
    pixels, memory = sample_pixels(bundle.manifest.image_shape), Memory(server)
    kind = client_class(bundle)
    with contextlib.ExitStack() as stack:
        progress(f"Opening {CLIENTS} clients")
        # Forced to send, since a free client would simply stop using a busy server.
        clients = [
            stack.enter_context(kind(bundle.folder, server.url, point=0)) for _ in range(CLIENTS)
        ]
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        started = time.perf_counter()
        trial = pool.map(lambda c: [c.classify(pixels) for _ in range(8)], clients[:8])
        served = sum(result.answered_by == "cloud" for results in trial for result in results)
        capacity = served / (time.perf_counter() - started)
        frames, started = rounds * CLIENTS, time.perf_counter()

        answers: list[tuple[str, int]] = []  # Whole results would themselves make memory grow.

        def device(first: int) -> None:
            for frame in range(first, frames, CLIENTS):
                time.sleep(max(started + frame / (2 * capacity) - time.perf_counter(), 0))
                result = clients[first].classify(pixels)
                answers.append((result.answered_by, result.index))
                sizes = memory.sample()
                if frame % CLIENTS == 0:
                    progress(f"{len(answers)}/{frames}: {sizes}")

        list(pool.map(device, range(CLIENTS)))
        elapsed = time.perf_counter() - started
    by, classes = (Counter(column) for column in zip(*answers, strict=True))
    agreeing, refused = (
        max(classes.values()),
        server_counts(server.url, "janus_errors_total", "status"),
    )
    print(f"capacity {capacity:.1f} frames/s; {frames} frames due at {2 * capacity:.1f} a second")
    print(f"answered {len(answers)} in {elapsed:.0f} s: {dict(by)}; {agreeing} with the same class")
    print(f"the server's refusals by status: {refused}")
    return memory.levels_off() and len(answers) == frames and "500" not in refused


def soak(bundle: BundleFolder, server: ServerProcess, frames: int) -> bool:
    manifest, rng = bundle.manifest, np.random.default_rng(0)
    pixels, memory = sample_pixels(manifest.image_shape), Memory(server)
    alphas, points = alpha_grid(manifest.geometry), manifest.geometry.candidate_points()
    kind = client_class(bundle)
    # Most are heavily pruned, which varies the token counts most and keeps the run short.
    levels = [alphas[0], alphas[len(alphas) // 2], *alphas[-6:]]
    with contextlib.ExitStack() as stack:
        progress("Opening a client for each plan")
        clients = [
            stack.enter_context(kind(bundle.folder, server.url, point=point, alpha=alpha))
            for point in points
            for alpha in levels
        ]
        free = stack.enter_context(kind(bundle.folder, server.url))
        unpruned_ms = statistics.median(free.classify(pixels).latency_ms for _ in range(5))
        plans, by, turn = set(), Counter[str](), 0
        for frame in range(1, frames + 1):
            if frame % 4 == 0:  # The scheduler picks these, under a changing deadline.
                result = free.classify(pixels, deadline_ms=unpruned_ms * rng.uniform(0.3, 1.3))
            else:
                turn = (turn + int(rng.integers(1, len(clients)))) % len(clients)
                result = clients[turn].classify(pixels)
            plans.add(result.plan)
            by[result.answered_by] += 1
            if frame % max(frames // 50, 1) == 0:
                progress(f"{frame}/{frames}: {memory.sample()}")
    print(f"{frames} frames under {len(plans)} plans, answered by {dict(by)}")
    return memory.report(warm_up=0.1) and by["cloud"] > 0


def classify_files(bundle: BundleFolder, count: int) -> tuple[float, float]:
    """The mean seconds from one answer to the next, and the command's peak resident MB."""
    with tempfile.TemporaryDirectory() as folder:
        photo = Image.fromarray(sample_pixels((480, 640, 3)))
        for index in range(count):
            photo.rotate(index).save(Path(folder, f"{index}.jpg"))
        command = [sys.executable, "-m", "keras_janus", "classify", str(bundle.folder), folder]
        with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            times = [time.perf_counter() for line in process.stdout if "label" in json.loads(line)]
            usage = os.wait4(process.pid, 0)[2]
    if len(times) != count:
        raise RuntimeError(f"`classify` answered {len(times)} of {count} files")
    return (times[-1] - times[0]) / (count - 1), usage.ru_maxrss * 1024 / 1e6


def inputs(bundle: BundleFolder, count: int) -> bool:
    costs = []
    for files in (count, 10 * count):
        progress(f"Classifying {files} files")
        seconds, peak = classify_files(bundle, files)
        print(f"{files} files: {seconds * files:.2f} s after start-up, {peak:.0f} MB at most")
        costs.append((seconds * files, peak))
    slower, larger = np.divide(costs[1], costs[0])
    print(f"ten times the files: {slower:.1f} times the time, {larger - 1:+.1%} memory")
    return slower < 12 and larger - 1 < MAX_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["overload", "soak", "inputs"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--engine", default="litert", help="the server's")
    parser.add_argument("--rounds", type=int, default=12, help="a client's frames, in overload")
    parser.add_argument("--frames", type=int, default=10_000, help="of the soak")
    parser.add_argument("--files", type=int, default=20, help="of the smaller run of inputs")
    args = parser.parse_args()
    logging.getLogger("keras_janus").setLevel(logging.ERROR)  # Each client would report each 503.
    bundle = BundleFolder.open(args.bundle)
    if args.part == "inputs":
        met = inputs(bundle, args.files)
    else:
        with ServerProcess(args.bundle, "--engine", args.engine) as server:
            if args.part == "overload":
                met = overload(bundle, server, args.rounds)
            else:
                met = soak(bundle, server, args.frames)
    sys.exit(0 if met else "An expectation failed")


if __name__ == "__main__":
    main()

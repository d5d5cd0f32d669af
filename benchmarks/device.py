"""What a device pays beyond the runtime's own work. Linux only.

python benchmarks/device.py BUNDLE [--runtime onnx] [--mean-cost 0.125]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.demo_views import sample_photo
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.registry import RUNTIMES

COSTS = (1.0, 0.5, 0.3)
FRAMES = 30
# A child's own `ru_maxrss` starts at its parent's, so this reads the kernel's other figure.
PROCESS = """
import json, pathlib, sys, keras_janus as kj
bundle, runtime, threads, rules, *photos = sys.argv[1:]
client = kj.Client(bundle, runtime=runtime, threads=int(threads), **json.loads(rules))
print(client.classify(photos[0]).label, flush=True)
for photo in photos * 5:
    client.classify(photo)
print(pathlib.Path("/proc/self/status").read_text())
"""


def cpu_name():
    return re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]


def own_share(bundle, runtime, threads, images, cost, clock=time.perf_counter):
    """The median time of `Client.classify`, and its share outside the runtime's calls."""
    inside = 0.0

    def open_timed(*arguments):
        run = real.open_file(*arguments)

        def timed(*call):
            nonlocal inside
            start = clock()
            outputs = run(*call)
            inside += clock() - start
            return outputs

        return timed

    real, frames = RUNTIMES[runtime], []
    with (
        mock.patch.dict(RUNTIMES, {runtime: replace(real, open_file=open_timed)}),
        kj.Client(bundle.folder, cost=cost, runtime=runtime, threads=threads) as client,
    ):
        for pixels in images[:FRAMES]:
            inside, start = 0.0, clock()
            client.classify(pixels)
            elapsed = clock() - start
            frames.append((elapsed * 1e3, 1 - inside / elapsed))
    return [statistics.median(column) for column in zip(*frames, strict=True)]


def start_process(bundle, runtime, threads, rules, photos, cache):
    """The seconds from starting a process to its first answer, and its peak resident MB."""
    command = [
        sys.executable,
        "-c",
        PROCESS,
        bundle.folder,
        runtime,
        str(threads),
        json.dumps(rules),
        *photos,
    ]
    environment, start = os.environ | {"KERAS_JANUS_CACHE": cache}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        process.stdout.readline()
        seconds, status = time.perf_counter() - start, process.stdout.read()
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def report(bundle, runtime, threads, images, rules):
    for cost in COSTS:
        ms, share = own_share(bundle, runtime, threads, images, cost)
        print(f"Client(cost={cost}): {ms:.1f} ms a frame, {share:.1%} of it outside {runtime}")
    with tempfile.TemporaryDirectory() as cache:
        Image.fromarray(images[0]).save(
            photo := Path(cache, "noise.jpg")
        )  # It needs a second pass.
        first, *later = (
            start_process(bundle, runtime, threads, rules, [sample_photo(), photo], cache)
            for _ in range(4)
        )
    typical = [statistics.median(column) for column in zip(*later, strict=True)]
    for when, (seconds, peak) in {"on a new machine": first, "later": typical}.items():
        print(f"A process with {rules}, {when}: first answer in {seconds:.2f} s, {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--runtime", choices=RUNTIMES, default="litert")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--mean-cost", type=float, help="Of the process. Default: a cost of 0.3.")
    args = parser.parse_args()
    pixels = sample_pixels(args.bundle.manifest.image_shape)
    rules = {"mean_cost": args.mean_cost} if args.mean_cost else {"cost": 0.3}
    report(args.bundle, args.runtime, args.threads, [pixels] * FRAMES, rules)

"""What a frame costs besides the model: start-up, memory, planning, coding and decoding.

    python benchmarks/overheads.py BUNDLE

It takes a minute, on an idle Linux machine, and prints one line a figure.
"""

import argparse
import io
import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.calibration import open_packets, read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Plan
from keras_janus.core.schedule import relative_cost
from keras_janus.demo.steps import sample_photo
from keras_janus.planning.controller import PROBE_BYTES, Controller, Exchange
from keras_janus.planning.options import POLICIES, Rules, build_menu
from keras_janus.planning.scheduler import Scheduler
from keras_janus.runtime.profiler import edge_profile

FRESH_PROCESS = """
import re, sys, keras_janus as kj
client = kj.Client(sys.argv[1], deadline_ms=float(sys.argv[3]) or None)
print(client.classify(sys.argv[2]).label, flush=True)
for frame in range(50):
    client.classify(sys.argv[2], deadline_ms=5.0 + frame if float(sys.argv[3]) else None)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def elapsed_ms(function, *args):
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) * 1e3


def median_ms(function, *args):
    return np.median([elapsed_ms(function, *args) for _ in range(100)])


def start_up(bundle):
    for deadline, name in [(0, "no deadline"), (100, "changing deadlines")]:
        command = [
            sys.executable,
            "-c",
            FRESH_PROCESS,
            bundle.folder,
            sample_photo(),
            str(deadline),
        ]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            child.stdout.readline()
            seconds = time.perf_counter() - start
            peak = int(child.stdout.readline()) * 1024 / 1e6
        print(f"New process, {name}: first answer in {seconds:.2f} s, peak {peak:.0f} MB resident")


class TimedInterpreter:
    """Stands in for LiteRT's wrapper, and adds up the time inside its kernels."""

    def __init__(self, wrapper):
        self.wrapper, self.ms = wrapper, 0.0

    def __getattr__(self, name):
        setattr(self, name, getattr(self.wrapper, name))
        return getattr(self, name)

    def Invoke(self, index):
        self.ms += elapsed_ms(self.wrapper.Invoke, index)


def own_share_and_predictions(bundle, client, profile, pixels):
    geometry, runners = bundle.manifest.geometry, list(client._engine._stages.values())
    timed = TimedInterpreter(runners[0]._interpreter_wrapper)
    for runner in runners:
        runner._interpreter_wrapper = timed
    unpruned_ms = profile.cumulative_ms(bundle.manifest.schedule, geometry)[-1]
    shares, errors, controller = {}, [], client._get_controller()
    for share in itertools.islice(itertools.cycle([9, 1.1, 0.95, 0.8, 0.7, 0.6]), 180):
        timed.ms, pace = 0.0, controller.estimate().edge_pace
        result = client.classify(pixels, deadline_ms=share * unpruned_ms)
        cost = relative_cost(result.plan.schedule, geometry)
        shares.setdefault(cost, []).append(1 - timed.ms / result.latency_ms)
        predicted = profile.cumulative_ms(result.plan.schedule, geometry)[-1]
        totals = predicted * np.array([pace, 1]) + result.stages_ms["preprocess"]
        errors.append(abs(totals / result.latency_ms - 1))
    listed = ", ".join(
        f"{np.median(shares[cost]):.1%} at cost {cost:.2f}" for cost in sorted(shares)
    )
    print(f"Share of a frame outside LiteRT's kernels: {listed}")
    fits = ", ".join(f"{kind} {profile.stages[kind].r2:.3f}" for kind in ("attend", "mlp", "prune"))
    paced, stored = np.median(errors, axis=0)
    print(f"Profile: R squared {fits}")
    print(f"Median error of the client's prediction {paced:.1%}; of the profile alone {stored:.1%}")


def planning_and_coding(bundle, client, profile, pixels):
    manifest, accuracy = bundle.manifest, read_accuracy(bundle)
    for policy in POLICIES:
        menu = build_menu(manifest.geometry, manifest.schedule, accuracy, Rules(policy))
        scheduler = Scheduler(manifest.geometry, menu, profile.slowed(8), profile)
        controller = Controller(scheduler, race=True, insured=True)
        controller.probed(0, 20, Exchange(PROBE_BYTES, 30))
        slowest = max(median_ms(controller.choose, budget) for budget in (30, 100, 1000))
        print(f"Decision, {policy}, {len(menu.options)} plans: {slowest:.3f} ms")
    frame, packets = Activations(0, manifest.preprocessing.normalize(pixels)), open_packets(bundle)
    cut = client._engine.run(frame, manifest.schedule, 1)
    for record in accuracy.codecs:
        if record.point == 1:
            time_ms = median_ms(
                packets.write, Plan(1, manifest.schedule, record.codec), pixels, cut
            )
            print(f"Encoding {len(cut.values)} tokens as {record.codec}: {time_ms:.2f} ms")


def large_jpeg(bundle, client):
    recipe, buffer = bundle.manifest.preprocessing, io.BytesIO()
    large = np.asarray(Image.open(sample_photo()).resize((3000, 4000), Image.Resampling.BICUBIC))
    grain = np.random.default_rng(0).normal(0, 3, (4000, 3000, 1))
    Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    data = buffer.getvalue()

    def plain():
        return Image.open(io.BytesIO(data)).resize(recipe.size[::-1], Image.Resampling.BILINEAR)

    times = [(elapsed_ms(recipe.pixels, data), elapsed_ms(plain)) for _ in range(15)]
    ours, pillow = np.median(times, axis=0)
    same = client.classify(data).index == client.classify(plain()).index
    print(
        f"12-megapixel JPEG of {len(data) / 1e6:.1f} MB: {ours:.0f} ms, {ours / pillow:.2f} of "
        f"plain Pillow's {pillow:.0f} ms; same top-1: {same}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    bundle = Bundle.open(parser.parse_args().bundle)
    client, pixels = kj.Client(bundle.folder), bundle.manifest.preprocessing.pixels(sample_photo())
    profile = edge_profile(bundle, client._engine)
    start_up(bundle)
    large_jpeg(bundle, client)
    planning_and_coding(bundle, client, profile, pixels)
    own_share_and_predictions(bundle, client, profile, pixels)


if __name__ == "__main__":
    main()

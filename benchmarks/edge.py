"""Accuracy and batch-1 latency of ViT-B on the edge, beside transformers and ONNX Runtime.

    pip install -e . --group bench
    python benchmarks/edge.py accuracy INT8_BUNDLE FLOAT_BUNDLE --images eval.csv
    python benchmarks/edge.py time INT8_BUNDLE FLOAT_BUNDLE --images eval.csv

The int8 bundle should be calibrated, on other images. `accuracy` takes about twenty minutes and
stores its results. `time` takes five, on an idle machine, and gives the table and the plot.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from peers import NAMES, load_peers

from keras_janus.bundle.calibration import read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.cli.common import print_table
from keras_janus.core.activations import Activations
from keras_janus.core.defaults import default_accuracy
from keras_janus.core.progress import track
from keras_janus.core.schedule import Schedule, capped, relative_cost
from keras_janus.datasets.image_lists import load_samples
from keras_janus.runtime.engine import EdgeEngine

RESULTS = Path("build/edge-accuracy.json")
FLOAT = "ours float32"


def contenders(int8, full, threads):
    """By a key that names the schedule: the family, the cost, and the function to run."""
    geometry = int8.manifest.geometry
    small, large = (EdgeEngine(b.file("edge"), geometry, threads) for b in (int8, full))
    plans = [(FLOAT, large, Schedule([0] * 12)), ("ours int8", small, Schedule([0] * 12))]
    plans += [("calibrated ladder", small, r.schedule) for r in read_accuracy(int8).ladder[2:]]
    plans += [
        ("default ladder", small, default_accuracy(geometry).ladder[i].schedule) for i in (4, 7)
    ]
    plans += [("alpha schedule", small, Schedule.from_alpha(a, 12)) for a in (0.4, 0.45, 0.49)]

    def run(engine, schedule, image):
        return engine.run(Activations(0, image), schedule).values

    entries = {name: (name, 1.0, function) for name, function in load_peers(threads).items()}
    for family, engine, schedule in plans:
        function = partial(run, engine, capped(schedule, geometry))
        key = str(schedule) if schedule.prunes else family
        entries.setdefault(key, (family, relative_cost(schedule, geometry), function))
    return entries


def measure_accuracy(entries, images):
    answers = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    # The float32 peers compute the same function as ours, which `measure_time` checks.
    for key in track([key for key in entries if key not in (*answers, *NAMES[:2])], "Classifying"):
        answers[key] = [int(entries[key][2](image).argmax()) for image in images]
        RESULTS.write_text(json.dumps(answers))


def measure_time(entries, images, rounds):
    for name in NAMES[:2]:
        np.testing.assert_allclose(
            entries[name][2](images[0]), entries[FLOAT][2](images[0]), atol=1e-3
        )
    times = {key: [] for key in entries}
    for index in track(range(rounds), "Timing"):
        for key, (_, _, function) in entries.items():
            time.sleep(0.05)  # The last runtime's threads stop spinning.
            function(images[index])
            start = time.perf_counter()
            function(images[index + 1])
            times[key].append((time.perf_counter() - start) * 1e3)
    return {key: float(np.median(values)) for key, values in times.items()}


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    lines = {
        "calibrated ladder": "#0072B2",
        "alpha schedule": "#E69F00",
    }
    for family, colour in lines.items():
        points = [
            (ms, 100 * top1) for name, _, ms, top1, _ in rows if name in ("ours int8", family)
        ]
        axes.plot(
            *zip(*points, strict=True), "o-", color=colour, label=f"ours int8, {family}", ms=4
        )
    singles = [row for row in rows if row[0] in (*NAMES, FLOAT)]
    for (name, _, ms, top1, _), marker in zip(singles, "sD^*", strict=True):
        axes.plot(
            ms, 100 * top1, marker, color="#0072B2" if name == FLOAT else "#444", label=name, ms=8
        )
    times = [row[2] for row in rows]
    ticks = [
        t
        for t in (10, 20, 30, 50, 100, 150, 200, 300, 500)
        if t / 1.2 < max(times) and t * 1.2 > min(times)
    ]
    axes.set(xscale="log", xlabel="Latency of one image (ms)", ylabel="ImageNet top-1 (%)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["accuracy", "time"])
    parser.add_argument("bundles", nargs=2, type=Bundle.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--plot", type=Path, default=Path("build/accuracy-latency.png"))
    args = parser.parse_args()
    manifest = args.bundles[0].manifest
    samples = load_samples(args.images, manifest, 10_000)
    images = [manifest.preprocessing.normalize(sample.pixels) for sample in samples]
    entries = contenders(*args.bundles, args.threads)
    if args.what == "accuracy":
        return measure_accuracy(entries, images)
    answers = json.loads(RESULTS.read_text())
    answers |= dict.fromkeys(NAMES[:2], answers[FLOAT])
    times, labels = measure_time(entries, images, args.rounds), [s.label for s in samples]
    rows = [
        (
            family,
            cost,
            times[key],
            *(np.mean(np.equal(answers[key], to)) for to in (labels, answers[FLOAT])),
        )
        for key, (family, cost, _) in entries.items()
    ]
    print_table(
        ["Runtime", "Cost", "ms", "Top-1", "Agreement", "x PyTorch", "x ONNX int8"],
        (
            [name, f"{cost:.2f}", f"{ms:.1f}", f"{top1:.2%}", f"{agreement:.2%}"]
            + [f"{times[peer] / ms:.2f}" for peer in NAMES[::2]]
            for name, cost, ms, top1, agreement in rows
        ),
    )
    return plot(rows, args.plot)


if __name__ == "__main__":
    main()

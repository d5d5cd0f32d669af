"""Accuracy and batch-1 latency of a ViT-B bundle's levels, beside other runtimes. Linux only.

    pip install -e ".[onnx]" --group bench
    python benchmarks/edge.py accuracy BUNDLE --images eval.csv --calibration calibration.csv
    python benchmarks/edge.py time BUNDLE --images eval.csv --calibration calibration.csv

`accuracy` takes about twenty minutes, may share the machine, and keeps each contender's answers
under a key of all that they depend on. `time` then needs an idle machine for two to three minutes,
and prints the table and draws the plot. Every contender starts from the same 224-pixel 8-bit image.
"""

import argparse
import functools
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import device
import numpy as np
from peers import FLOAT, INT8, Peers

from keras_janus.bundle.calibration import distilled_levels, read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.progress import track
from keras_janus.datasets.image_lists import load_samples
from keras_janus.runtime.registry import RUNTIMES, open_engine, usable_runtimes

SIDE, LOWER_SIDES = 224, (192, 160)
CALIBRATION_IMAGES = 100
SPIN_SECONDS = 0.3  # ONNX Runtime's threads spin for a while after a run.
CALLS = 3  # Timed in each round, after one that is not.
UNTRAINED, DISTILLED = "ours", "ours, distilled"


@dataclass(frozen=True)
class Contender:
    """`load()` gives the function from pixels to logits. Those of one `group` share threads."""

    family: str
    runtime: str
    side: int
    cost: float | None
    key: str
    group: str
    load: Callable[[], Callable[[np.ndarray], np.ndarray]]


def peers(args):
    recipe = args.bundle.manifest.preprocessing
    photos = load_samples(args.calibration, args.bundle.manifest, CALIBRATION_IMAGES)

    def normalised(pixels, side):
        return recipe.normalize_at(pixels, (side, side))

    def load(name, side):
        run = made.all()[name](side)
        return lambda pixels: run(normalised(pixels, side))

    made = Peers(args.threads, lambda side: [normalised(x.pixels, side) for x in photos])
    wanted = [(name, SIDE) for name in made.all()] + [(args.smaller, s) for s in LOWER_SIDES]
    for name, side in wanted:
        key = f"{made.folder.name} {name} {side}"
        yield Contender("peer", name, side, None, key, key, functools.partial(load, name, side))


def ours(args):
    """Every level on the chosen runtime. On another: unpruned, cost 0.5, and the distilled."""
    bundle, levels = args.bundle, read_calibration(args.bundle).levels
    manifest = bundle.manifest
    engine = functools.cache(lambda name: open_engine(bundle, name, args.threads))

    def load(name, level):
        run = functools.partial(engine(name).run, schedule=level.schedule, variant=level.variant)
        return lambda pixels: run(manifest.model.frame(pixels, level.variant)).values

    half = min((x for x in levels if not x.variant), key=lambda level: abs(level.cost - 0.5))
    for name in usable_runtimes(bundle):
        runtime = RUNTIMES[name]
        for level in (
            levels if name == args.runtime else (levels[0], half, *distilled_levels(bundle))
        ):
            variant = manifest.variants.get(level.variant)
            trained = bool(variant and variant.distilled)
            role = runtime.distilled_role if trained else runtime.role
            stored = manifest.files.get(role) or manifest.files["distilled"]
            key = f"{stored.sha256} {runtime.release()} {level.variant} {level.schedule}"
            yield Contender(
                DISTILLED if trained else UNTRAINED,
                name,
                (variant or manifest).image_shape[0],
                level.cost,
                key,
                name,
                functools.partial(load, name, level),
            )


def answers(contender, images, fingerprint):
    """Its class for each image."""
    digest = hashlib.sha256(f"{contender.key} {fingerprint}".encode()).hexdigest()
    path = Path("build", "answers", f"{digest[:16]}.npy")
    if not path.exists():
        run, title = contender.load(), f"{contender.runtime} {contender.side} {contender.cost}"
        found = [run(pixels).argmax() for pixels in track(images, title)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, found)
    return np.load(path)


def timings(contenders, images, rounds):
    """Milliseconds by contender, then call."""
    functions, times = [each.load() for each in contenders], [[] for _ in contenders]
    for turn in track(range(rounds), "Timing"):
        group, shown = None, images[turn * (CALLS + 1) % (len(images) - CALLS) :][: CALLS + 1]
        for contender, run, laps in zip(contenders, functions, times, strict=True):
            if group != (group := contender.group):
                time.sleep(SPIN_SECONDS)
            run(shown[0])
            for pixels in shown[1:]:
                start = time.perf_counter()
                run(pixels)
                laps.append((time.perf_counter() - start) * 1e3)
    return np.array(times)


def print_table(contenders, top1, agreement, times):
    headings = ["Model", "Runtime", "Pixels", "Cost", "Top-1", "Agreement"]
    rows = [
        [c.family, c.runtime, c.side, f"{c.cost:.2f}" if c.cost else "", f"{t:.2%}", f"{a:.2%}"]
        for c, t, a in zip(contenders, top1, agreement, strict=True)
    ]
    if times is not None:
        medians, slow = np.percentile(times, [50, 90], axis=1)
        whole = [c.family == "peer" and c.side == SIDE for c in contenders]
        headings += ["Median ms", "90th percentile", "Speed over the fastest peer"]
        for row, ms, tail in zip(rows, medians, slow, strict=True):
            row += [f"{ms:.1f}", f"{tail:.1f}", f"{medians[whole].min() / ms:.2f}"]
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def plot(contenders, top1, medians, args):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    (other,) = RUNTIMES.keys() - {args.runtime}
    series = {
        f"Ours on {args.runtime}, no training": (UNTRAINED, args.runtime, "o-", "#0072B2"),
        f"Ours on {args.runtime}, distilled": (DISTILLED, args.runtime, "o-", "#D55E00"),
        f"Ours on {other}, distilled": (DISTILLED, other, "o:", "#CC79A7"),
        f"Ours on {other}, no training": (UNTRAINED, other, "o:", "#009E73"),
        f"{args.smaller} at 224, 192 and 160 pixels": ("peer", args.smaller, "s--", "#555"),
    }
    others = [name for name in (*INT8, FLOAT) if name != args.smaller]
    series |= {name: ("peer", name, m, "#555") for name, m in zip(others, "D^", strict=True)}
    for label, (family, runtime, style, colour) in series.items():
        rows = [i for i, c in enumerate(contenders) if (c.family, c.runtime) == (family, runtime)]
        rows.sort(key=medians.__getitem__)
        if rows:
            axes.plot(medians[rows], 100 * top1[rows], style, color=colour, label=label, ms=5)
    ticks = [t for t in (5, 10, 20, 30, 50, 100, 200, 500) if 0.8 * min(medians) < t < max(medians)]
    axes.set(xscale="log", xlabel="Latency of one image (ms)", ylabel="ImageNet top-1 (%)")
    axes.set_title(f"ViT-B/16 on {args.threads} threads of an {device.cpu_name()}", fontsize=10)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(args.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["accuracy", "time"])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True, help="other images, for NNCF")
    parser.add_argument("--runtime", choices=RUNTIMES, default="litert", help="of our levels")
    parser.add_argument("--smaller", choices=INT8, default=INT8[-1], help="the peer to shrink")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--plot", type=Path, default=Path("build/accuracy-latency.png"))
    args = parser.parse_args()

    samples = load_samples(args.images, args.bundle.manifest, 10_000)
    images, labels = [x.pixels for x in samples], [x.label for x in samples]
    fingerprint = hashlib.sha256(np.stack(images)).hexdigest()
    contenders = [*peers(args), *ours(args)]
    found = np.array([answers(contender, images, fingerprint) for contender in contenders])
    reference = found[[contender.runtime for contender in contenders].index(FLOAT)]
    top1, agreement = (found == labels).mean(axis=1), (found == reference).mean(axis=1)
    if args.what == "accuracy":
        print_table(contenders, top1, agreement, None)
        return
    times = timings(contenders, images, args.rounds)
    print(f"{device.cpu_name()}, {args.threads} threads, {times.shape[1]} calls each")
    print_table(contenders, top1, agreement, times)
    plot(contenders, top1, np.median(times, axis=1), args)
    time.sleep(SPIN_SECONDS)
    device.report(args.bundle, args.runtime, args.threads, images)


if __name__ == "__main__":
    main()

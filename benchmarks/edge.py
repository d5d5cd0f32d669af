"""Accuracy and batch-1 latency of a ViT-B bundle's levels, beside other runtimes. Linux only.

    pip install -e ".[onnx]" --group evaluator
    python benchmarks/edge.py accuracy BUNDLE --images eval.csv --calibration calibration.csv
    python benchmarks/edge.py time BUNDLE --images eval.csv --calibration calibration.csv

`accuracy` takes about twenty minutes, may share the machine, and keeps each contender's answers
under a key of all that they depend on. `time` then needs an idle machine for two to three minutes,
and prints the table. Every contender starts from the same 224-pixel 8-bit image.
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
from peers import FLOAT, INT8, SIDE, Peers
from PIL import Image

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import list_images, load_samples
from keras_janus.runtime.registry import RUNTIMES, open_engine, usable_runtimes

LOWER_SIDES = 192, 160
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
    def load(name, side):
        run = made.all()[name](side)
        return lambda pixels: run(made.prepare(Image.fromarray(pixels), side))[0]

    photos = [entry.path for entry in list_images(args.calibration)][:CALIBRATION_IMAGES]
    made = Peers("ViT-B", args.threads, photos)
    wanted = [(name, SIDE) for name in made.all()] + [(args.smaller, s) for s in LOWER_SIDES]
    for name, side in wanted:
        key = f"{made.folder.name} {name} {side}"
        yield Contender("peer", name, side, None, key, key, functools.partial(load, name, side))


def ours(args):
    """Each ViT-B level on the chosen runtime. On another: unpruned, cost 0.5 and distilled."""
    bundle = args.bundle
    levels = [x for x in read_calibration(bundle).levels if not x.network.is_separate]
    engine = functools.cache(lambda name: open_engine(bundle, name, args.threads))

    def load(name, level):
        network = level.network
        run = functools.partial(engine(name).run, schedule=level.schedule, network=network.name)
        return lambda pixels: run(network.frame(pixels)).values

    half = min((x for x in levels if not x.network.name), key=lambda x: abs(x.cost - 0.5))
    trained = [level for level in levels if level.network.has_own_weights]
    for name in usable_runtimes(bundle):
        runtime, files = RUNTIMES[name], bundle.manifest.files
        for level in levels if name == args.runtime else (levels[0], half, *trained):
            stored = files.get(runtime.role_of(level.network)) or files[level.network.role]
            yield Contender(
                DISTILLED if level in trained else UNTRAINED,
                name,
                level.network.image_shape[0],
                level.cost,
                f"{stored.sha256} {runtime.release()} {level.key}",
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
    args = parser.parse_args()

    samples = load_samples(args.images, args.bundle.manifest, 10_000)
    images, labels = (
        [x.shot.pixels(args.bundle.manifest.model) for x in samples],
        [x.label for x in samples],
    )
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


if __name__ == "__main__":
    main()

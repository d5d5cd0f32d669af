"""Teaching and "unknown", beside weight imprinting.

    python benchmarks/teaching.py accuracy BUNDLE --train DIR --test DIR --others DIR --small SMALL
    python benchmarks/teaching.py corrections TAUGHT --test DIR
    python benchmarks/teaching.py classes BUNDLE --train DIR

BUNDLE holds an embedding model, TAUGHT is that after `teach`, and SMALL a bundle with MobileNetV3.
None is changed. `accuracy` runs each network once on each photo, keeps the features in `build/`,
and fits them as `teach` does. Every other test photo calibrates, and the rest are reported on.
`corrections` and `classes` need an idle machine. The last makes 1,000 classes, each of eight crops
of one photo.
"""

import argparse
import hashlib
import logging
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from device import cpu_name
from PIL import Image, ImageEnhance, ImageOps

import keras_janus as kj
from keras_janus.core.photo_record import unit
from keras_janus.core.task import SOFTMAX
from keras_janus.core.terminal import track
from keras_janus.media.folders import find_inputs
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE, SHARES, thresholds_of
from keras_janus.teaching.fitting import Examples, basis_of, fit

SHUFFLES, LEFT_OUT, FEW = 3, 12, 8


def photos(folder):
    return sorted(find_inputs(folder))


def features(bundle, paths, **rules):
    with kj.Client(bundle, **rules) as client:
        key = hashlib.sha256(repr([client.classify(paths[0]).model, rules]).encode())
        key.update(b"".join(path.read_bytes() for path in paths))
        if not (kept := Path("build", f"features-{key.hexdigest()[:16]}.npy")).exists():
            results = zip(track(paths, f"{bundle}"), client.classify_many(paths), strict=True)
            kept.parent.mkdir(exist_ok=True)
            np.save(kept, [unit(result.features) for _, result in results])
    return np.load(kept)


def ours(rows, classes):
    """Gives a function from features to answers and distances, and the uncalibrated limit."""
    examples = Examples(rows, classes, np.zeros(len(rows), bool), 0, 0, classes.max() + 1)
    head = fit(examples, basis_of(examples))

    def answer(tried):
        logits, distances, _ = zip(*(head.answer(x, None, SOFTMAX) for x in tried), strict=True)
        return np.argmax(logits, axis=1), np.array(distances)

    return answer, head.threshold(DEFAULT_KNOWN_SHARE)


def imprinting(rows, classes):
    """The cosine to each class's mean."""
    means = [rows[classes == x].mean(axis=0, dtype=np.float32) for x in range(classes.max() + 1)]

    def answer(tried):
        cosines = tried.astype(np.float32) @ unit(np.array(means)).T
        return cosines.argmax(axis=1), 1 - cosines.max(axis=1)

    return answer, np.nan


def figures(method, train, test, others, classes, truths):
    """By name, a share for each draw."""
    found, count = defaultdict(list), classes.max() + 1
    reported = np.arange(len(test)) % 2 == 1

    def taught(counts, order):
        """With so many random photos of each class, numbered in this order."""
        parts = [rng.permutation(np.flatnonzero(classes == x))[: counts[x]] for x in order]
        chosen, places = np.concatenate([np.sort(x) for x in parts]), np.full(count, -1)
        places[order] = np.arange(len(order))
        answer, limit = method(train[chosen], places[classes[chosen]])
        answers, distances = answer(test)
        return answers == places[truths], distances, answer(others)[1], limit

    def refused(name, distances, limit):
        found[name].append(np.mean(distances > limit) if np.isfinite(limit) else np.nan)

    rng, everything = np.random.default_rng(0), np.full(count, len(classes))
    right = taught(everything, np.arange(count))[0]
    found["All classes: top-1"], found["The same, on the reported half"] = (
        [right.mean()],
        [right[reported].mean()],
    )
    # Classes differ widely in how hard they are, so each is left out about equally often.
    shuffles = [rng.permutation(count) for _ in range(SHUFFLES)]
    for order in (np.roll(x, turn) for x in shuffles for turn in range(0, count, LEFT_OUT)):
        new = np.isin(truths, order[-LEFT_OUT:])
        before, distances, strangers, limit = taught(everything, order[:-LEFT_OUT])
        calibrated = np.interp(
            DEFAULT_KNOWN_SHARE, SHARES, thresholds_of(distances[~new & ~reported])
        )
        for how, at in (("Calibrated", calibrated), ("Not calibrated", limit)):
            refused(f"{how}: known refused", distances[~new & reported], at)
            refused(f"{how}: unknown classes refused", distances[new & reported], at)
            refused(f"{how}: other photos refused", strangers, at)
        for few in (1, 4, FEW):
            counts = everything.copy()
            counts[order[-LEFT_OUT:]] = few
            after = taught(counts, order)[0]
            found[f"{LEFT_OUT} added from {few}: top-1 on them"].append(after[new].mean())
            found[f"{LEFT_OUT} added from {few}: lost on the rest"].append(
                before[~new].mean() - after[~new].mean()
            )
        for classes_taught in (count, 10):
            right, distances, strangers, limit = taught(np.full(count, FEW), order[:classes_taught])
            known, name = np.isin(truths, order[:classes_taught]), f"{classes_taught} from {FEW}"
            found[f"{name}: top-1"].append(right[known].mean())
            refused(f"{name}: known refused", distances[known], limit)
            refused(f"{name}: other photos refused", strangers, limit)
    return found


def accuracy(args):
    sets = [photos(folder) for folder in (args.train, args.test, args.others)]
    names = sorted({path.parent.name for path in sets[0]})
    labels = [np.array([names.index(path.parent.name) for path in paths]) for paths in sets[:2]]
    large = [features(args.bundle, paths) for paths in sets]
    cheapest = min(level["cost"] for level in kj.Bundle(args.small).info()["levels"])
    small = [features(args.small, paths, cost=cheapest) for paths in sets]
    columns = [figures(*x, *labels) for x in ((ours, *large), (imprinting, *large))]
    columns.append(figures(imprinting, *small, *labels))
    print(
        "| % | Ours | Least, most | Imprinting | Imprinting on MobileNetV3 |\n" + "|---" * 5 + "|"
    )
    for name, own in columns[0].items():
        first, *peers = (f"{100 * np.mean(x[name]):.1f}".replace("nan", "") for x in columns)
        spread = f"{100 * min(own):.1f}, {100 * max(own):.1f}" * (len(own) > 1)
        print(f"| {name} | {first} | {spread} | {' | '.join(peers)} |")


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return 1e3 * (time.perf_counter() - started)


def like(path):
    image = Image.open(path).convert("RGB")
    return [
        ImageOps.crop(image, min(image.size) // 12),
        ImageOps.mirror(image),
        ImageEnhance.Brightness(image).enhance(0.7),
        image.rotate(8, Image.Resampling.BILINEAR),
    ]


def time_lessons(client, lessons):
    """Each lesson in turn with a plain frame."""
    laps = [(timed(client.classify, x[0]), timed(client.teach, *x)) for x in lessons]
    frames, taught = np.transpose(laps)
    frame, lesson = np.median(frames), np.median(taught)
    print(f"{len(laps)} lessons: a median of {lesson:.0f} ms, and at most {taught.max():.0f}")
    print(f"A frame takes {frame:.0f} ms, so a lesson takes {lesson / frame:.2f} frames")


def corrections(args, scratch):
    def right(items):
        results = client.classify_many(image for image, _ in items)
        return np.array([x.label == label for x, (_, label) in zip(results, items, strict=True)])

    labelled = [(path, path.parent.name) for path in photos(args.test)]
    copy = kj.Bundle(args.bundle).write_device_copy(scratch / "device")
    with kj.Client(copy, threads=args.threads) as client:
        wrong = [x for x, met in zip(labelled[::2], right(labelled[::2]), strict=True) if not met]
        tried = {
            "Those photos": wrong,
            "Those cropped, mirrored, darkened or turned": [
                (image, label) for path, label in wrong for image in like(path)
            ],
            "The other half": labelled[1::2],
        }
        before = {name: right(items).mean() for name, items in tried.items()}
        time_lessons(client, wrong)
        for name, items in tried.items():
            print(f"{name}: {before[name]:.1%} right before, and {right(items).mean():.1%} after")


def classes(args, scratch):
    rng, paths = np.random.default_rng(0), photos(args.train)
    for index, path in enumerate(paths[: args.classes]):
        (folder := scratch / "photos" / f"class {index}").mkdir(parents=True)
        image = Image.open(path).convert("RGB")
        for crop in range(FEW):
            box = np.tile(image.size, 2) * (rng.uniform(0, 0.25, 4) + np.array([0, 0, 0.75, 0.75]))
            image.crop(tuple(box)).save(folder / f"{crop}.jpg")
    copy = Path(kj.Bundle(args.bundle).write_device_copy(scratch / "device"))
    size = sum(path.stat().st_size for path in copy.iterdir())
    command = [sys.executable, "-m", "keras_janus", "teach", copy, "--images", scratch / "photos"]
    taken = timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    grown = (sum(path.stat().st_size for path in copy.iterdir()) - size) / 1e6
    shutil.rmtree(scratch / "photos")
    print(f"`teach`: {taken / 1e3:.0f} s, a peak of {peak:.0f} MB, and {grown:.0f} MB more on disk")
    with (
        kj.Client(args.bundle, threads=args.threads) as plain,
        kj.Client(copy, threads=args.threads) as client,
    ):
        laps = [[timed(x.classify, path) for x in (plain, client)] for path in paths[:40]]
        print("A frame: {:.1f} ms without lessons, {:.1f} with".format(*np.median(laps, axis=0)))
        time_lessons(client, [(path, f"class {x}") for x, path in enumerate(paths[:10])])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["accuracy", "corrections", "classes"])
    parser.add_argument("bundle", type=Path)
    for flag in ("--train", "--test", "--others", "--small"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.getLogger("keras_janus").setLevel(logging.ERROR)  # Each correction contradicts a class.
    print(cpu_name())
    if args.what == "accuracy":
        accuracy(args)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            {"corrections": corrections, "classes": classes}[args.what](args, Path(scratch))


if __name__ == "__main__":
    main()

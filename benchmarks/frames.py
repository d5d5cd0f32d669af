"""A cascade on real frames: a sure frame's time by its source, and the mean cost on hard photos.

    python benchmarks/frames.py BUNDLE --images eval.csv [--threads 2] [--agreement] [--hard DIR]

The times need an idle machine, or `--cpu-time` on one thread. Large frames are the photos enlarged,
with a camera's grain. Agreement is between the small network's answers from our reduced pixels and
from an exact resize. `--hard` takes 600 photos unlike calibration's. Each takes a minute.
"""

import argparse
import io
import itertools
import time
from pathlib import Path

import numpy as np
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import list_images
from keras_janus.runtime.registry import open_engine

REGION = (0.1, 0.1, 0.9, 0.9)
TIMED_PHOTOS, REPEATS, HARD_PHOTOS = 8, 10, 600
SIZES = {"720p": (1280, 720), "1080p": (1920, 1080)}
GRAIN = np.random.default_rng(0).normal(0, 4, (1080, 1920, 1)).round().astype(np.int16)


def enlarged(path, size):
    """The photo fills the frame's height, and is mirrored out to its width."""
    (width, height), photo = size, Image.open(path).convert("RGB")
    square = np.asarray(photo.resize((height, height), Image.Resampling.LANCZOS))
    sides = ((0, 0), ((width - height) // 2,) * 2, (0, 0))
    return (np.pad(square, sides, "reflect") + GRAIN[:height, :width]).clip(0, 255).astype("u1")


def sources(path):
    found = {"array, 256": (enlarged(path, (256, 256)), None)}
    found |= {f"array, {name}": (enlarged(path, size), None) for name, size in SIZES.items()}
    large = found["array, 1080p"][0]
    Image.fromarray(large).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return found | {
        "array, 1080p, region": (large, REGION),
        "array, 1080p, from BGR": (large[..., ::-1].copy()[..., ::-1], None),
        "PIL image, 1080p": (Image.fromarray(large), None),
        "JPEG, 1080p": (jpeg.getvalue(), None),
        "JPEG, 1080p, region": (jpeg.getvalue(), REGION),
        "the photo's file": (path, None),
    }


def sure_frames(client, paths, clock):
    sure = (path for path in paths if client.classify(path).top(1)[0]["probability"] > 0.8)
    times = {}
    for path in track(list(itertools.islice(sure, TIMED_PHOTOS)), "Timing"):
        for name, (source, region) in [*sources(path).items()] * REPEATS:
            started = clock()
            result = client.classify(source, region=region)
            if "second_pass" not in result.stages_ms:
                times.setdefault(name, []).append(1e3 * (clock() - started))
    print("| A sure frame from | ms | Times one of 256 pixels |\n|---|---|---|")
    for name, each in times.items():
        ms = np.median(each)
        print(f"| {name} | {ms:.1f} | {ms / np.median(times['array, 256']):.2f} |")


def agreement(bundle, paths):
    manifest = bundle.manifest
    small = next(network for network in manifest.networks if network.is_separate)
    engine = open_engine(bundle, threads=1, only=[small.name])

    def answer(pixels):
        return engine.run(small.frame(pixels), small.schedule, network=small.name).values.argmax()

    for name, size in SIZES.items():
        rows = []
        for path in track(paths, name):
            frame = enlarged(path, size)
            ours, exact = (
                DecodedImage(frame, manifest).pixels(small),
                small.preprocessing.fit(frame),
            )
            own = small.preprocessing.pixels(path)
            rows.append(list(map(answer, (ours, exact, own))))
        ours, exact, own = np.transpose(rows)
        print(
            f"{name}: agreement {np.mean(ours == exact):.1%}. With the photo itself: "
            f"{np.mean(ours == own):.1%}, and {np.mean(exact == own):.1%} after an exact resize"
        )


def hard_photos(bundle, paths, mean_cost, threads):
    with kj.Client(bundle.folder, mean_cost=mean_cost, threads=threads) as client:
        results = [client.classify(path) for path in track(paths, "Classifying")]
    spent = np.mean([result.cost for result in results])
    again = np.mean(["second_pass" in result.stages_ms for result in results])
    print(f"{len(paths)} hard photos: {spent:.4f} of {mean_cost}, with {again:.1%} second passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--hard", type=Path)
    parser.add_argument("--agreement", action="store_true")
    parser.add_argument("--mean-cost", type=float, default=0.125)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()

    def photos(source):
        return [entry.path for entry in list_images(source, label_column="none")]

    with kj.Client(args.bundle.folder, mean_cost=args.mean_cost, threads=args.threads) as client:
        clock = time.process_time if args.cpu_time else time.perf_counter
        sure_frames(client, photos(args.images), clock)
    if args.agreement:
        agreement(args.bundle, photos(args.images))
    if args.hard:
        hard_photos(args.bundle, photos(args.hard)[:HARD_PHOTOS], args.mean_cost, args.threads)


if __name__ == "__main__":
    main()

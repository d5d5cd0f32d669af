"""Top-1 on 16:9 frames that are cropped as a photo is, or stretched so that all is seen.

    python benchmarks/wide_frames.py BUNDLE LIST.csv BACKGROUND_VIDEO [--cost 0.02] [--photos 150]

The list has a file and a class's index on each row, after a heading.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import keras_janus as kj
from keras_janus.media.video import read_frames

FRAME, ITEM = (455, 256), (200, 200)
PLACES = {"fills the frame": None, "centre": (128, 28), "left edge": (0, 28)}


def frame_of(path, background, place):
    photo = Image.open(path).convert("RGB")
    if place is None:
        return ImageOps.fit(photo, FRAME)
    frame = background.copy()
    frame.paste(ImageOps.fit(photo, ITEM), place)
    return frame


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("bundle", "list", "background"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cost", type=float)
    parser.add_argument("--photos", type=int, default=150)
    args = parser.parse_args()
    rows = list(csv.reader(args.list.read_text().splitlines()))[1 : args.photos + 1]
    background = Image.fromarray(next(iter(read_frames(args.background)))[1]).resize(FRAME)
    truth = np.array([int(row[1]) for row in rows])
    with kj.Client(args.bundle, cost=args.cost, threads=1) as client:
        for name, place in PLACES.items():
            frames = [frame_of(args.list.parent / row[0], background, place) for row in rows]
            cropped, stretched = (
                np.mean([result.index for result in results] == truth)
                for results in (map(client.classify, frames), client.stream(frames))
            )
            print(f"{name}: cropped {cropped:.0%}, stretched {stretched:.0%}")


if __name__ == "__main__":
    main()

"""The data, and the bundles and folders that several suites share. Each is made once."""

import csv
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import command

MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
VIT_B, VIT_TI = "google/vit-base-patch16-224", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SMALL_COST = 0.02  # Only MobileNetV3 is this cheap, beside a base-sized ViT.
OWN_SETS = {
    "groceries": ("grocery/train", "grocery/eval"),
    "coins": ("few-shot/coins/train", "few-shot/coins/test"),
    "coffee": ("few-shot/coffee/train", "few-shot/coffee/test"),
}
LABELLED = 8


@dataclass(frozen=True)
class Workspace:
    data: Path
    folder: Path
    seed: int

    def made(self, name, make):
        """The path `name`, after `make` has filled it."""
        if not (path := self.folder / name).exists():
            make(scratch := self.fresh(f"unfinished/{name}"))
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.rename(path)
        return path

    def fresh(self, name, copy_of=None):
        """A path with nothing at it, or with a copy of a folder."""
        shutil.rmtree(path := self.folder / name, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copytree(copy_of, path) if copy_of else path

    def photos(self, folder):
        found = (self.data / folder).rglob("*")
        return sorted(x for x in found if x.suffix.lower() in (".jpg", ".jpeg", ".png"))

    def imagenet(self):
        """The photos to report on, and their classes."""
        with (listing := self.data / "imagenet-val/eval.csv").open() as file:
            _, *rows = csv.reader(file)
        return [listing.parent / name for name, _ in rows], np.array([int(x) for _, x in rows])

    def vit_b(self):
        """Behind MobileNetV3, with both runtimes, and calibrated."""

        def make(path):
            command("export", VIT_B, "--out", path, "--runtime", "onnx")
            command("add", path, MOBILENET)
            command("calibrate", path, "--images", self.data / "imagenet-val/calibration.csv")

        return self.made("vit-b", make)

    def vit_ti(self):
        return self.made("vit-ti", lambda path: command("export", VIT_TI, "--out", path))

    def split(self, name):
        """A folder with one set's photos in `labelled/`, `unlabelled/` and `reported/`."""
        train, test = map(self.photos, OWN_SETS[name])
        random, classes, sources = np.random.default_rng(self.seed), defaultdict(list), {}
        for photo in train:
            classes[photo.parent.name].append(photo)
        for label, photos in classes.items():
            for place in random.permutation(len(photos))[:LABELLED]:
                sources[f"labelled/{label}/{photos[place].name}"] = photos[place]
        order = np.random.default_rng(self.seed).permutation(len(test))
        for place, photo in enumerate(test[number] for number in order):
            half = "unlabelled" if place < len(test) // 2 else f"reported/{photo.parent.name}"
            sources[f"{half}/{place:04}{photo.suffix}"] = photo
        return self.copies(f"{name}/photos", sources)

    def own(self, name):
        return self.made(f"{name}/own", lambda path: self.create(name, path))

    def create(self, name, path):
        labelled, unlabelled = (self.split(name) / x for x in ("labelled", "unlabelled"))
        return command("create", path, "--images", labelled, "--unlabelled", unlabelled)

    def copies(self, name, sources):
        """A folder with each file of `sources` under its key."""

        def make(folder):
            for target, source in sources.items():
                (folder / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / target)

        return self.made(name, make)

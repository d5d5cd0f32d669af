"""The rules of lessons, as a seeded state machine against plain dictionaries.

A workshop teaches a full bundle, and a board gets it by every route. Both teach and forget, and the
board's folder is damaged and its writers killed. A client runs on the board all the while.
"""

import io
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.edge.updating import update_device
from tests.pages import ROOT
from tests.updates.support import site

LABELS = ["kiwi", "Kiwi", "pear", "plum", "fig"]
SHADES = 16


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Photos that are known by their colour. The odd ones are JPEGs, large enough to be reduced."""
    folder, paths = tmp_path_factory.mktemp("shelf"), []
    for number in range(SHADES):
        paths.append(folder / f"{number}.{'jpg' if number % 2 else 'png'}")
        pixels = np.random.default_rng(number).integers(-9, 9, (140, 150, 3)) + colour_of(number)
        Image.fromarray(pixels.astype(np.uint8)).save(paths[-1])
    return paths


def colour_of(number):
    return np.array([30 + 60 * (number % 4), 30 + 60 * (number // 4), 200 - 170 * (number % 3 > 0)])


def number_of(jpeg):
    mean = np.mean(Image.open(io.BytesIO(jpeg)), axis=(0, 1))
    return min(range(SHADES), key=lambda number: np.abs(colour_of(number) - mean).sum())


class Folder:
    """What a folder must hold: a label, in lower case, by each photo's number."""

    def __init__(self, path):
        self.path, self.bundle = path, kj.Bundle(path)
        self.own, self.published, self.former = {}, {}, None
        self.forgotten, self.forgotten_labels = set(), set()

    @property
    def lessons(self):
        shown = {k: x for k, x in self.published.items() if x not in self.forgotten_labels}
        return {k: x for k, x in shown.items() if k not in self.forgotten} | self.own

    def teach(self, number, label):
        self.own[number] = label.lower()
        self.forgotten.discard(number)
        self.forgotten_labels.discard(label.lower())

    def forget(self, numbers, label=None):
        earlier = {k for k, x in (self.former or {}).items() if x == label} - self.lessons.keys()
        self.forgotten |= {*numbers, *earlier}
        self.forgotten_labels |= {label}
        self.own = {k: x for k, x in self.own.items() if k not in numbers}


class Story:
    def __init__(self, seed, shelf, models, root):
        self.random, self.shelf, self.models, self.root = random.Random(seed), shelf, models, root
        self.workshop = Folder(shutil.copytree(models[0], root / "workshop"))
        self.board = Folder(Path(self.workshop.bundle.write_device_copy(root / "board")))
        self.client = kj.Client(self.board.path, threads=1)
        self.has_rolled_back = False
        self.pictures = {}  # A stretch of each stored JPEG, to look for on disk.

    def either(self):
        return self.random.choice([self.workshop, self.board])

    def teach(self):
        folder, label = self.either(), self.random.choice(LABELS)
        path = self.shelf[number := self.random.randrange(SHADES)]
        photo = self.random.choice([path, path.read_bytes(), np.asarray(Image.open(path))])
        if folder is self.board:
            self.client.teach(photo, label)
        else:
            folder.bundle.teach(path, label=label, threads=1)
        folder.teach(number, label)

    def teach_the_copies(self):
        """One is first moved to another class's folder."""
        if (folder := self.either()).own:
            folder.bundle.write_lessons(copies := folder.path.with_suffix(".copies"))
            moved, label = (
                self.random.choice(sorted(copies.glob("*/*"))),
                self.random.choice(LABELS),
            )
            (copies / label.lower()).mkdir(exist_ok=True)
            moved = moved.rename(copies / label.lower() / moved.name)
            for path in copies.glob("*/*"):
                folder.bundle.teach(path, label=path.parent.name, threads=1)
            folder.teach(number_of(moved.read_bytes()), label)

    def forget_a_label(self):
        if lessons := (folder := self.either()).lessons:
            label = self.random.choice(sorted(lessons.values()))
            numbers = [number for number in lessons if lessons[number] == label]
            assert folder.bundle.forget(label.upper()) == len(numbers)
            folder.forget(numbers, label)

    def forget_a_photo(self):
        if lessons := (folder := self.either()).lessons:
            number = self.random.choice(sorted(lessons))
            assert folder.bundle.forget(images=self.shelf[number]) == 1
            folder.forget([number])

    def export_another_model(self):
        kj.Bundle(self.random.choice(self.models)).export(self.workshop.path)

    def write_a_device_copy(self):
        self.workshop.bundle.write_device_copy(self.board.path)
        self.board.published = self.workshop.lessons

    def copy_over_the_board(self):
        self.workshop.bundle.write_device_copy(master := self.root / "master")
        assert not self.found_in(master)
        shutil.copytree(master, self.board.path, dirs_exist_ok=True)
        self.board.published, self.board.former = self.workshop.lessons, None

    def update(self):
        before = self.board.bundle.info()["model"]
        if self.random.random() < 0.5:
            self.board.bundle.update(self.workshop.path, force=self.has_rolled_back)
        else:
            with site(self.workshop.path) as server:
                self.board.bundle.update(server.url, force=self.has_rolled_back)
            if self.workshop.own:
                assert "lessons.sqlite" not in [request.name for request in server.asked]
        if self.board.bundle.info()["model"] != before:
            self.board.former = self.board.published
        self.board.published = self.workshop.lessons

    def roll_back(self):
        if self.board.former is not None:
            self.board.bundle.rollback()
            self.has_rolled_back = True
            self.board.published, self.board.former = self.board.former, None

    def delete_the_cache(self):
        shutil.rmtree(self.board.path / "lessons-cache", ignore_errors=True)

    def damage_and_repair(self):
        self.write_a_device_copy()
        told = self.board.bundle.info()
        name = self.random.choice(["manifest.json", *(file["name"] for file in told["files"])])
        (self.board.path / name).write_bytes((self.board.path / name).read_bytes()[:9])
        update_device(self.board.path, self.workshop.path)
        if name == "manifest.json":
            self.board.former = None

    def kill_a_lesson(self):
        number, label = self.random.randrange(SHADES), self.random.choice(LABELS)
        photo = shutil.copy(self.shelf[number], self.root / f"{label}{self.shelf[number].suffix}")
        script, step = ROOT / "tests" / "updates" / "interrupting.py", self.random.randrange(70)
        before = self.board.bundle.info()["model"]
        command = [sys.executable, script, "once", str(step), self.board.path, photo]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False)
        if self.board.bundle.info()["model"] == before:  # Nothing may be half done.
            self.check()
            self.client.teach(photo, label)
        self.board.teach(number, label)

    def found_in(self, folder):
        stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
        return {k for k, part in self.pictures.items() if any(part in each for each in stored)}

    def check(self):
        for folder in (self.workshop, self.board):
            told, labels = folder.bundle.info(), list(folder.lessons.values())
            counts = {label.lower(): count for label, count in told["lessons"].items()}
            assert len(counts) == len(told["classes"])
            assert counts == {label: labels.count(label) for label in labels}
            self.check_pictures(folder)
        for number, label in self.board.lessons.items():
            result = self.client.classify(self.shelf[number])
            assert (result.label.lower(), result.model) == (label, told["model"])

    def check_pictures(self, folder):
        copies = folder.path.with_suffix(".copies")
        if folder.own or any(copies.glob("*/*")):
            assert folder.bundle.write_lessons(copies) == len(folder.own)
        written = [(x.parent.name.lower(), x.read_bytes()) for x in copies.glob("*/*")]
        assert sorted((number_of(jpeg), x) for x, jpeg in written) == sorted(folder.own.items())
        self.pictures |= {number_of(jpeg): jpeg[-60:] for _, jpeg in written}
        assert self.found_in(folder.path) <= folder.own.keys()


STEPS = [
    *[Story.teach] * 6,
    *[Story.update] * 3,
    *[Story.roll_back] * 2,
    Story.teach_the_copies,
    Story.forget_a_label,
    Story.forget_a_photo,
    Story.export_another_model,
    Story.write_a_device_copy,
    Story.copy_over_the_board,
    Story.delete_the_cache,
    Story.damage_and_repair,
    Story.kill_a_lesson,
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 8))]
)
def test_any_story_keeps_the_rules(seed, shelf, embedders, tmp_path):
    story = Story(seed, shelf, embedders, tmp_path)
    for step in story.random.sample(STEPS * 2, 2 * len(STEPS)):
        print(step.__name__)
        step(story)
        story.check()
    story.client.close()

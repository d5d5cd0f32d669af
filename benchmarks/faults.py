"""Kills `export` and `calibrate` part-way, and makes their writes fail. Linux only.

    python benchmarks/faults.py

Each command runs over an existing tiny bundle. It is sent SIGKILL as soon as it has made its first
change to the folder, then its second, and so on; then it is run with a limit on the size of files,
which fails a write as a full disk does. After each, the bundle must give the former model's answer
or the new one's. It takes about three minutes. The exit status is 1 if a check fails.
"""

import itertools
import resource
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "data" / "checkpoints"
PICTURES = np.random.default_rng(0).integers(0, 256, (8, 48, 48, 3), np.uint8)


def command(*arguments):
    return [sys.executable, "-m", "keras_janus", *map(str, arguments)]


def answer(folder):
    """Reads every file of the bundle, and classifies with it."""
    bundle = BundleFolder.open(folder)
    for role in bundle.manifest.files:
        bundle.file(role)
    read_calibration(bundle)
    return tuple(kj.Client(folder).classify(PICTURES[0]).logits)


def killed(arguments, folder, changes):
    """False if the command ended before it had made that many changes."""
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        seen = set(folder.iterdir())
        while changes and child.poll() is None:
            before, seen = seen, set(folder.iterdir())
            changes -= seen != before
        child.kill()
    return not changes


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def check(arguments, former, folder, kills, limits):
    def restore():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(former, folder)

    restore()
    subprocess.run(arguments, check=True, capture_output=True)
    allowed, sound = {answer(former), answer(folder)}, True
    for changes in kills:
        restore()
        if not killed(arguments, folder, changes):
            break
        usable = answer(folder) in allowed
        print(f"{arguments[3]}, killed at change {changes}: usable {usable}", flush=True)
        sound &= usable
    for size in limits:
        restore()
        limit = partial(limit_files, size)
        done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=limit)
        usable, message = answer(folder) == answer(former), done.stderr.splitlines()[-1]
        print(f"{arguments[3]}, files under {size} bytes: usable {usable}; {message}", flush=True)
        sound &= usable and done.returncode != 0 and "Traceback" not in done.stderr
    return sound


def main():
    with tempfile.TemporaryDirectory() as scratch:
        former, folder, photos = (Path(scratch, name) for name in ("former", "bundle", "photos"))
        kj.export_bundle(kj.ViT.from_preset(CHECKPOINTS / "vit"), former)
        photos.mkdir()
        for index, picture in enumerate(PICTURES):
            Image.fromarray(picture).save(photos / f"{index}.png")
        export = command("export", CHECKPOINTS / "dinov2", "--out", folder)
        calibrate = command("calibrate", folder, "--images", photos)
        results = [
            check(export, former, folder, itertools.count(1), [1000, 100_000]),
            check(calibrate, former, folder, itertools.count(1, 6), [1000, 10_000]),
        ]
    sys.exit(0 if all(results) else "A check failed")


if __name__ == "__main__":
    main()

import importlib
import types

import numpy as np
import pytest
from PIL import Image

from keras_janus.training import loop
from keras_janus.training.photos import Photos

TIMED = (
    "core.saved_work",
    "training.distill",
    "training.finetune",
    "api",
    "cli.training",
)


class Killed(BaseException):
    pass


class Clock:
    """Each batch of images that is read takes a second, however busy the machine is."""

    Killed = Killed

    def __init__(self):
        self.seconds, self.kill_at = 0, None

    def tick(self):
        self.seconds += 1
        if self.seconds == self.kill_at:
            raise Killed


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    clock, read = Clock(), Photos.read
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Photos, "read", lambda *arguments: clock.tick() or read(*arguments))
    monkeypatch.setattr(loop, "product_dtype", lambda: "float32")
    for name in TIMED:
        module = importlib.import_module(f"keras_janus.{name}")
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.fixture(scope="session")
def paint():
    """Writes smooth random pictures, tinted by a colour."""

    def write(folder, count, tint=(0, 0, 0), seed=0):
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng([seed, *tint])
        for index in range(count):
            coarse = (random.integers(0, 256 - max(tint), (2, 2, 3)) + tint).astype(np.uint8)
            picture = Image.fromarray(coarse).resize((40, 40), Image.Resampling.BICUBIC)
            picture.save(folder / f"{index:03}.bmp")
        return folder

    return write

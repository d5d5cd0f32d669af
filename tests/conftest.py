import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["KERAS_JANUS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("KERAS_JANUS_TOKEN", None)


@pytest.fixture(scope="session")
def tiny_model():
    """Four blocks, 37 tokens and seven classes, with random weights."""
    return kj.ViT.from_preset(DATA / "checkpoints" / "vit")


@pytest.fixture(scope="session")
def tiny_expected():
    """Inputs of `tiny_model`, and the logits that transformers gave for them."""
    return dict(np.load(DATA / "checkpoints" / "vit" / "expected.npz"))


@pytest.fixture(scope="session")
def tiny_bundle(tiny_model, tmp_path_factory):
    return kj.export_bundle(tiny_model, tmp_path_factory.mktemp("bundle"), quantize=None)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of twelve smooth, distinct pictures."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(12):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
        coarse.resize((96, 64), Image.Resampling.BICUBIC).save(folder / f"{index:02}.png")
    return folder


@pytest.fixture(scope="session")
def photo(photos):
    return photos / "00.png"


def _text(argument):
    return os.fspath(argument) if isinstance(argument, os.PathLike) else str(argument)


@pytest.fixture(scope="session")
def cli():
    """Runs `keras-janus` in a process of its own."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "keras_janus", *map(_text, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run

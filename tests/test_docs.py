"""Runs the Python snippets of the README and the docs, with tiny models in place of large ones."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.cloud.process import ServerProcess
from tests.video.films import write

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALLER = {
    "google/vit-base-patch16-224": str(CHECKPOINTS / "vit"),
    "facebook/dinov2-small": str(CHECKPOINTS / "dinov2"),
    "google/siglip-base-patch16-224": str(CHECKPOINTS / "siglip"),
    "my-videomae/": str(CHECKPOINTS / "videomae"),
    "minutes=30": "minutes=0.001",
    "minutes=45": "minutes=0.001",
    "num_layers=24": "num_layers=1",
    "num_layers=6": "num_layers=1",
    "hidden_dim=1024": "hidden_dim=32",
    "keras.applications.ResNet50(weights=None)": (
        "keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 3)])"
    ),
}
# tests/ecosystem covers this one, where KerasHub and KerasCV can be imported.
NEEDS_AN_EXTRA = "ViT.from_keras("


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with ServerProcess(tiny_bundle, "--engine", "litert") as running:
        yield running


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, server, tiny_bundle, photo, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bundle, "bundle")
    shutil.copy(photo, "cat.jpg")
    for label in ("cat", "dog"):
        shutil.copytree(photo.parent, f"photos/{label}")
    for name in ("a.mp4", "b.mov", "video.mp4"):
        write(tmp_path / name, 20)
    # What the pages take the reader to have already.
    names = {
        "model": kj.ViT((8, 8, 3), 4, 1, 1, 8, num_classes=2),
        "x": np.zeros((16, 8, 8, 3), np.float32),
        "y": np.arange(16) % 2,
        "loss": "sparse_categorical_crossentropy",
        "labels": ["cat", "dog"],
        "paths": ["cat.jpg"] * 2,
        "targets": np.arange(2),
        "mask": np.ones(4),
        "tokens": 8,
        "grad_accum_steps": 2,
    }
    for code in snippets(page):
        for large, small in (SMALLER | {"127.0.0.1:8000": f"127.0.0.1:{server.port}"}).items():
            code = code.replace(large, small)
        if NEEDS_AN_EXTRA not in code:
            exec(compile(code, page.name, "exec"), names)
    assert "No answer from" not in caplog.text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_docstring_examples():
    sources = [p for p in (ROOT / "keras_janus").rglob("*.py") if ">>> " in p.read_text()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results
    assert [result for result in results if result.failed or not result.attempted] == []

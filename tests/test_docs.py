"""Runs the docs' Python blocks and the docstrings' examples, and checks commands and links."""

import doctest
import importlib
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.app import app
from keras_janus.cloud.server import ServerProcess
from keras_janus.teaching.copying import write_device_copy
from tests.pages import (
    ADDRESS,
    PAGES,
    ROOT,
    blocks,
    commands,
    outages,
    smaller,
    write_small_network,
)
from tests.video.films import write

# tests/ecosystem covers this one, where KerasHub and KerasCV can be imported.
NEEDS_AN_EXTRA = "ViT.from_keras("
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "keras_janus").rglob("*.py"))
    if ">>> " in path.read_text()
]


def for_pages(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def files(tiny_bundle, photos, tmp_path_factory):
    """What the pages take the reader to have already."""
    folder = tmp_path_factory.mktemp("reader")
    shutil.copytree(tiny_bundle, folder / "bundle")
    write_device_copy(BundleFolder.open(tiny_bundle), folder / "device")
    for index, photo in enumerate(sorted(photos.iterdir())):
        (parent := folder / "photos" / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, parent)
    shutil.copy(photo, folder / "cat.jpg")
    for name in ("more-photos", "test-photos"):
        shutil.copytree(photos, folder / name)
    write_small_network(folder)
    for name in ("a.mp4", "b.mov", "video.mp4"):
        write(folder / name, 20)
    return folder


@pytest.fixture
def _among_the_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))


@pytest.fixture(scope="module")
def address():
    """Gives the address of a server for the model that is now in `bundle/`."""
    servers = {}

    def find():
        if (key := BundleFolder.open("bundle").manifest.model_hash) not in servers:
            server = ServerProcess(Path("bundle").resolve(), "--engine", "litert")
            servers[key] = stack.enter_context(server)
        return f"127.0.0.1:{servers[key].port}"

    with ExitStack() as stack:
        yield find


@pytest.mark.slow
@for_pages(filter(blocks, PAGES))
@pytest.mark.usefixtures("_among_the_files")
def test_python_blocks_run(page, address, caplog):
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
    for code in blocks(page):
        if ADDRESS in code:
            code = code.replace(ADDRESS, address())
        if NEEDS_AN_EXTRA not in code:
            exec(compile(smaller(code), page.name, "exec"), names)
    assert outages(caplog.text) == []


@for_pages(filter(commands, PAGES))
def test_commands_parse(page):
    for arguments in commands(page):
        app.parse_args(arguments)


@for_pages(PAGES)
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        path = page.parent / target if target else page
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
        return anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads(*link)] == []


def test_each_public_name_has_an_example_that_uses_it():
    def is_shown(name):
        examples = doctest.DocTestParser().get_examples(getattr(kj, name).__doc__ or "")
        return any(re.search(rf"\b{name}\b", example.source) for example in examples)

    assert [name for name in kj.__all__ if not is_shown(name)] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
@pytest.mark.usefixtures("_among_the_files")
def test_docstring_examples_run(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(importlib.import_module(name)):
        for example in test.examples:
            assert doctest.SKIP not in example.options, test.name
            example.source = smaller(example.source)
        runner.run(test)
    assert runner.tries
    assert not runner.failures

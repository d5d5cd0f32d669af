"""Runs the commands of the tutorial, then of the overview, on tiny models."""

import re
import shutil
from contextlib import ExitStack

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from tests.cli.support import invoke
from tests.pages import ADDRESS, ROOT, commands, outages, write_small_network
from tests.video.films import write

# A second is a batch of images here. With no more than this, `finetune` trains only the head.
MINUTES = {"finetune": "0.1", "distill": "4"}


def test_from_photos_to_a_camera(paint, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for seed, (name, count) in enumerate(
        {"photos": 20, "more-photos": 4, "test-photos": 4}.items()
    ):
        paint(tmp_path / name / "cat", count, (120, 0, 0), seed)
        paint(tmp_path / name / "dog", count, (0, 0, 120), seed)
    shutil.copy("test-photos/cat/000.bmp", "cat.jpg")
    write(tmp_path / "video.mp4", 40)
    write_small_network(tmp_path)

    printed, address = {}, None
    with ExitStack() as stack:
        for page in ("tutorial.md", "index.md"):
            for name, *arguments in commands(ROOT / "docs" / page):
                if name == "serve":
                    # Any free port, and the engine that starts fastest.
                    server = ServerProcess(*arguments, "--engine", "litert")
                    address = f"127.0.0.1:{stack.enter_context(server).port}"
                    continue
                if name in MINUTES:
                    arguments[arguments.index("--minutes") + 1] = MINUTES[name]
                arguments = [x.replace(ADDRESS, address) if ADDRESS in x else x for x in arguments]
                done = invoke([name, *arguments], catch_exceptions=False)
                assert done.exit_code == 0, done.stdout
                printed.setdefault(name, []).append(done.stdout)

    assert re.match(r"cat.jpg: cat ", printed["classify"][0])
    assert "start" in printed["watch"][0]
    assert len(list(tmp_path.glob("lessons/*/*.jpg"))) == 41
    assert kj.Bundle("own").evaluate("test-photos", cost=1)[0]["top1"] >= 7 / 8
    assert (tmp_path / "report.html").exists()
    tuned = kj.Bundle("tuned")
    assert (tuned.info()["labels"], tuned.info()["teachable"]) == (["cat", "dog"], True)
    assert tuned.evaluate("test-photos", mean_cost=0.25)[0]["top1"] >= 7 / 8

    levels = read_calibration(BundleFolder.open("device")).levels
    assert all(level.quality.known for level in levels)
    assert str(levels[-1].network) == "mobilenetv3_large_100_ra_in1k"
    assert outages(caplog.text) == []

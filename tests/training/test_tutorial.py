"""Runs the commands of the tutorial, then of the situations, on a tiny model."""

import re
import shutil
from contextlib import ExitStack

from typer.testing import CliRunner

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.app import app
from keras_janus.cloud.process import ServerProcess
from tests.pages import ADDRESS, ROOT, commands, outages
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
    write(tmp_path / "video.mp4", 5)

    printed, address = {}, None
    with ExitStack() as stack:
        for page in ("tutorial.md", "situations.md"):
            for name, *arguments in commands(ROOT / "docs" / page):
                if name == "serve":
                    # Any free port, and the engine that starts fastest.
                    server = ServerProcess(*arguments, "--engine", "litert")
                    address = f"127.0.0.1:{stack.enter_context(server).port}"
                    continue
                if name in MINUTES:
                    arguments[arguments.index("--minutes") + 1] = MINUTES[name]
                arguments = [x.replace(ADDRESS, address) if ADDRESS in x else x for x in arguments]
                done = CliRunner().invoke(app, [name, *arguments], catch_exceptions=False)
                assert done.exit_code == 0, done.output
                printed.setdefault(name, []).append(done.stdout)

    device = BundleFolder.open("device")
    assert device.manifest.labels == ("cat", "dog")
    levels = read_calibration(device).levels
    assert all(level.quality.known for level in levels)
    assert any(str(level.network).startswith("distilled") for level in levels)
    answers = re.findall(r"test-photos/(\w+)/\S+: (\w+)", "".join(printed["classify"]))
    assert len(answers) == 8
    assert sum(truth == label for truth, label in answers) >= 7
    assert all(re.match(r"0\.00 s: (cat|dog) ", lines) for lines in printed["watch"])
    assert (tmp_path / "report.html").exists()
    assert outages(caplog.text) == []

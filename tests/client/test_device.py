import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from keras_janus.bundle.device import DEVICE_REQUIREMENTS
from keras_janus.bundle.folder import BundleFolder
from keras_janus.teaching.copying import write_device_copy

NO_KERAS = """
import sys, keras_janus as kj
kj.Client(sys.argv[1], deadline_ms=100).classify(sys.argv[2])
print([name for name in ("keras", "tensorflow") if name in sys.modules])
"""


def test_the_client_imports_neither_keras_nor_tensorflow(tiny_bundle, photo):
    command = [sys.executable, "-c", NO_KERAS, tiny_bundle, photo]
    assert subprocess.check_output(command, text=True).strip() == "[]"


def test_the_devices_requirements_are_the_packages_own():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(DEVICE_REQUIREMENTS) <= set(project["dependencies"])


def test_the_device_copy_overwrites_nothing_of_the_users(tiny_bundle, tmp_path):
    other = shutil.copytree(tiny_bundle, tmp_path / "other")
    with pytest.raises(ValueError, match="full bundle"):
        write_device_copy(BundleFolder.open(tiny_bundle), other)
    assert BundleFolder.open(other).file("cloud").exists()
    for name in ("README.md", "keras_janus-0.1.0-py3-none-any.whl"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="README"):
        write_device_copy(BundleFolder.open(tiny_bundle), tmp_path)


@pytest.mark.slow
def test_the_device_copy_installs_and_talks_to_a_server(tiny_bundle, server, photo, tmp_path):
    device, tools = tmp_path / "device", tmp_path / "venv" / "bin"
    write_device_copy(BundleFolder.open(tiny_bundle), device)
    assert not list(device.glob("*.keras"))
    subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)

    def run(tool, *arguments):
        return subprocess.run(
            [tools / tool, *arguments], cwd=device, capture_output=True, text=True
        )

    installed = run("pip", "install", "-r", "requirements.txt")
    assert installed.returncode == 0, installed.stderr
    assert run("python", "-c", "import tensorflow").returncode == 1
    split = ["classify", ".", photo, "--point", "2", "--json"]
    done = run("keras-janus", *split, "--server", server.url)
    assert json.loads(done.stdout)["answered_by"] == "cloud"
    assert "device copy" in run("keras-janus", *split).stderr

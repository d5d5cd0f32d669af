"""Each release's own code, taken from git, as a device of today's bundle and server."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj

DEVICE = """
import json, sys, keras_janus as kj
assert kj.__file__.startswith(sys.argv[1]), kj.__file__
bundle, url, photo = sys.argv[2:]
rows = [kj.Client(bundle).classify(photo)]
for point, codec in [(0, "lzw"), (2, "float32")]:
    with kj.Client(bundle, url, point=point, codec=codec) as client:
        results = (client.classify(photo) for _ in range(500))
        rows.append(next(result for result in results if result.answered_by == "cloud"))
print(json.dumps([result.logits.tolist() for result in rows]))
"""


@pytest.fixture(params=["401934b", "7d42461"])
def released(request, tmp_path):
    """Runs Python code on that release."""
    command = ["git", "archive", request.param, "keras_janus"]  # A clone must have its history.
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(tmp_path, filter="data")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "KERAS_JANUS_CACHE": str(tmp_path)}

    def run(code, *arguments):
        command = [sys.executable, "-c", code, tmp_path, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.fixture(scope="module")
def calibrated(tiny_bundle, photos, tmp_path_factory):
    folder = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("calibrated") / "bundle")
    kj.Bundle(folder).calibrate(photos, max_images=8, threads=1)
    return folder


def test_it_opens_a_new_bundle_and_talks_to_the_server(
    released, calibrated, url, photo, photo_logits
):
    done = released(DEVICE, calibrated, url, photo)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), photo_logits.repeat(3, axis=0), atol=1e-4)


def test_it_refuses_a_bundle_with_an_added_network_by_name(released):
    bundle = Path(__file__).parents[1] / "data" / "formats" / "networks-3" / "bundle"
    done = released("import sys, keras_janus as kj; kj.Client(sys.argv[2])", bundle)
    assert "has format version 3" in done.stderr
    assert "Upgrade" in done.stderr

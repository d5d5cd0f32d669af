"""Each release's own code, taken from git, as a device of today's server."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.migrate import VERSION
from tests.server.support import RELEASED

DEVICE = """
import json, sys, keras_janus as kj
assert kj.__file__.startswith(sys.argv[1]), kj.__file__
bundle, url, photo = sys.argv[2:]
rows = [kj.Client(bundle).classify(photo)]
for point, codec in [(0, "lzw"), (1, "float32")]:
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


def test_with_its_own_bundle_it_talks_to_the_server(released, gated, photo):
    done = released(DEVICE, RELEASED / "bundle", gated(RELEASED / "bundle").url, photo)
    assert done.returncode == 0, done.stderr
    with kj.Client(RELEASED / "bundle", threads=1) as client:
        wanted = client.classify(photo).logits
    np.testing.assert_allclose(json.loads(done.stdout), [wanted] * 3, atol=1e-4)


def test_it_refuses_a_new_bundle_by_name(released, tiny_bundle):
    done = released("import sys, keras_janus as kj; kj.Client(sys.argv[2])", tiny_bundle)
    assert f"has format version {VERSION}" in done.stderr
    assert "Upgrade" in done.stderr

"""Each release's own code, taken from git, as a device of today's bundle and server."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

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


@pytest.mark.parametrize("release", ["401934b", "7d42461"])
def test_it_opens_a_new_bundle_and_talks_to_the_server(
    tiny_bundle, url, photo, photo_logits, tmp_path, release
):
    command = ["git", "archive", release, "keras_janus"]  # This needs a clone with its history.
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(tmp_path, filter="data")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "KERAS_JANUS_CACHE": str(tmp_path)}
    device = [sys.executable, "-c", DEVICE, tmp_path, tiny_bundle, url, photo]
    printed = subprocess.check_output(device, cwd=tmp_path, env=environment)
    np.testing.assert_allclose(json.loads(printed), photo_logits.repeat(3, axis=0), atol=1e-4)

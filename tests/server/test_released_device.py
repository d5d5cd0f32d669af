"""The first release's own code, taken from git, as a device of today's bundle and server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

RELEASE = "401934b"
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


def test_it_opens_a_new_bundle_and_talks_to_the_server(
    tiny_bundle, url, photo, photo_logits, tmp_path
):
    command = f"git archive {RELEASE} keras_janus | tar -x -C {tmp_path}"
    subprocess.run(command, shell=True, cwd=Path(__file__).parents[2], capture_output=True)
    if not (tmp_path / "keras_janus").exists():
        pytest.skip("needs the repository's history")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "KERAS_JANUS_CACHE": str(tmp_path)}
    device = [sys.executable, "-c", DEVICE, tmp_path, tiny_bundle, url, photo]
    printed = subprocess.check_output(device, cwd=tmp_path, env=environment)
    np.testing.assert_allclose(json.loads(printed), photo_logits.repeat(3, axis=0), atol=1e-4)

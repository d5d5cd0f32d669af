"""Whenever an update or a rollback stops, the device has the old model or the new one."""

import os
import resource
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.manifest import BundleError
from keras_janus.edge.updating import roll_back, update_device
from tests.pages import ROOT
from tests.updates.support import NEW, OLD, assert_answers_as, contents, picture

EVERY_STEP = [
    pytest.param(command, fault, 1, marks=pytest.mark.slow)
    for command in ("update", "rollback")
    for fault in ("kill", "full")
]


@pytest.mark.parametrize(("command", "fault", "stride"), [("update", "kill", 23), *EVERY_STEP])
def test_at_each_file_system_call(embedders, keras_models, tmp_path, command, fault, stride):
    device, out, frame = tmp_path / "device", tmp_path / "out", picture("green")
    device.mkdir()
    for source in (OLD, embedders[0]):  # So that there is an older model to delete.
        update_device(device, source)
    with kj.Client(device, threads=1) as client:
        client.teach(picture("red"), "red")
        if command == "rollback":
            update_device(device, embedders[1])
        client.teach(frame, "green")
    source = [embedders[1]] * (command == "update")
    script = Path(__file__).with_name("interrupting.py")
    subprocess.run(
        [sys.executable, script, fault, str(stride), device, out, *source],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        check=True,
    )
    expected = {x.output_shape[-1]: x(x.preprocess(frame))[0] for x in keras_models}
    whole, widths = contents(out / "whole", cache=bool(source)).keys(), []
    for stopped in sorted(out.glob("[0-9]*"), key=lambda path: int(path.name)):
        with kj.Client(stopped, threads=1) as client:
            result = client.classify(frame)
        widths.append(len(result.features))
        np.testing.assert_allclose(result.features, expected[widths[-1]], atol=1e-4)
        assert result.label == "green"
        if source:
            update_device(stopped, *source)
        else:
            with suppress(BundleError):  # It may be rolled back already.
                roll_back(stopped)
        # A basis only makes the next lesson quicker, which writes it again.
        unwritten = {name for name in whole if "/basis-" in name and fault == "full"}
        assert contents(stopped, cache=bool(source)).keys() | unwritten == whole, stopped
    assert {*widths} == {*expected}
    assert fault == "full" or widths == sorted(widths, reverse=not source)
    print(f"{command}, {fault}: {len(widths) - 1} steps")


def test_a_real_limit_on_the_size_of_files(device):
    before = contents(device)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "keras_janus", "update", device, "--from", NEW],
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.endswith(f"Cannot update {device}: File too large\n")
    assert contents(device) == before
    assert_answers_as(device, OLD)

"""`Client.stream` and `keras-janus watch`, with a real bundle."""

import itertools
import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.media.video import read_frames
from tests.streams.support import eventually, released
from tests.video.films import write

WATCH = [sys.executable, "-m", "keras_janus", "watch"]


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Six plain colours, each for five frames."""
    colours = ["red", "blue", "white", "black", "green", "yellow"]
    frames = [np.asarray(Image.new("RGB", (64, 48), c)) for c in colours for _ in range(5)]
    return write(tmp_path_factory.mktemp("films") / "film.ts", frames)


@pytest.fixture(scope="module")
def expected(tiny_bundle, film):
    with kj.Client(tiny_bundle) as client:
        return [client.classify(frame) for _, frame in read_frames(film)]


def test_a_stream_answers_as_classify_does(tiny_bundle, photos):
    paths = sorted(photos.iterdir())
    with kj.Client(tiny_bundle, cost=0.6) as client:
        for path, result in zip(paths, client.stream(paths), strict=True):
            np.testing.assert_array_equal(result.logits, client.classify(path).logits)


def test_closing_the_client_releases_its_streams(tiny_bundle, photo):
    with kj.Client(tiny_bundle) as client:
        stream = client.stream(itertools.repeat(photo))
        next(stream)
    eventually(released)
    assert list(stream) == []


def test_json_lines_from_standard_input(tiny_bundle, film, expected):
    command = [*WATCH, tiny_bundle, "-", "--json", "--skip-unchanged"]
    done = subprocess.run(command, input=film.read_bytes(), capture_output=True, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["label"] for row in rows] == [result.label for result in expected]
    assert [row["seconds"] for row in rows] == pytest.approx(np.arange(30) / 30, abs=1e-3)
    assert [i for i, row in enumerate(rows) if not row["reused"]] == [0, 5, 10, 15, 20, 25]
    assert b"30 answered, 24 reused, 0 dropped" in done.stderr


def test_changes_prints_each_new_label_once(cli, tiny_bundle, film, expected):
    labels = [label for label, _ in itertools.groupby(result.label for result in expected)]
    lines = cli("watch", tiny_bundle, film, "--changes").stdout.splitlines()
    assert [line.split()[2] for line in lines] == labels
    assert len(labels) > 1


def test_ctrl_c_ends_the_live_line_while_the_source_is_silent(tiny_bundle, film):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*WATCH, tiny_bundle, "-", "--live"],
        stdin=subprocess.PIPE,
        stdout=terminal,
        stderr=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        process.stdin.write(film.read_bytes())
        process.stdin.flush()
        drawn = b""
        while drawn.count(b" s: ") < 2:
            drawn += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert process.stderr.read().splitlines()[-1].startswith(b"Frames: ")
    os.close(screen)
    assert b"\n" not in drawn

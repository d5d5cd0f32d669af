import json
import shutil

import numpy as np
import pytest

import keras_janus as kj


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_one_bad_file_does_not_stop_the_rest(cli, tiny_model, tiny_bundle, photo, tmp_path):
    shutil.copy(photo, tmp_path / "b 猫.JPG")
    (tmp_path / "a.jpg").touch()
    (tmp_path / "notes.txt").write_text("stray")
    done = cli("classify", tiny_bundle, tmp_path, tmp_path / "gone.png", "--json", status=1)
    empty, good, gone = records(done)
    assert "a.jpg: it is empty" in empty["error"]
    assert "gone.png" in gone["error"]
    assert good["index"] == np.argmax(tiny_model(tiny_model.preprocess(photo)))
    assert (good["point"], good["answered_by"], good["bytes_sent"]) == (5, "edge", 0)
    assert done.stderr == ""


@pytest.mark.slow
def test_export_then_split_in_one_process(cli, tiny_model, photo, tmp_path):
    tiny_model.save(tmp_path / "m.keras")
    cli("export", tmp_path / "m.keras", "--out", tmp_path / "b", "--quantize", "none")
    (row,) = records(cli("classify", tmp_path / "b", photo, "--point", 2, "--alpha", 1, "--json"))
    odds = np.exp(kj.prune(tiny_model, 1.0)(tiny_model.preprocess(photo))[0])
    assert row["top"][0]["probability"] == pytest.approx(odds.max() / odds.sum(), abs=1e-4)
    assert (row["point"], row["answered_by"]) == (2, "cloud")
    assert row["bytes_sent"] > 25 * 32 * 4


def test_both_halves_in_one_process_send_an_image_whole_and_late(
    cli, tiny_bundle, tiny_model, photo
):
    flags = "--point", 0, "--deadline-ms", 1e-3, "--json"
    (row,) = records(cli("classify", tiny_bundle, photo, *flags))
    odds = np.exp(tiny_model(tiny_model.preprocess(photo))[0])
    assert row["top"][0]["probability"] == pytest.approx(odds.max() / odds.sum(), abs=1e-4)
    assert (row["codec"], row["answered_by"], row["late"]) == ("lzw", "cloud", True)


def test_profile(cli, tiny_bundle):
    (profile,) = records(cli("profile", tiny_bundle, "--json"))
    assert {"preprocess", "embed", "attend", "prune", "mlp", "head"} <= profile["stages"].keys()
    assert profile["token_codecs"]["float32"]["size"]["slope"] == pytest.approx(32 * 4 + 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--point", 9], "0 (cloud only) to 5"),
        (["--alpha", 7], "alpha=7"),
        (["--deadline-ms", -1], "positive"),
        (["--server", "nonsense"], "http://"),
    ],
)
def test_mistakes_get_one_line(cli, tiny_bundle, photo, flags, message):
    (line,) = cli("classify", tiny_bundle, photo, *flags, status=1).stderr.splitlines()
    assert message in line


def test_not_a_bundle(cli, photo, tmp_path):
    assert "is not a bundle" in cli("classify", tmp_path, photo, status=1).stderr

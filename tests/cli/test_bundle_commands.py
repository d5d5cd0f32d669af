"""`export`, `info` and `profile`, run in this process, which has TensorFlow loaded already."""

import json
import shutil

import numpy as np
import pytest

from keras_janus.bundle.folder import BundleFolder
from keras_janus.export import bundles
from keras_janus.runtime.registry import open_engine
from tests.cli.support import invoke
from tests.conftest import DATA
from tests.server.support import RELEASED, altered_bundle


def run(*arguments):
    result = invoke(arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stdout
    return result.stdout


def test_a_bundle_is_copied_without_converting_again(tmp_path, monkeypatch):
    monkeypatch.delattr(bundles, "store_stages")
    source = BundleFolder.open(RELEASED / "bundle")
    run("export", source.folder, "--out", tmp_path / "full")
    run("export", tmp_path / "full", "--device-out", tmp_path / "device")
    assert BundleFolder.open(tmp_path / "full").manifest == source.manifest
    device = BundleFolder.open(tmp_path / "device")
    assert device.manifest.files.keys() == {"edge", "calibration", "codec"}
    assert device.file("edge").read_bytes() == source.file("edge").read_bytes()
    with pytest.raises(ValueError, match="is a device copy"):
        run("export", device.folder, "--out", tmp_path / "full")
    with pytest.raises(ValueError, match="no cloud file"):
        run("export", device.folder, "--runtime", "onnx")


def test_a_runtime_is_added_to_a_released_bundle(tmp_path):
    folder = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle")
    before, stored = BundleFolder.open(folder).manifest, np.load(RELEASED / "expected.npz")
    run("export", folder, "--runtime", "onnx")
    bundle = BundleFolder.open(folder)
    assert before.files.items() < bundle.manifest.files.items()
    logits = open_engine(bundle, "onnx").run(before.model.frame(stored["picture"]), before.schedule)
    np.testing.assert_allclose(logits.values, stored["logits"], atol=1e-4)
    profiles = map(json.loads, run("profile", folder, "--json", "--threads", 1).splitlines())
    assert [profile["engine"] for profile in profiles] == ["litert", "onnx"]


def test_prompts_make_a_classifier(tmp_path):
    pytest.importorskip("tokenizers")
    (prompts := tmp_path / "prompts.txt").write_text("five: w5 w6\nseven: w7\n")
    run("export", DATA / "checkpoints" / "siglip", "--prompts", prompts, "--out", tmp_path / "b")
    told = json.loads(run("info", tmp_path / "b", "--json"))
    assert (told["labels"], told["output_kind"]) == (["five", "seven"], "sigmoid")
    assert (told["quantize"], told["format_version"]) == ("int8", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["some/model"], "--out must name"),
        (["bundle"], "is a bundle already"),
        (["bundle", "--quantize", "int8"], "would discard"),
        (["bundle", "--runtime", "tvm"], "runtime='tvm'"),
        (["bundle", "--prompts", "p.txt"], "SigLIP or CLIP"),
    ],
)
def test_a_mistaken_export_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "bundle", tmp_path / "bundle").parent)
    with pytest.raises(ValueError, match=message):
        run("export", *arguments)


def test_info_gives_measured_figures_and_no_others(tiny_bundle):
    (file,) = (RELEASED / "bundle").glob("calibration-*.json")
    stored, told = json.loads(file.read_text()), json.loads(run("info", file.parent, "--json"))
    assert [x["agreement"] for x in told["levels"][1:]] == [
        x["quality"]["agreement"] for x in stored["ladder"][1:]
    ]
    assert told["levels"][-1]["images"] == stored["held_out_images"]
    unmeasured = json.loads(run("info", tiny_bundle, "--json"))["levels"]
    assert {level["agreement"] for level in unmeasured[1:]} == {None}
    assert "No level is measured" in run("info", tiny_bundle)


def test_info_keeps_labels_as_text_and_finds_damage(tmp_path):
    folder = altered_bundle(RELEASED / "bundle", tmp_path, labels=("a\x1b[2J", "b\nc", "d"))
    assert r"a\x1b[2J; b\nc; d" in run("info", folder)
    next(folder.glob("calibration-*")).write_text("{}")
    with pytest.raises(ValueError, match=r"calibration-\w+\.json does not match"):
        run("info", folder)

"""`export`, `info` and `profile`, run in this process, which has TensorFlow loaded already."""

import json
import re
import shutil

import keras
import numpy as np
import pytest

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.migrate import VERSION
from keras_janus.export import bundles
from keras_janus.runtime.registry import open_engine
from tests.cli.support import invoke
from tests.conftest import DATA
from tests.make_trained_fixtures import paint
from tests.server.support import RELEASED, altered_bundle
from tests.workflow.support import RELEASED as TRAINED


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
    assert (told["quantize"], told["format_version"]) == ("int8", VERSION)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["some/model"], "--out must name"),
        (["bundle"], "is a bundle already"),
        (["bundle", "--quantize", "int8"], "would discard"),
        (["bundle", "--runtime", "tvm"], "runtime='tvm'"),
        (["bundle", "--prompts", "p.txt"], "SigLIP or CLIP"),
        (["bundle", "--preprocessing", "tf"], "keeps its preprocessing"),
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
    done = invoke(["info", folder])
    assert re.search(r"calibration-\w+\.json does not match", str(done.exception))
    assert re.search(r"Damaged: +calibration-\w+\.json\n", done.stdout)


def test_info_shows_one_hash_and_no_file_names(tmp_path):
    folder = shutil.copytree(TRAINED / "bundle", tmp_path / "bundle")
    text, told = run("info", folder), json.loads(run("info", folder, "--json"))
    assert re.findall(r"\b[0-9a-f]{12,}\b", text) == [told["model"]]
    assert [file["name"] for file in told["files"] if file["name"] in text] == []
    assert max(map(len, text.splitlines())) <= 100


def test_evaluate_puts_accuracy_first_within_100_columns(tmp_path):
    folder = shutil.copytree(TRAINED / "bundle", tmp_path / "bundle")
    photos = paint(tmp_path / "photos", seed=2)
    text = run("evaluate", folder, "--images", photos, "--mean-cost", 0.6, "--threads", 1)
    assert text.index("Top-1") < text.index("Agreement") < text.index("--mean-cost")
    assert max(map(len, text.splitlines())) <= 100


def test_trained_work_is_lost_only_with_replace(tiny_bundle, photos, tmp_path):
    folder = shutil.copytree(TRAINED / "bundle", tmp_path / "bundle")
    before = BundleFolder.open(folder).manifest
    export = "export", tiny_bundle, "--out", folder
    for command in (export, ("distill", folder, "--images", photos)):
        with pytest.raises(ValueError, match=r"would lose the network distilled.*--replace"):
            run(*command)
    with pytest.raises((ValueError, OSError), match="absent"):  # It gets as far as the photos.
        run("distill", folder, "--images", tmp_path / "absent", "--replace")
    assert BundleFolder.open(folder).manifest == before
    run(*export, "--replace")
    assert BundleFolder.open(folder).manifest == BundleFolder.open(tiny_bundle).manifest


def test_preprocessing_settles_how_a_keras_vit_scales_pixels(tmp_path):
    layers, images = keras.layers, keras.Input((8, 8, 3))
    x = layers.Reshape((4, 8))(layers.Conv2D(8, 4, 4)(images))
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(normed, normed)])
    hidden = layers.Dense(8, "gelu")(layers.LayerNormalization()(x))
    x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(8)(hidden)]))
    keras.Model(images, layers.Dense(2)(layers.GlobalAveragePooling1D()(x))).save(
        tmp_path / "m.keras"
    )
    export = "export", tmp_path / "m.keras", "--out", tmp_path / "b", "--quantize", "none"
    with pytest.raises(ValueError, match="preprocessing"):
        run(*export)
    run(*export, "--preprocessing", "torch")
    told = json.loads(run("info", tmp_path / "b", "--json"))["preprocessing"]
    assert told["mean"] == pytest.approx([0.485, 0.456, 0.406])
    assert told["std"] == pytest.approx([0.229, 0.224, 0.225])

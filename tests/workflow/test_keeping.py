"""Nothing that was trained or measured goes unnamed, and what is intact and valid stays."""

import json
import shutil

import numpy as np
import pytest

import keras_janus as kj
from tests.workflow.support import RELEASED, colour_logits, names

BEFORE = kj.Bundle(RELEASED / "bundle").info()
STUDENTS = sorted({level["variant"] for level in BEFORE["levels"] if level["distilled"]})


def roles(folder):
    files = kj.Bundle(folder).info()["files"]
    assert not any(file["problem"] for file in files)
    return {file["role"]: file["name"] for file in files}


@pytest.mark.parametrize(
    ("damaged", "lost"),
    [
        ("edge", set()),
        ("codec", set()),
        ("measurements", {"measurements"}),
        ("distilled-onnx-weights", {"distilled-onnx", "distilled-onnx-weights"}),
        ("distilled", {"distilled", "distilled-onnx", "distilled-onnx-weights"}),
    ],
)
def test_one_damaged_file_takes_no_other_work_with_it(tuned, trained, caplog, damaged, lost):
    before = roles(trained)
    (trained / before[damaged]).write_bytes(b"damaged")
    after = kj.Bundle(kj.export_bundle(tuned, trained, None, runtime="onnx"))
    assert before.keys() - roles(trained).keys() == lost | {"codec"}  # Unused tables go.
    assert (before[damaged] in caplog.text) == (damaged not in ("edge", "codec"))
    assert set(STUDENTS) <= names(after) or all(name in caplog.text for name in STUDENTS)
    levels = after.info()["levels"]
    if damaged == "measurements":
        assert {level["variant"] for level in levels} > set(STUDENTS)
    else:
        assert levels == [
            x for x in BEFORE["levels"] if damaged != "distilled" or not x["distilled"]
        ]
    kj.Client(after, cost=0.3).close()


def test_a_plain_copy_of_the_same_model_leaves_the_work(plain, trained, caplog):
    after = kj.Bundle(plain).export(trained)
    assert after.info()["levels"] == BEFORE["levels"]
    assert roles(trained).keys() == roles(RELEASED / "bundle").keys() - {"codec"}
    assert not caplog.text


@pytest.mark.parametrize("as_device", [False, True])
def test_another_model_names_what_it_displaces(tiny_bundle, trained, tmp_path, caplog, as_device):
    if as_device:
        device = kj.Bundle(trained).write_device_copy(tmp_path / "device")
        after = kj.Bundle(tiny_bundle).write_device_copy(device)
    else:
        with pytest.raises(ValueError, match=r"would lose .*distilled.*calibration.*--replace"):
            kj.Bundle(tiny_bundle).export(trained)
        assert kj.Bundle(trained).info() == BEFORE
        after = kj.Bundle(tiny_bundle).export(trained, replace=True)
    assert not names(after) & set(STUDENTS)
    assert all(name in caplog.text for name in (*STUDENTS, "its calibration"))


def test_export_and_distill_refuse_before_any_work(tiny_model, trained, colours, monkeypatch):
    monkeypatch.setattr("keras_janus.export.bundles.store_stages", None)
    with pytest.raises(ValueError, match="would lose the network distilled"):
        kj.export_bundle(tiny_model, trained)
    with pytest.raises(ValueError, match="would lose the network distilled"):
        kj.Bundle(trained).distill(colours)
    assert kj.Bundle(trained).info() == BEFORE


def test_a_damaged_manifest_leaves_the_files_and_names_them(tuned, trained, caplog):
    student = roles(trained)["distilled"]
    (trained / "manifest.json").write_text('{"format": "keras-janus-bundle"')
    kj.export_bundle(tuned, trained, None)
    assert student in caplog.text
    assert (trained / student).exists()


def test_a_new_network_joins_the_work_of_a_bundle(cascading, trained):
    levels = cascading.export(trained, replace=True).info()["levels"]
    assert [x for x in levels if x["distilled"]] == [x for x in BEFORE["levels"] if x["distilled"]]
    assert [x for x in levels if not x["distilled"]] == cascading.info()["levels"]


def test_a_device_copy_mirrors_the_networks_and_keeps_its_calibration(
    plain, trained, tmp_path, caplog
):
    device = kj.Bundle(trained).write_device_copy(tmp_path / "device")
    assert not caplog.text
    levels = kj.Bundle(plain).write_device_copy(device).info()["levels"]
    assert levels == [level for level in BEFORE["levels"] if not level["distilled"]]
    assert all(name in caplog.text for name in STUDENTS)


def test_a_bundle_of_a_later_release_is_not_replaced(plain, trained):
    manifest = json.loads((trained / "manifest.json").read_bytes())
    (trained / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        kj.Bundle(plain).export(trained)


def test_calibrating_mends_damaged_measurements(trained, colours, caplog):
    (trained / roles(trained)["measurements"]).write_text("{")
    levels = kj.Bundle(trained).calibrate(colours, max_images=4, runtime="litert")["levels"]
    assert {level["variant"] for level in levels} > set(STUDENTS)
    assert "its figures go" in caplog.text
    assert "measurements" in roles(trained)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_network_is_written_again_from_its_keras_weights(
    tuned, cascading, paths, tmp_path, caplog, quantize
):
    folder = shutil.copytree(cascading, tmp_path / "bundle")
    (folder / roles(folder)["network-colours"]).unlink()
    after = kj.Bundle(kj.export_bundle(tuned, folder, quantize, replace=bool(quantize)))
    assert (after.info()["levels"] == cascading.info()["levels"]) == (quantize is None)
    assert [x["cost"] for x in after.info()["levels"]] == [
        x["cost"] for x in cascading.info()["levels"]
    ]
    assert any(x["images"] for x in after.info()["levels"]) == (quantize is None)
    assert ("loses its calibration" in caplog.text) == (quantize is not None)
    with kj.Client(after, cost=0.05) as client:
        np.testing.assert_allclose(client.classify(paths[0]).logits, colour_logits(paths[0]), 1e-4)

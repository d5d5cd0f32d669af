"""What a release trained and added must open whole. Never regenerate those files."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from tests.workflow.support import RELEASED

STORED = np.load(RELEASED / "expected.npz")


def within(old, new):
    if isinstance(old, dict):
        return all(within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("runtime", ["litert", "onnx"])
@pytest.mark.parametrize("cost", [1, 0.5, 0.3])
def test_each_cost_gives_the_released_answer(cost, runtime):
    with kj.Client(RELEASED / "bundle", cost=cost, runtime=runtime) as client:
        result = client.classify(STORED["picture"])
    assert (result.plan.variant or "") == STORED[f"variant {cost}"]
    np.testing.assert_allclose(result.logits, STORED[f"logits {cost}"], atol=1e-4)


def test_a_result_is_still_plain_data():
    with kj.Client(RELEASED / "bundle", cost=0.3) as client:
        plan = client.classify(STORED["picture"]).plan
    fields = json.loads(json.dumps(dataclasses.asdict(dataclasses.replace(plan, alpha=0.5))))
    assert list(fields) == ["point", "schedule", "codec", "alpha", "variant", "cost"]


def test_info_says_all_that_it_said(tuned):
    old = json.loads((RELEASED / "info.json").read_bytes())
    del old["keras_janus"]
    assert any(level["distilled"] for level in old["levels"])
    assert within(old, json.loads(json.dumps(kj.Bundle(RELEASED / "bundle").info())))
    logits = tuned(tuned.preprocess(STORED["picture"]))[0]
    np.testing.assert_allclose(logits, STORED["logits 1"], atol=1e-4)


def test_its_thresholds_serve_a_mean_cost(caplog):
    with kj.Client(RELEASED / "bundle", mean_cost=0.45) as client:
        assert client.classify(STORED["picture"]).sure is not None
    assert not caplog.text


def test_its_student_cannot_go_to_a_phone(tmp_path):
    with pytest.raises(ValueError, match="distil that network again"):
        kj.Bundle(RELEASED / "bundle").write_tflite(
            tmp_path / "a", variant=str(STORED["variant 0.3"])
        )


@pytest.mark.parametrize("runtime", ["litert", "onnx"])
def test_a_folder_whose_name_is_not_utf8(tuned, tmp_path, runtime):
    folder = shutil.copytree(RELEASED / "bundle", tmp_path / os.fsdecode(b"caf\xe9"))
    if runtime == "onnx":
        kj.export_bundle(tuned, folder, None, runtime=runtime)
    with kj.Client(folder, runtime=runtime) as client:
        logits = client.classify(STORED["picture"]).logits
    np.testing.assert_allclose(logits, STORED["logits 1"], atol=1e-4)


def test_a_bundle_of_version_3(colours, tmp_path):
    folder = RELEASED.with_name("networks-3")
    stored, bundle = (
        json.loads((folder / "expected.json").read_bytes()),
        kj.Bundle(folder / "bundle"),
    )
    del stored["info"]["keras_janus"]
    assert stored["info"]["format_version"] == 3
    assert within(stored["info"], json.loads(json.dumps(bundle.info())))
    (row,) = bundle.evaluate(colours, mean_cost=0.2)
    assert {key: row[key] for key in stored["cascade"]} == pytest.approx(stored["cascade"])
    opened = BundleFolder.open(bundle)
    assert opened.photo_record(opened.manifest.networks).trained_on == {1, 2}
    assert bundle.write_tflite(tmp_path / "small.tflite", variant="colours").stat().st_size

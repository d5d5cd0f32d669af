import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from keras_janus.export.conversion import operator_name, read_model, run_file, serialize_whole
from keras_janus.models.loading import load_network
from tests.checkpoints.inputs import noise, real_photo

FIXTURES = Path(__file__).parent / "fixtures"
TIMM = dict(np.load(FIXTURES / "references.npz"))
SMALL = "tf_mobilenetv3_small_100"


@pytest.mark.parametrize("name", sorted(TIMM.keys() - {"real"}))
def test_logits_match_timm(name):
    classifier = load_network(FIXTURES / name)
    logits = keras.ops.convert_to_numpy(classifier.model(noise(classifier.image_shape)))
    assert np.abs(TIMM[name][0] - TIMM[name][1]).max() > 2e-3  # The input matters.
    np.testing.assert_allclose(logits, TIMM[name], atol=1e-4)
    assert (classifier.labels, classifier.output_kind) == (None, "softmax")
    assert classifier.backbone.output_shape == (None, 16)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mobilenetv3_rw"}, "architecture='mobilenetv3_rw'"),
        ({"architecture": "mobilenetv4_conv_small"}, "must be V3"),
        ({"architecture": "resnet18"}, "architecture='resnet18'"),
        ({"model_args": {"act_layer": "gelu"}}, "act_layer='gelu'"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"architecture": "mobilenetv3_large_100"}, "lacks the tensor blocks.5.0"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, changes, cause):
    config = shutil.copytree(FIXTURES / SMALL, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        load_network(config.parent)


def test_a_deeper_network_has_more_blocks_in_its_last_stage(tmp_path):
    """As `mobilenetv3_large_150d` has. The block added here gives 3 everywhere."""
    folder = shutil.copytree(FIXTURES / "mobilenetv3_large_100", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    width = len(tensors["blocks.6.0.bn1.bias"])
    tensors["blocks.6.1.conv.weight"] = np.zeros((width, width, 1, 1), np.float32)
    for name, value in {"weight": 1, "bias": 3, "running_mean": 0, "running_var": 1}.items():
        tensors[f"blocks.6.1.bn1.{name}"] = np.full(width, value, np.float32)
    save_file(tensors, folder / "model.safetensors")
    classifier = load_network(folder)
    x = 3 * np.float32(tensors["conv_head.weight"]).sum(axis=(1, 2, 3)) + tensors["conv_head.bias"]
    features = keras.ops.convert_to_numpy(classifier.backbone(noise(classifier.image_shape)))
    np.testing.assert_allclose(features[0], x * np.clip(x + 3, 0, 6) / 6, atol=1e-4)


@pytest.mark.real_model
def test_the_real_model_matches_timm_from_a_photo_to_its_file():
    classifier = load_network("timm/mobilenetv3_large_100.ra_in1k")
    pixels = classifier.preprocessing.batch(real_photo())
    np.testing.assert_allclose(classifier.model(pixels), TIMM["real"], atol=1e-3)
    assert classifier.multiply_adds == pytest.approx(0.217e9, rel=0.01)
    assert classifier.labels[652] == "military uniform"
    content = serialize_whole(classifier, "int8")
    logits = run_file(content, pixels)["logits"]
    assert logits.argmax() == TIMM["real"].argmax()
    assert np.linalg.norm(logits - TIMM["real"]) < 0.1 * np.linalg.norm(TIMM["real"])
    assert len(content) < 7e6
    assert "HARD_SWISH" in map(operator_name, read_model(content).operatorCodes)

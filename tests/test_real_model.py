import os
from pathlib import Path

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.cli.demo_views import sample_photo

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def model():
    return kj.ViT.from_preset("google/vit-base-patch16-224")


@pytest.mark.slow
def test_a_photo_across_an_int8_split(model, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    edge, cloud = kj.split(model, 2, 0.3)
    path = kj.export_tflite(edge, tmp_path / "edge.tflite", quantize="int8")
    run = Interpreter(model_path=str(path)).get_signature_runner()
    logits = cloud(run(images=model.preprocess(sample_photo())))
    assert model.labels[np.argmax(logits)] == "military uniform"


def test_a_photo_through_an_int8_bundle(tmp_path):
    model = kj.ViT.from_preset("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    bundle = kj.export_bundle(model, tmp_path, "int8", runtime="onnx")
    wanted = np.asarray(model(model.preprocess(sample_photo())))[0]
    for runtime, limit in {"litert": 0.06, "onnx": 0.12}.items():
        with kj.Client(bundle, runtime=runtime, cost=1) as client:
            result = client.classify(sample_photo())
        assert result.index == wanted.argmax()
        # Above 0.001, since the weights must really be rounded.
        assert 1e-3 < np.linalg.norm(result.logits - wanted) / np.linalg.norm(wanted) < limit


@pytest.mark.skipif(
    "KERAS_JANUS_DATA" not in os.environ,
    reason="KERAS_JANUS_DATA must name the reference data, whose images cannot be shipped",
)
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("alpha_0", {"alpha": 0}),
        ("alpha_0.3", {"alpha": 0.3}),
        ("alpha_0.49", {"alpha": 0.49}),
        ("constant_13", {"schedule": kj.Schedule([13] * 12)}),
    ],
)
def test_logits_match_pytorch(model, name, plan):
    data = Path(os.environ["KERAS_JANUS_DATA"])
    reference = np.load(data / "vit-base-logits.npz")
    images = model.preprocess([data / "imagenet-val" / file for file in reference["files"]])
    errors = np.abs(kj.prune(model, **plan)(images) - reference[name]).max(axis=1)
    # Under merging, rounding may flip one near tie.
    assert (errors > 1e-3).sum() <= (name != "alpha_0"), errors

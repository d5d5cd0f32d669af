"""The portable file of a network without tokens."""

import zipfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_janus as kj
from keras_janus.export.metadata import asking
from keras_janus.export.tflite import export_portable, runner
from tests.portable.support import described, noise, small_network


@pytest.mark.parametrize(
    ("quantize", "channels", "last", "error", "size"),
    [
        (None, 3, "softmax", 1e-5, 40e3),
        ("float16", 1, "sigmoid", 5e-3, 20e3),
        ("int8", 3, "softmax", 0.02, 25e3),
    ],
)
def test_it_equals_keras_and_suits_the_gpu_delegate(
    tmp_path, capsys, caplog, quantize, channels, last, error, size
):
    small = small_network(channels, last)
    content = export_portable(small, tmp_path / "small.tflite", quantize).read_bytes()
    pixels = noise(small) if channels == 3 else noise(small)[..., [0, 0, 0]]
    logits = small.model(small.preprocessing.batch(Image.fromarray(pixels)))
    got = runner(content)(pixels)["scores"]
    np.testing.assert_allclose(got, getattr(tf.nn, last)(logits), atol=error)
    assert len(content) < size
    assert "operators" not in caplog.text
    tf.lite.experimental.Analyzer.analyze(model_content=content, gpu_compatibility=True)
    assert "looks compatible with GPU delegate" in capsys.readouterr().out


def test_it_describes_itself_as_a_vit_does_and_names_the_servers_model(tiny_model, tmp_path):
    vit = described(kj.export_tflite(tiny_model, tmp_path / "vit.tflite", portable=True))
    behind = asking(vit["model_hash"], tiny_model.preprocessing)
    path = export_portable(small_network(), tmp_path / "small.tflite", None, **behind)
    own = described(path)
    assert own.pop("server") == {"fit": vit["fit"], "channels": 3}
    assert own.keys() == vit.keys()
    assert (own["model_hash"], own["fit"]["size"]) == (vit["model_hash"], [12, 10])
    assert own["point"] == own["num_layers"] + 1
    assert zipfile.Path(path, "labels.txt").read_text().split() == list("abcdefg")

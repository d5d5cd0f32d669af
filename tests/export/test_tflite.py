import json
import zipfile

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import keras_janus as kj
from keras_janus.export import conversion


def run(path, images):
    interpreter = Interpreter(model_path=str(path))
    assert len(interpreter.get_signature_list()) == 1
    return interpreter.get_signature_runner()(images=images)


@pytest.mark.parametrize(("point", "method"), [(0, "bipartite"), (2, "weighted"), (5, "bipartite")])
def test_float_file_equals_keras(tiny_model, tiny_expected, tmp_path, point, method):
    edge, _ = kj.split(tiny_model, point, schedule=kj.Schedule([4] * 4, [0, 2, 0, 0], method))
    path = kj.export_tflite(edge, tmp_path / "edge.tflite")
    got, expected = run(path, tiny_expected["pixels"]), edge(tiny_expected["pixels"])
    assert got.keys() == expected.keys()
    for name in got:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-4)
    assert not any(code.customCode for code in flatbuffer_utils.read_model(path).operatorCodes)


def test_int8_file_holds_only_the_edges_weights(tmp_path):
    edge, _ = kj.split(kj.ViT((32, 32, 3), 8, 3, 2, 128, num_classes=2), 1)
    size = kj.export_tflite(edge, tmp_path / "e.tflite", quantize="int8").stat().st_size
    assert edge.count_params() < size < 1.3 * edge.count_params()


def test_keras_own_export_works(tiny_model, tiny_expected, tmp_path):
    edge, _ = kj.split(tiny_model, 1, 0.8)
    edge.export(str(tmp_path / "e.tflite"), format="litert")
    images = tiny_expected["pixels"][:1]
    got = run(tmp_path / "e.tflite", images)
    np.testing.assert_allclose(got["tokens"], edge(images)["tokens"], atol=1e-4)


def test_mixed_precision_model_with_a_stem(tmp_path):
    keras.utils.set_random_seed(0)
    shape = {"image_shape": (16, 32, 3), "patch_size": 8, "num_layers": 2, "hidden_dim": 16}
    arguments = {**shape, "num_heads": 2, "num_classes": 3, "stem_filters": (4, 8)}
    model, plain = kj.ViT(**arguments, dtype="mixed_bfloat16"), kj.ViT(**arguments)
    plain.set_weights(model.get_weights())
    picture = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    images = plain.preprocess(picture)
    path = kj.export_tflite(kj.split(model, 1)[0], tmp_path / "e.tflite")
    np.testing.assert_allclose(kj.split(plain, 1)[1](run(path, images)), plain(images), atol=1e-4)
    with kj.Client(kj.export_bundle(model, tmp_path / "bundle", quantize=None)) as client:
        np.testing.assert_allclose(client.classify(picture).logits, plain(images)[0], atol=1e-4)


def test_a_wrong_conversion_leaves_the_old_file(tiny_model, tmp_path, monkeypatch):
    other = kj.split(kj.ViT((48, 48, 3), 8, 1, 4, 32, num_classes=7), 1)[0]
    path = kj.export_tflite(other, tmp_path / "e.tflite")
    wrong = path.read_bytes()
    path.write_bytes(b"old")
    monkeypatch.setattr(conversion, "convert", lambda *_: wrong)
    with pytest.raises(ValueError, match="disagrees with Keras"):
        kj.export_tflite(kj.split(tiny_model, 1)[0], path)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("e.tflite", b"old")]


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (list, ["kind", "ripe"]),
        (lambda pair: {"a": pair[0], "b": pair[1]}, ["a", "b"]),
        (lambda pair: {"a": {"b": pair[0]}, "c": [pair[1]]}, ["a_b", "c_0"]),
    ],
)
def test_several_outputs_keep_their_names(tmp_path, pack, names):
    images = keras.Input((4, 4, 3))
    heads = [keras.layers.Dense(2, name=name)(images) for name in ("kind", "ripe")]
    model = keras.Model(images, pack(heads))
    pixels = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    path = kj.export_tflite(model, tmp_path / "heads.tflite")
    got = run(path, pixels)
    assert sorted(got) == names
    for name, wanted in zip(names, keras.tree.flatten(model(pixels)), strict=True):
        np.testing.assert_allclose(got[name], wanted, atol=1e-5)
    assert json.loads(zipfile.Path(path, "keras_janus.json").read_text())["preprocessing"] is None


def test_the_file_says_what_it_expects(tmp_path):
    scaling = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    model = kj.ViT((8, 8, 3), 4, 1, 1, 8, labels=["cat", "dog"], preprocessing=scaling)
    kj.split(model, 1)[0].save(tmp_path / "edge.keras")
    edge = keras.saving.load_model(tmp_path / "edge.keras")
    path = kj.export_tflite(edge, tmp_path / "edge.tflite")
    told = json.loads(zipfile.Path(path, "keras_janus.json").read_text())
    assert (told["labels"], told["preprocessing"]["size"]) == (["cat", "dog"], [8, 8])
    scale, mean, std = (np.float32(told["preprocessing"][key]) for key in ("scale", "mean", "std"))
    picture = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    got = run(path, (picture[None] * scale - mean) / std)["tokens"]
    np.testing.assert_allclose(got, edge(model.preprocess(picture))["tokens"], atol=1e-4)
    file = flatbuffer_utils.read_model(path)
    (standard,) = (file.buffers[x.buffer] for x in file.metadata if x.name == b"TFLITE_METADATA")
    assert np.float32([102, 127.5, 153]).tobytes() in standard.data.tobytes()


def test_refusals(tiny_model, tmp_path, monkeypatch):
    edge, cloud = kj.split(tiny_model, 1)
    with pytest.raises(ValueError, match="quantize='int4'"):
        kj.export_tflite(edge, tmp_path / "e.tflite", "int4")
    with pytest.raises(ValueError, match="one input"):
        kj.export_tflite(cloud, tmp_path / "e.tflite")
    monkeypatch.setattr("keras_janus.export.checks.MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="2 GiB"):
        kj.export_tflite(edge, tmp_path / "e.tflite")

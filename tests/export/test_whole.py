import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers

from keras_janus.export import conversion, litert_writer
from keras_janus.export.conversion import operator_name, read_model
from keras_janus.models.loading import load_network

PIXELS = np.random.default_rng(1).integers(0, 256, (2, 12, 10, 3), np.uint8)


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    parts = [
        keras.Input((12, 10, 3)),
        layers.RandomFlip(),
        layers.Conv2D(64, 3),
        layers.BatchNormalization(moving_mean_initializer="random_normal"),
        layers.Activation("hard_silu"),
        layers.Conv2D(128, 1, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(64, "relu"),
        layers.Dense(3, "softmax"),
    ]
    return load_network(keras.Sequential(parts), preprocessing="torch")


@pytest.mark.parametrize(
    ("precision", "tolerance", "size"), [(None, 1e-5, 80e3), ("int8", 0.02, 35e3)]
)
def test_the_file_matches_keras_on_xnnpack_alone(classifier, capfd, precision, tolerance, size):
    content = conversion.serialize_whole(classifier, precision)
    assert capfd.readouterr() == ("", "")
    assert len(content) < size
    interpreter, pixels = (
        Interpreter(model_content=content),
        classifier.preprocessing.normalize(PIXELS),
    )
    assert interpreter.get_signature_list() == {
        "whole": {"inputs": ["pixels"], "outputs": ["features", "logits"]}
    }
    got = interpreter.get_signature_runner("whole")(pixels=pixels[:1])
    np.testing.assert_allclose(got["logits"], classifier.model(pixels[:1]), atol=tolerance)
    np.testing.assert_allclose(got["features"], classifier.backbone(pixels[:1]), atol=tolerance)
    names = set(map(operator_name, read_model(content).operatorCodes))
    assert names == {"CONV_2D", "HARD_SWISH", "MEAN", "FULLY_CONNECTED"}
    (delegate,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert set(delegate["outputs"]) == {out["index"] for out in interpreter.get_output_details()}
    assert interpreter.get_input_details()[0]["index"] in delegate["inputs"]


def test_a_file_that_disagrees_is_not_returned(classifier, monkeypatch):
    def wrong(kernel):
        return np.ones(kernel.shape, np.int8), np.ones(kernel.shape[1], np.float32)

    monkeypatch.setattr(litert_writer, "int8_columns", wrong)
    with pytest.raises(ValueError, match="int8 export disagrees"):
        conversion.serialize_whole(classifier, "int8")


def test_an_unknown_precision_is_refused(classifier):
    with pytest.raises(ValueError, match="'float16'"):
        conversion.serialize_whole(classifier, "float16")

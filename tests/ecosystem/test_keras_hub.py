import keras
import numpy as np
import pytest

import keras_janus as kj
from tests.ecosystem.support import RNG, assert_close, assert_deploys, require, shaken

keras_hub = require("keras_hub")
IMAGES = RNG.uniform(-1, 1, (2, 16, 24, 3)).astype("float32")


def classifier(backbone=None, **head):
    sizes = {"patch_size": 4, "num_layers": 2, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 24}
    backbone = keras_hub.models.ViTBackbone((16, 24, 3), **sizes | (backbone or {}))
    return shaken(keras_hub.models.ViTImageClassifier(backbone, num_classes=5, **head))


@pytest.mark.parametrize("head", [{}, {"pooling": "gap", "intermediate_dim": 12}], ids=str)
def test_it_splits_prunes_and_exports(head, tmp_path):
    assert_deploys(classifier(**head), IMAGES, tmp_path)


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        ({"use_class_token": False}, {"pooling": "gap"}),
        ({"use_mha_bias": False, "use_mlp_bias": False, "use_patch_bias": False}, {}),
        ({"layer_norm_epsilon": 0.1, "dropout_rate": 0.5}, {"dropout": 0.5}),
    ],
    ids=str,
)
def test_its_options_carry_over(backbone, head):
    model = classifier(backbone, **head)
    assert_close(kj.ViT.from_keras(model)(IMAGES), model(IMAGES))


def test_mixed_precision_converts_to_float32():
    model, twin = classifier({"dtype": "mixed_float16"}), classifier()
    twin.set_weights(model.get_weights())
    assert_close(kj.ViT.from_keras(model)(IMAGES), twin(IMAGES))


def test_a_softmax_is_left_off_with_a_warning():
    model = classifier(activation="softmax")
    with pytest.warns(UserWarning, match="ends in softmax"):
        vit = kj.ViT.from_keras(model)
    assert_close(keras.ops.softmax(vit(IMAGES)), model(IMAGES))


@pytest.mark.parametrize("crop", [True, False])
def test_its_image_converter_becomes_the_preprocessing(crop):
    converter = keras_hub.layers.ViTImageConverter(
        (16, 24), [0.01, 0.02, 0.015], [-1, -2, -1.5], crop_to_aspect_ratio=crop, antialias=True
    )
    model = classifier(preprocessor=keras_hub.models.ViTImageClassifierPreprocessor(converter))
    vit = kj.ViT.from_keras(model, labels=list("abcde"))
    ramp = np.linspace(0, 255, 48 * 48).reshape(48, 48)
    photo = np.stack([ramp, ramp.T, 255 - ramp], axis=-1).astype("uint8")
    assert_close(vit.preprocess(photo), converter(photo[None]), atol=0.05)
    assert vit.labels == list("abcde")


def test_unknown_preprocessing_is_not_guessed(tmp_path):
    with pytest.raises(ValueError, match="does not say how its pixels are scaled"):
        kj.export_bundle(classifier(), tmp_path)


def test_what_cannot_be_converted_is_named():
    with pytest.raises(ValueError, match=r"patch_size=\(4, 8\)"):
        kj.split(classifier({"patch_size": (4, 8)}), 1)
    with pytest.raises(ValueError, match="use_class_token=False"):
        kj.split(classifier({"use_class_token": False}), 1)
    with pytest.raises(ValueError, match="Received: ViTBackbone"):
        kj.split(classifier().backbone, 1)


def test_a_model_that_computes_something_else_is_caught():
    model = classifier()
    block = model.backbone.get_layer("vit_encoder").encoder_layers[1]
    block.mlp.dense_1.activation = keras.activations.tanh
    with pytest.raises(ValueError, match=r"must agree .* relative_error="):
        kj.split(model, 1)

import keras
import numpy as np
import pytest

import keras_janus as kj

SMALL = {
    "image_shape": (8, 8, 3),
    "patch_size": 4,
    "num_layers": 1,
    "num_heads": 2,
    "hidden_dim": 8,
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_labels": 3}, "no argument `num_labels`. Did you mean `num_classes`"),
        ({"hidden_dim": "wide"}, "hidden_dim='wide'"),
        ({"num_layers": True}, "num_layers=True"),
        ({"mlp_dim": [8, 8]}, r"one for each block. Received: mlp_dim=\[8, 8\]"),
        ({"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon=nan"),
        ({"num_registers": -1}, "num_registers=-1"),
        ({"rotary_base": 100, "num_heads": 4}, "width 4 divides"),
        ({"class_token": False, "num_registers": 1}, "class_token=False, pooling='token'"),
        ({"output_kind": "sigmoid"}, "model of no classes"),
        ({"output_kind": "regression", "num_classes": 2}, "output_kind='regression'"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT(**SMALL | arguments)


def test_the_stem_ignores_the_global_data_format():
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("f")
    model = kj.ViT(**SMALL, stem_filters=[5])
    expected = keras.ops.convert_to_numpy(model(images))
    keras.config.set_image_data_format("channels_first")
    try:
        twin = kj.ViT(**SMALL, stem_filters=[5])
        twin.set_weights(model.get_weights())
        np.testing.assert_allclose(keras.ops.convert_to_numpy(twin(images)), expected, atol=1e-6)
    finally:
        keras.config.set_image_data_format("channels_last")


def test_a_model_with_no_classifier_takes_no_labels():
    with pytest.raises(ValueError, match="Received: 2 labels, num_classes=0"):
        kj.ViT.from_keras(kj.ViT(**SMALL), labels=["cat", "dog"])

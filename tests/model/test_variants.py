import keras
import numpy as np
import pytest
from scipy.ndimage import convolve1d

import keras_janus as kj
from keras_janus.models.parts import named_weights, parts_of
from keras_janus.models.variants import altered, features_of, resized, with_new_head
from tests.checkpoints.inputs import FIXTURES, TINY, noise


def outputs(model):
    return keras.ops.convert_to_numpy(keras.ops.cast(model(noise(model.image_shape)), "float32"))


def shared(model, other):
    theirs = set(map(id, other.weights))
    weights = named_weights(parts_of(model))
    return {name.partition("/")[0] for name in weights if id(weights[name]) in theirs}


def test_a_copy_computes_the_same_with_weights_of_its_own(tiny_model):
    copy = altered(tiny_model, output_kind="sigmoid")
    assert (shared(copy, tiny_model), copy.labels) == (set(), tiny_model.labels)
    assert kj.prune(copy).output_kind == "sigmoid"
    np.testing.assert_allclose(outputs(copy), outputs(tiny_model), atol=1e-6)


def test_only_the_changed_layers_are_new(tiny_model):
    copy = altered(tiny_model, share=True, num_classes=2)
    assert {layer.name for layer in parts_of(copy).layers} - shared(copy, tiny_model) == {"head"}
    ours, theirs = (parts_of(model).head.norm.get_weights() for model in (copy, tiny_model))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("family", "share"), [("deit", True), ("dinov3", False)])
def test_another_size_is_as_in_transformers(family, share):
    model = kj.prune(kj.ViT.from_preset(TINY / family), schedule=kj.Schedule([4, 0, 4, 0]))
    larger = resized(model, (64, 80), share=share)
    expected = np.load(FIXTURES / "references.npz")[f"resized/{family}/64x80"]
    np.testing.assert_allclose(outputs(kj.prune(larger, alpha=0)), expected, atol=1e-5)
    assert larger.preprocessing == model.preprocessing.for_size((64, 80))
    assert sum(larger.schedule.merge) == round(8 * 80 / np.prod(model.config.grid))
    assert len(shared(larger, model)) == (9 if share else 0)


@pytest.mark.parametrize(("size", "amount"), [(16, 0.14), (64, 0)])
def test_sharpening_the_kernel_is_sharpening_each_patch_of_a_shrunk_image(size, amount):
    model = kj.ViT((32, 32, 3), 8, 1, 2, 16, num_classes=3)
    plain, sharp = (resized(model, size, sharpen=sharpen) for sharpen in (False, True))
    images = noise(plain.image_shape)
    patches = images.reshape(-1, size // 8, 8, size // 8, 8, 3)
    for axis in (2, 4):
        patches = convolve1d(patches, [-amount, 1 + 2 * amount, -amount], axis, mode="nearest")
    expected = keras.ops.convert_to_numpy(plain(patches.reshape(images.shape)))
    np.testing.assert_allclose(outputs(sharp), expected, atol=1e-5)
    assert np.allclose(outputs(sharp), outputs(plain), atol=1e-4) == (amount == 0)


def test_features_are_what_the_classifier_reads(tiny_model):
    features = features_of(tiny_model)
    kernel, bias = parts_of(tiny_model).head.classifier.get_weights()
    np.testing.assert_allclose(outputs(features) @ kernel + bias, outputs(tiny_model), atol=1e-5)
    assert (features.output_kind, features.labels) == ("embedding", None)


def test_a_new_head_of_the_same_size_is_new_and_leaves_the_old_one_alone(tiny_model):
    before = outputs(tiny_model)
    other = with_new_head(tiny_model, tiny_model.labels, share=True)
    np.testing.assert_array_equal(outputs(tiny_model), before)
    np.testing.assert_array_equal(outputs(features_of(other)), outputs(features_of(tiny_model)))
    assert np.abs(outputs(other) - before).max() > 0.01

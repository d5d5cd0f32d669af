import re

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.core.config import ViTConfig
from keras_janus.core.schedule import relative_cost
from keras_janus.training import loop
from keras_janus.training.planning import check_cost, layout
from keras_janus.training.students import smaller_copies

FAMILIES = {
    "plain": {"num_classes": 3, "pre_logits_dim": 4},
    "rotary": {"rotary_base": 100, "gated_mlp": True, "layer_scale": True, "num_registers": 1},
    "pooled": {"class_token": False, "pooling": "attention", "embedding_norm": True},
    "video": {"image_shape": (2, 16, 16, 3), "tubelet_size": 2, "pooling": "mean"},
}


@pytest.mark.parametrize(
    ("family", "dtype"), [*((name, "float32") for name in FAMILIES), ("plain", "bfloat16")]
)
def test_lora_starts_as_the_models_and_folds_into_them(family, dtype, monkeypatch):
    monkeypatch.setattr(loop, "product_dtype", lambda: dtype)
    small = {"image_shape": (16, 16, 3), "num_layers": 1, "num_heads": 2, "hidden_dim": 8}
    model, random = kj.ViT(patch_size=4, **small | FAMILIES[family]), np.random.default_rng(0)
    original = model.get_weights()
    # The first two have one size, and so one embedding, which must be folded only once.
    students = smaller_copies(model, [0.9, 0.8, 0.3] if family == "plain" else [0.3])
    if dtype == "bfloat16":  # Rounding may change which tokens merge.
        students = [kj.prune(student, alpha=0) for student in students]
    inputs = [random.normal(size=(2, *x.image_shape)).astype("float32") for x in students]

    def outputs(models):
        return np.array([model(x) for model, x in zip(models, inputs, strict=True)])

    kernels = {x.path: x for x in students[0].weights if re.search(r"_\d+/\w+/kernel", x.path)}
    starts = {path: x.numpy() for path, x in kernels.items()}
    before, tolerance = outputs(students), 1e-4 if dtype == "float32" else 0.1
    with loop.lora(students) as trainable:
        np.testing.assert_allclose(outputs(students), before, atol=tolerance)
        for variable in trainable.variables:
            variable.assign_add(random.normal(0, 0.2, variable.shape))
        trained = outputs(students)
        assert all(np.array_equal(x, starts[path]) for path, x in kernels.items())
    np.testing.assert_allclose(outputs(students), trained, atol=tolerance)
    assert np.abs(trained - before).max() > 0.3
    changed = [path for path, x in kernels.items() if not np.array_equal(x, starts[path])]
    assert len(changed) == 4  # Those of a block's attention and of its MLP.
    assert all(map(np.array_equal, model.get_weights(), original))


@pytest.mark.parametrize("features", [False, True])
def test_lora_trains_all_but_kernels_and_layer_scales(features):
    model = kj.ViT((8, 8, 3), 4, 1, 1, 8, num_classes=3, layer_scale=True, pre_logits_dim=4)
    for layer in model.layers:
        layer.trainable = False
    with loop.lora([model], features=features) as trainable:
        assert model(np.zeros((1, 8, 8, 3))).shape == (1, 4 if features else 3)
        trainer = loop.Trainer(trainable, lambda _, x: keras.ops.sum(keras.ops.sin(x + 1)), 0.1)
        before = model.get_weights()
        for seed in range(2):
            images = np.random.default_rng(seed).normal(size=(16, 8, 8, 3)).astype("float32")
            trainer._step(model, images, None, 0.5)
    assert model(np.zeros((1, 8, 8, 3))).shape == (1, 3)
    pairs = zip(model.weights, before, strict=True)
    same = {"/".join(x.path.split("/")[-2:]) for x, old in pairs if np.array_equal(x, old)}
    classifier = {"classifier/kernel", "classifier/bias"} if features else set()
    assert same == {"attention_1/scale", "mlp_1/scale", "pre_logits/kernel"} | classifier


@pytest.mark.parametrize("shape", [(224, 224, 3), (128, 320, 3), (4, 96, 96, 3)])
@pytest.mark.parametrize("cost", [0.1, 0.25, 0.3, 0.5, 0.9])
def test_a_layout_spends_nearly_all_of_its_cost(shape, cost):
    config = ViTConfig(image_shape=shape)
    size, schedule = layout(config, cost)
    geometry = ViTConfig(image_shape=(*shape[:-3], *size, 3)).geometry
    assert 0.95 * cost < relative_cost(schedule, geometry, config.geometry) <= cost


@pytest.mark.parametrize("cost", [0, 1e-4, 1, 30, float("nan"), "0.3", None])
def test_an_impossible_cost_is_named(cost):
    with pytest.raises(ValueError, match=f"Received: cost={cost!r}"):
        check_cost(ViTConfig(), cost)


def test_dinov2_gets_a_lower_resolution_in_place_of_merging():
    plain, dinov2 = (ViTConfig(patch_size=14, layer_scale=x) for x in (False, True))
    assert (layout(plain, 0.5)[0], layout(dinov2, 0.5)[0]) == ((196, 196), (168, 168))

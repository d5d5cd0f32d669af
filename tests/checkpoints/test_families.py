import functools
import json
import warnings

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file

import keras_janus as kj
from keras_janus.core.config import ACTIVATIONS
from keras_janus.core.task import TASKS
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.presets import describe
from tests.checkpoints.inputs import FIXTURES, TINY, noise, real_photo

FAMILIES = ["vit", "deit", "dinov2", "timm", "videomae"]
NEWER = ["siglip", "clip", "dinov2-registers", "dinov2-swiglu", "dinov3", "videomae-first-token"]
VARIANTS = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
SCHEDULE = kj.Schedule(merge=[6, 0, 5, 2], drop=[0, 3, 2, 0])


@functools.cache
def loaded(family):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = kj.ViT.from_preset(TINY / family)
    with np.load(TINY / family / "expected.npz") as expected:
        return model, expected["pixels"], expected["logits"]


def assert_close(got, expected, atol=1e-5):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(got), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("family", FAMILIES + NEWER)
def test_logits_are_the_librarys(family):
    model, pixels, logits = loaded(family)
    assert_close(model(pixels), logits)
    headless = family in ("siglip", "clip", "dinov3")
    unnamed = headless or family == "timm"
    assert model.labels == (None if unnamed else [f"class_{i}" for i in range(7)])
    assert model.output_kind == ("embedding" if headless else "softmax")
    assert model.proportional_attention == ("videomae" not in family)


@pytest.mark.parametrize(
    ("family", "epsilon"),
    [("siglip", 1e-6), ("clip", 1e-5), ("dinov2-registers", 1e-6), ("dinov3", 1e-5)],
)
def test_what_a_config_leaves_out_is_the_familys_default(family, epsilon):
    checkpoint = Checkpoint(TINY / family)
    stated = describe(checkpoint).config
    for key in ("layer_norm_eps", "hidden_act", "rope_theta", "key_bias", "use_swiglu_ffn"):
        checkpoint.config.get("vision_config", checkpoint.config).pop(key, None)
    assert describe(checkpoint).config == stated
    assert stated.layer_norm_epsilon == epsilon


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_each_family(variant, references):
    model = kj.ViT.from_preset(FIXTURES / variant)
    assert_close(model(noise(model.image_shape)), references[f"variant/{variant}"], atol=5e-5)


@pytest.mark.parametrize("family", FAMILIES + NEWER)
def test_a_pruned_model_splits(family):
    model, pixels, logits = loaded(family)
    pruned = keras.ops.convert_to_numpy(kj.prune(model, schedule=SCHEDULE)(pixels))
    assert np.abs(pruned - logits).max() > 1e-4
    edge, cloud = kj.split(model, 3, schedule=SCHEDULE)
    assert_close(cloud(edge(pixels)), pruned)
    edge, _ = kj.split(model, 1, schedule=SCHEDULE)
    sizes = keras.ops.convert_to_numpy(edge(pixels)["sizes"])
    assert (sizes[:, : model.geometry.num_special] == 1).all()
    assert (sizes.sum(axis=1) == model.geometry.num_tokens).all()


@pytest.mark.parametrize(
    ("family", "size"),
    [
        *[(family, size) for family in FAMILIES[:4] for size in ("32x32", "64x80")],
        *[(family, "64x80") for family in ("siglip", "clip", "dinov2-registers", "dinov3")],
        ("videomae", "12x32x32"),
        ("videomae", "8x48x40"),
    ],
)
def test_another_resolution(family, size, references):
    shape = (*map(int, size.split("x")), 3)
    model = kj.ViT.from_preset(TINY / family, image_shape=shape)
    assert_close(model(noise(shape)), references[f"resized/{family}/{size}"])
    assert model.preprocessing.size == shape[-3:-1]


def test_float16_tensors_load_as_float32(edited):
    def halve(tensors):
        tensors.update({name: tensor.astype(np.float16) for name, tensor in tensors.items()})

    full, half = loaded("vit")[0], kj.ViT.from_preset(edited("vit", halve))
    for got, weight in zip(half.get_weights(), full.get_weights(), strict=True):
        np.testing.assert_array_equal(got, weight.astype("float16").astype("float32"), strict=True)


def test_videomae_biases_under_their_newer_names(edited):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_bias")]:
            new = name.replace("q_bias", "query.bias").replace("v_bias", "value.bias")
            tensors[new] = tensors.pop(name)

    _, pixels, logits = loaded("videomae")
    assert_close(kj.ViT.from_preset(edited("videomae", rename))(pixels), logits)


def test_timm_names_mean_what_they_mean_to_timm(references):
    checkpoint = Checkpoint(TINY / "timm")
    expected = {k[5:]: v.tolist() for k, v in references.items() if k.startswith("timm/")}
    assert len(expected) > 100
    for name, shape in expected.items():
        side = int(name.split("_")[-1]) if name[-3:].isdigit() else 518 if "dinov2" in name else 224
        checkpoint.config = {"architecture": name, "input_size": (3, side, side), "num_classes": 0}
        layout = describe(checkpoint)
        config = layout.config
        assert [
            *(config.hidden_dim, config.num_layers, config.num_heads, config.mlp_dim),
            *(config.num_learned_tokens, config.layer_scale, "qkv" not in layout.unbiased),
            0 if config.rotary_base else layout.table_tokens + np.prod(layout.table_grid),
            ACTIVATIONS.index(config.activation),
            round(1 / config.layer_norm_epsilon),
        ] == shape, name


NAMES, BEE = list("abcdefg"), {"b": "bee"}


@pytest.mark.parametrize(
    "keys",
    [
        {"label_names": NAMES, "label_descriptions": BEE},
        {"label_name": dict(enumerate(NAMES)), "display_name": BEE},
        {"labels": ["a", "bee", *NAMES[2:]]},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_timm_labels_come_from_its_config(keys, nested):
    checkpoint = Checkpoint(TINY / "timm")
    place = checkpoint.config["pretrained_cfg"] if nested else checkpoint.config
    place |= json.loads(json.dumps(keys))
    assert describe(checkpoint).labels == ["a", "bee", *"cdefg"]


def test_timm_labels_of_another_head_are_left_out(edited):
    with pytest.warns(UserWarning, match="names 2 classes and has 7"):
        assert kj.ViT.from_preset(edited("timm", labels=["a", "b"])).labels is None


def test_timms_clip_projection_is_no_classifier(edited):
    folder = edited("timm_clip", lambda tensors: tensors["head.bias"].fill(0))
    assert describe(Checkpoint(folder)).output_kind == "embedding"
    assert describe(Checkpoint(FIXTURES / "timm_clip")).output_kind is None


def test_a_compiled_models_prefix_is_no_part_of_a_name(edited):
    def rename(tensors):
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)

    _, pixels, logits = loaded("deit")
    assert_close(kj.ViT.from_preset(edited("deit", rename))(pixels), logits)


@pytest.mark.parametrize("family", ["vit-multilabel", "vit-one-logit"])
def test_scores_are_the_pipelines(family):
    model, expected = kj.ViT.from_preset(TINY / family), np.load(TINY / family / "expected.npz")
    logits = keras.ops.convert_to_numpy(model(model.preprocess(expected["images"])))
    assert model.output_kind == "sigmoid"
    assert_close(TASKS[model.output_kind].scores(logits), expected["scores"])


def test_a_regression_gets_no_probabilities(edited):
    with pytest.warns(UserWarning, match="regression model"):
        model = kj.ViT.from_preset(edited("vit-one-logit", problem_type="regression"))
    assert model.output_kind == "embedding"


def test_a_new_head_forgets_the_old_ones_kind():
    with pytest.warns(UserWarning, match="randomly initialised"):
        assert kj.ViT.from_preset(TINY / "vit-multilabel", num_classes=3).output_kind == "softmax"


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("vit", {"num_classes": 7}),
        ("deit", {"labels": ["cat", "dog"]}),
        ("dinov2", {"num_classes": 2, "labels": ["cat", "dog"]}),
        ("timm", {"labels": ["cat", "dog"]}),
        ("videomae", {"num_classes": 3}),
    ],
)
def test_a_new_head_is_announced_and_changes_nothing_else(family, head):
    count = head.get("num_classes", 2)
    with pytest.warns(UserWarning, match=f"{count} classes is new and randomly") as caught:
        model = kj.ViT.from_preset(TINY / family, **head)
    assert caught.pop(UserWarning).filename == __file__
    assert (model.output_shape, model.labels) == ((None, count), head.get("labels"))
    new, old = model.get_weights(), loaded(family)[0].get_weights()
    assert not np.array_equal(new[-2], old[-2])
    for got, weight in zip(new[:-2], old[:-2], strict=True):
        np.testing.assert_array_equal(got, weight)


def test_a_new_head_on_headless_dinov2_pools_as_its_classifiers_do_and_learns():
    with pytest.warns(UserWarning, match="randomly initialised"):
        model = kj.ViT.from_preset(FIXTURES / "dinov2_headless", labels=["a", "b"])
    assert model.pooling == "token_and_mean"
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss)
    losses = [model.train_on_batch(noise(model.image_shape), np.arange(2)) for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]


def test_with_no_classes_the_model_gives_what_the_classifier_read():
    _, pixels, logits = loaded("dinov2")
    features = kj.ViT.from_preset(TINY / "dinov2", num_classes=0)(pixels)
    tensors = load_file(TINY / "dinov2" / "model.safetensors")
    classified = keras.ops.matmul(features, tensors["classifier.weight"].T)
    assert_close(classified + tensors["classifier.bias"], logits)


@pytest.mark.real_model
def test_the_real_dinov2_gives_transformers_features(references):
    pytest.importorskip("matplotlib")
    model = kj.ViT.from_preset("facebook/dinov2-small")
    assert_close(model(model.preprocess(real_photo())), references["real/dinov2-small"], atol=1e-4)

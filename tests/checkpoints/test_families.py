import functools
import warnings

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file

import keras_janus as kj
from keras_janus.bundle.folder import Bundle
from keras_janus.checkpoints import timm_vit
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.core.activations import Activations
from keras_janus.runtime.engine import EdgeEngine
from tests.checkpoints.inputs import FIXTURES, TINY, noise, real_photo

FAMILIES = ["vit", "deit", "dinov2", "timm", "videomae"]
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


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_librarys(family):
    model, pixels, logits = loaded(family)
    assert_close(model(pixels), logits)
    assert model.labels == (None if family == "timm" else [f"class_{i}" for i in range(7)])
    assert model.proportional_attention == (family != "videomae")


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_each_family(variant, references):
    model = kj.ViT.from_preset(FIXTURES / variant)
    assert_close(model(noise(model.image_shape)), references[f"variant/{variant}"], atol=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pruned_model_splits(family):
    model, pixels, logits = loaded(family)
    pruned = keras.ops.convert_to_numpy(kj.prune(model, schedule=SCHEDULE)(pixels))
    assert np.abs(pruned - logits).max() > 1e-4
    for point in (0, 3, 5):
        edge, cloud = kj.split(model, point, schedule=SCHEDULE)
        assert_close(cloud(edge(pixels)), pruned)
    edge, _ = kj.split(model, 1, schedule=SCHEDULE)
    sizes = keras.ops.convert_to_numpy(edge(pixels)["sizes"])
    assert (sizes[:, : model.geometry.num_special] == 1).all()
    assert (sizes.sum(axis=1) == model.geometry.num_tokens).all()


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="exports need TensorFlow")
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_both_halves_of_a_bundle_match_keras(family, tmp_path):
    model, pixels, logits = loaded(family)
    bundle = Bundle.open(kj.export_bundle(model, tmp_path, quantize=None))
    assert bundle.manifest.preprocessing == model.preprocessing
    engine = EdgeEngine(bundle.file("edge"), bundle.manifest.geometry)
    start = Activations(0, pixels[0])
    assert_close(engine.run(start, model.schedule).values, logits[0], atol=1e-4)
    pruned = keras.ops.convert_to_numpy(kj.prune(model, schedule=SCHEDULE)(pixels[:1]))
    assert_close(engine.run(start, SCHEDULE).values, pruned[0], atol=1e-4)
    assert_close(keras.saving.load_model(bundle.file("cloud"))(pixels), logits)


@pytest.mark.parametrize(
    ("family", "size"),
    [
        *[(family, size) for family in FAMILIES[:4] for size in ("32x32", "64x80")],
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


def test_timm_names_mean_what_they_mean_to_timm(edited, references):
    checkpoint = Checkpoint(edited("timm"))
    expected = {k[5:]: v.tolist() for k, v in references.items() if k.startswith("timm/")}
    assert len(expected) > 40
    for name, shape in expected.items():
        checkpoint.config = {"architecture": name}
        reading = timm_vit.read(checkpoint)
        keys = ("hidden_dim", "num_layers", "num_heads", "mlp_dim", "class_token", "layer_scale")
        got = [reading.arguments[key] for key in keys]
        got += [reading.blocks.qkv_biases[0] is not None, reading.positions.covers_special]
        assert got == shape, name


def test_timm_labels_come_from_its_config(edited):
    folder = edited("timm", label_names=list("abcdefg"), label_descriptions={"b": "bee"})
    assert kj.ViT.from_preset(folder).labels == ["a", "bee", *"cdefg"]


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

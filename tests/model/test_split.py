import pickle

import keras
import numpy as np
import pytest

import keras_janus as kj

to_numpy = keras.ops.convert_to_numpy
MIXED = kj.Schedule(merge=[5, 3, 30, 1], drop=[2, 0, 4, 40], method="weighted")


def test_matches_transformers(tiny_model, tiny_expected):
    logits = to_numpy(tiny_model(tiny_expected["pixels"]))
    np.testing.assert_allclose(logits, tiny_expected["logits"], atol=1e-5)


@pytest.mark.parametrize("point", range(6))
@pytest.mark.parametrize("plan", [{"alpha": 0.9}, {"schedule": MIXED}])
def test_split_equals_unsplit(tiny_model, tiny_expected, point, plan):
    images = tiny_expected["pixels"]
    edge, cloud = kj.split(tiny_model, point, **plan)
    cut = edge(images)
    assert set(cut) == {0: {"images"}, 5: {"logits"}}.get(point, {"tokens", "sizes"})
    expected = to_numpy(kj.prune(tiny_model, **plan)(images))
    np.testing.assert_allclose(to_numpy(cloud(cut)), expected, atol=1e-5)
    np.testing.assert_allclose(to_numpy(cloud(edge(images[:1]))), expected[:1], atol=1e-5)


@pytest.mark.parametrize(("point", "jit"), [(0, False), (2, False), (2, True), (5, True)])
def test_halves_predict_and_reload(tiny_model, tiny_expected, point, jit, tmp_path):
    values = np.concatenate([tiny_expected["pixels"]] * 2)[:3]
    expected = to_numpy(kj.prune(tiny_model, schedule=MIXED)(values))
    for half in kj.split(tiny_model, point, schedule=MIXED):
        half.save(tmp_path / "half.keras")
        loaded = keras.saving.load_model(tmp_path / "half.keras")
        loaded.compile(jit_compile=jit)
        values = loaded.predict(values, batch_size=3 if jit else 2, verbose=0)
    np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.parametrize("point", [0, 2, 5])
def test_halves_go_from_a_file_to_a_label_after_loading(tiny_model, photo, point, tmp_path):
    halves = kj.split(tiny_model, point)
    for half in halves:
        half.save(tmp_path / f"{half.name}.keras")
    loaded = [keras.saving.load_model(tmp_path / f"{half.name}.keras") for half in halves]
    images = tiny_model.preprocess([photo])
    for edge, cloud in (halves, loaded, pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(edge.preprocess([photo]), images)
        np.testing.assert_allclose(cloud(edge(images)), tiny_model(images), atol=1e-5)
        assert (cloud.labels, cloud.output_kind) == (tiny_model.labels, "softmax")


def test_raw_pixels_are_refused_unless_the_model_takes_them(tiny_model):
    pixels = np.random.default_rng(0).integers(256, size=(2, *tiny_model.image_shape), dtype="u1")
    edge, _ = kj.split(tiny_model, 2)
    floats, dark = pixels.astype("f"), pixels // 64
    for run in (edge, edge.predict, edge.predict_on_batch, kj.split(tiny_model, 0)[1]):
        for images in (pixels, dark, {"images": floats}, keras.ops.convert_to_tensor(floats)):
            with pytest.raises(ValueError, match=r"from -1 to 1, as its `preprocess` gives"):
                run(images)
    raw = {"scale": 1.0, "mean": [0.0] * 3, "std": [1.0] * 3}
    unscaled, _ = kj.split(kj.ViT.from_keras(tiny_model, preprocessing=raw), 0)
    np.testing.assert_array_equal(unscaled(pixels)["images"], pixels)


def test_halves_share_the_weights_and_leave_the_model_alone(tiny_model, tiny_expected):
    edge, cloud = kj.split(tiny_model, 2, 1.0)
    shared = [id(weight) for weight in edge.weights + cloud.weights]
    assert sorted(shared) == sorted(map(id, tiny_model.weights))
    assert edge.output["tokens"].shape[1] == 37 - 8 - 4
    test_matches_transformers(tiny_model, tiny_expected)


def test_splitting_keeps_a_pruned_models_schedule(tiny_model):
    pruned = kj.prune(tiny_model, alpha=1.0)
    assert kj.split(pruned, 1)[0].output["tokens"].shape[1] == 29
    assert kj.split(pruned, 1, 0)[0].output["tokens"].shape[1] == 37


@pytest.mark.parametrize(
    ("point", "alpha", "message"),
    [
        (-1, 0, "from 0 .* to 5"),
        (6, 0, "from 0 .* to 5"),
        (1.5, 0, "integer"),
        (1, -0.1, r"from 0 to 1\.\d+"),
        (1, 3, r"from 0 to 1\.\d+"),
        (1, float("nan"), "alpha=nan"),
    ],
)
def test_out_of_range(tiny_model, point, alpha, message):
    with pytest.raises(ValueError, match=message):
        kj.split(tiny_model, point, alpha)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
@pytest.mark.slow
def test_a_pruned_model_learns(dtype):
    keras.utils.set_random_seed(0)
    model = kj.ViT((16, 24, 3), 4, 2, 2, 16, num_classes=2, dtype=dtype)
    pruned = kj.prune(model, schedule=kj.Schedule([6, 4], [2, 2], "weighted"))
    labels = np.arange(16) % 2
    images = np.random.default_rng(0).normal(labels[:, None, None, None] - 0.5, 1, (16, 16, 24, 3))
    before = model.get_weights()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    pruned.compile(keras.optimizers.Adam(1e-2), loss)
    history = pruned.fit(images, labels, epochs=12, verbose=0).history["loss"]
    assert history[-1] < history[0] / 4
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))

import logging
import os
import shutil
from collections import defaultdict

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import ExifTags, Image

import keras_janus as kj
from keras_janus.bundle.calibration import is_calibrated, read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.network import Origin
from keras_janus.core.photo_record import PhotoRecord, photo_id
from keras_janus.core.quality import Quality
from keras_janus.core.task import SOFTMAX
from keras_janus.datasets.data_set import read_data_set
from keras_janus.export.networks import keras_model
from keras_janus.models.loading import load_network
from keras_janus.models.parts import parts_of
from keras_janus.training import storing
from keras_janus.training.heads import fit_ridge, under_new_head
from keras_janus.training.loop import later_layers
from keras_janus.training.photos import Features, Photos
from keras_janus.training.planning import replaced_by_distill
from keras_janus.training.students import Answers, Heads, fit_heads
from tests.cli.support import invoke

TINTS = {"red": (150, 0, 0), "green": (0, 150, 0), "blue": (0, 0, 150)}


def tinted(paint, folder, count, seed=0):
    for name, tint in TINTS.items():
        paint(folder / name, count, tint, seed)
    return folder


def bundle_for_tints(paint, folder, kind):
    """Its head is fitted by least squares, so that it tells the three tints apart."""
    keras.utils.set_random_seed(0)
    shape = (32, 32, 3), 4, 1, 2, 16, 16
    model = kj.ViT(*shape, pooling="mean", labels=list(TINTS), output_kind=kind)
    head, photos = parts_of(model).head.classifier, tinted(paint, folder / "fitted", 20, seed=9)
    pixels = model.preprocess([x for name in TINTS for x in (photos / name).iterdir()])
    columns = []
    for picked in np.split(np.eye(16, 18), 6, axis=1):
        head.set_weights([picked, np.zeros(3)])
        columns.append(model(pixels).numpy())
    features = np.hstack([*columns, np.ones((60, 1))])
    fitted = np.linalg.lstsq(features, 8 * np.eye(3).repeat(20, axis=0) - 5, rcond=0.02)[0]
    head.set_weights([fitted[:16], fitted[-1]])
    return kj.export_bundle(model, folder / "bundle", quantize=None)


@pytest.fixture(scope="module")
def exported(paint, tmp_path_factory):
    return bundle_for_tints(paint, tmp_path_factory.mktemp("tints"), "softmax")


@pytest.fixture
def bundle(exported, tmp_path):
    return kj.Bundle(shutil.copytree(exported, tmp_path / "bundle"))


def small_cnn(classes=7, scale=1 / 255):
    keras.utils.set_random_seed(1)
    return keras.Sequential(
        [
            keras.Input((12, 12, 3)),
            layers.Rescaling(scale),
            layers.Conv2D(8, 3, strides=3),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.GlobalAveragePooling2D(),
            layers.Dense(12, activation="tanh"),
            layers.Dense(classes, activation="softmax"),
        ],
        name="small",
    )


def logits_by_tint(bundle, photos):
    """The stored student's, from Keras, with the shape (tints, photos, classes)."""
    folder = BundleFolder.open(bundle)
    student = keras_model(folder, folder.manifest.networks[-1])
    run = getattr(student, "model", student)
    return np.array([run(student.preprocessing.batch((photos / x).iterdir())) for x in TINTS])


def share_answered(logits, answers):
    return np.mean(logits.argmax(axis=-1) == np.array(answers)[:, None])


@pytest.mark.slow
def test_a_killed_command_goes_on_and_needs_no_labels(bundle, paint, clock, tmp_path, caplog):
    caplog.set_level(logging.INFO, "keras_janus")
    small_cnn().save(tmp_path / "small.keras")
    photos, fresh = tinted(paint, tmp_path / "photos", 30), tinted(paint, tmp_path / "new", 10, 1)
    (photos / "red" / "000.bmp").write_bytes(b"BM, and no more")
    command = [
        "distill",
        os.fspath(bundle),
        "--images",
        photos,
        "--student",
        tmp_path / "small.keras",
    ]
    command += ["--minutes", 3, "--label-column", "none", "--device-out", tmp_path / "device"]
    command = list(map(str, command))
    clock.kill_at = 100
    with pytest.raises(clock.Killed):
        invoke(command)
    done = invoke(command)

    assert done.exit_code == 0, done.exception
    assert "Resuming after" in caplog.text
    assert "0 of 8" in caplog.text
    assert 100 < clock.seconds < 180 + 31
    assert not list((tmp_path / "cache" / "training").iterdir())
    logits = logits_by_tint(bundle, fresh)
    assert share_answered(logits, [0, 1, 2]) > 0.9
    with kj.Client(tmp_path / "device", mean_cost=0.5) as client:
        results = [client.classify(path) for path in (fresh / "blue").iterdir()]
    assert "student_small" in {result.plan.variant for result in results}
    assert sum(result.label == "blue" for result in results) >= 9


@pytest.mark.parametrize("photos_are", ["few", "enough", "seen"])
def test_only_enough_new_photos_calibrate(photos_are, bundle, paint, tmp_path, monkeypatch):
    useless = Quality.of(np.zeros(9), np.full(9, 99), SOFTMAX)
    monkeypatch.setattr(storing, "_rivals", lambda *_: defaultdict(lambda: useless))
    monkeypatch.setattr(storing, "hardly_agrees", lambda *_: False)
    monkeypatch.setattr(storing, "ENOUGH_MEASURED", 100 if photos_are == "few" else 12)
    data, folder = read_data_set(tinted(paint, tmp_path / "photos", 40)), BundleFolder.open(bundle)
    record = PhotoRecord(frozenset(photo_id(x.path) for x in data.photos))
    chosen = data.select("distilling", record if photos_are == "seen" else None)
    model = under_new_head(load_network(small_cnn()), folder.manifest)
    level = storing.separate_level(folder.manifest, Origin.STUDENT, model, "small")
    folder, _ = storing.store_if_better(folder, {level: model}, [level], chosen, {})

    assert is_calibrated(folder) == (photos_are == "enough")
    _, *rows = bundle.info()["levels"]
    reported = {(x["variant"] == "student_small", x["agreement"] is not None) for x in rows}
    assert reported == {(True, photos_are != "seen"), (False, photos_are == "enough")}
    assert all(x.first.quality.known for x in read_calibration(folder).cascades)


def test_labels_outweigh_the_model_and_a_student_near_chance_is_not_kept(
    bundle, paint, tmp_path, caplog, monkeypatch
):
    # A real model is useless at a student's cost, but this tiny one is not.
    useless = Quality.of(np.zeros(9), np.full(9, 99), SOFTMAX)
    monkeypatch.setattr(storing, "_rivals", lambda *_: defaultdict(lambda: useless))
    caplog.set_level(logging.INFO, "keras_janus")
    photos, before, student = tmp_path / "photos", bundle.info(), small_cnn()
    weights = student.get_weights()
    for name, tint in zip(("green", "blue", "red"), TINTS.values(), strict=True):
        paint(photos / name, 40, tint)

    (row,) = bundle.distill(photos, student=student, minutes=2)
    assert (row["kept"], bundle.info()) == (False, before)
    assert row["top1"] > 0.8 > 0.2 > row["agreement"]
    assert all(map(np.array_equal, student.get_weights(), weights))
    assert len(list((tmp_path / "cache" / "training").iterdir())) == 1
    assert not replaced_by_distill(BundleFolder.open(bundle).manifest.networks, student)

    (row,) = bundle.distill(photos, student=student, minutes=1, label_column="none")
    assert "Resuming" not in caplog.text
    assert (row["kept"], row["top1"]) == (True, None)
    networks = BundleFolder.open(bundle).manifest.networks
    assert [x.name for x in replaced_by_distill(networks, student)] == [row["variant"]]


@pytest.mark.slow
def test_a_vit_learns_a_sigmoid_models_scores(paint, tmp_path):
    bundle = kj.Bundle(bundle_for_tints(paint, tmp_path, "sigmoid"))
    student = kj.ViT((8, 8, 3), 4, 1, 2, 12, 12, pooling="mean")
    weights, photos = student.get_weights(), tinted(paint, tmp_path / "photos", 30)
    (row,) = bundle.distill(photos, student=student, minutes=2, label_column="none")
    assert row["kept"]
    assert all(map(np.array_equal, student.get_weights(), weights))
    logits = logits_by_tint(bundle, tinted(paint, tmp_path / "new", 10, 1))
    assert np.mean((logits > 0) == np.eye(3, dtype=bool)[:, None]) > 0.9


@pytest.mark.parametrize("command", ["finetune", "distill"])
def test_portrait_photos_are_trained_on_upright(command, bundle, clock, tmp_path, monkeypatch):
    photos, exif, random = tmp_path / "photos", Image.Exif(), np.random.default_rng(0)
    exif[ExifTags.Base.Orientation] = 6  # As a phone held upright stores its photos.
    for index in range(24):
        fading = np.linspace(200, 0, 60)[:, None, None] + random.integers(0, 50, (60, 40, 3))
        path = photos / list(TINTS)[index % 3] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rot90(fading).astype(np.uint8)).save(path, exif=exif)
    read, crops = Photos.read, []

    def read_until_training(self, numbers):
        found, pixels = read(self, numbers)
        if min(numbers) >= 2 * len(self):
            crops.extend(pixels)
            raise clock.Killed
        return found, pixels

    monkeypatch.setattr(Photos, "read", read_until_training)
    train = {
        "finetune": lambda: kj.finetune(kj.ViT((16, 16, 3), 4, 1, 1, 8, 8), photos),
        "distill": lambda: bundle.distill(photos, student=small_cnn()),
    }
    with pytest.raises(clock.Killed):
        train[command]()
    rows = np.mean(crops, axis=(2, 3))
    assert len(rows) == 16
    assert (rows[:, 0] > rows[:, -1] + 40).all()  # Bright at the top, as the photos are shown.


def test_a_student_with_the_bundles_classes_starts_from_its_own_head(exported):
    manifest, model = BundleFolder.open(exported).manifest, small_cnn(3)
    kernel = model.layers[-1].get_weights()[0]
    same, other = (
        under_new_head(load_network(model, labels=labels), manifest).head.get_weights()
        for labels in (["blue", "red", "green"], ["cat", "dog", "red"])
    )
    np.testing.assert_array_equal(same[0], kernel[:, [1, 2, 0]])
    assert not other[0].any()

    # Four photos cannot show twelve features' weights, so only its own head can be right.
    features = np.random.default_rng(0).normal(size=(24, 12)).astype(np.float32)
    answers = Answers(Features(np.arange(4), features[:4]), np.full(4, -1), [2 * same[0], same[1]])
    first = fit_heads(features[:4], answers, np.arange(4), *same)
    found, bias = Heads(first).classifier()
    np.testing.assert_allclose(features @ found + bias, features @ answers.head[0], atol=1e-4)


def test_a_new_head_reads_the_features_of_the_network_as_it_was(exported):
    normalization = layers.Normalization()
    body = [normalization, layers.Flatten(), layers.Dense(5, activation="relu")]
    model = keras.Sequential([keras.Input((4, 4, 3)), *body])
    pixels = np.random.default_rng(0).uniform(0, 255, (6, 4, 4, 3)).astype(np.float32)
    normalization.adapt(pixels)
    student = under_new_head(load_network(model), BundleFolder.open(exported).manifest)
    np.testing.assert_allclose(student.backbone(pixels), model(pixels), atol=1e-5)


@pytest.mark.parametrize("width", [4, 30])
def test_ridge_regression_is_least_squares_with_a_penalty(width):
    features, targets = np.split(np.random.default_rng(0).normal(3, 2, (12, width + 2)), [width], 1)
    penalty = np.sqrt(features.var(axis=0).sum()) * np.eye(width, width + 1)
    rows = np.vstack([np.hstack([features, np.ones((12, 1))]), penalty])
    wanted = np.linalg.lstsq(rows, np.vstack([targets, np.zeros((width, 2))]), rcond=None)[0]
    np.testing.assert_allclose(np.vstack(fit_ridge(features, targets)), wanted, atol=1e-5)


def test_folded_norms_give_the_outputs_and_gradients_of_keras():
    pixels = keras.Input((9, 9, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, strides=2, padding="same")(pixels))
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, use_bias=False)(x)
    x = layers.Conv2D(8, 1, groups=2)(layers.BatchNormalization(scale=False)(x))
    x = layers.Conv2D(4, 1, activation="tanh")(x + layers.BatchNormalization()(x))
    model = keras.Model(pixels, layers.Dropout(0.5)(layers.BatchNormalization()(x)))
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.05, 0.3, x.shape) for x in model.weights])
    images, weights = (
        tf.constant(random.normal(size=(2, 9, 9, 3)), "float32"),
        model.trainable_weights,
    )

    def outputs_and_gradients(run):
        with tf.GradientTape() as tape:
            outputs = run(images)
        return [outputs, *tape.gradient(outputs, [x.value for x in weights])]

    with later_layers(model) as trainable:
        assert 0 < len(trainable.variables) < len(weights)
        assert "call" in vars(model.layers[1])  # It is folded.
        found = outputs_and_gradients(lambda x: model(x, training=trainable.training))
    for ours, wanted in zip(found, outputs_and_gradients(model), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-3, atol=1e-4)


class Unregistered(keras.Layer):
    def call(self, x):
        return x


def test_mistakes_are_named_before_any_photo_is_read(bundle, paint, clock, tmp_path):
    photos, listed = paint(tmp_path / "photos", 10), tmp_path / "list.csv"
    listed.write_text("file,label\n" + "".join(f"{x},mauve\n" for x in photos.iterdir()))
    unsaved = keras.Sequential([keras.Input((12, 12, 3)), Unregistered(), small_cnn()])
    for images, arguments, message in (
        (photos, {"student": unsaved}, "able to load"),
        (photos, {"student": small_cnn(), "cost": 0.3}, r"cost=\[0.3\]"),
        (photos, {"preprocessing": "tf"}, "are for a `student`"),
        (photos, {"student": small_cnn(scale=1)}, "give `preprocessing`"),
        (photos, {"student": kj.ViT((32, 32, 3), 4, 2, 2, 16, 16)}, "do less work"),
        (listed, {"student": small_cnn()}, "line 2.*'mauve'"),
    ):
        with pytest.raises(ValueError, match=message):
            bundle.distill(images, **arguments)
    assert clock.seconds == 0

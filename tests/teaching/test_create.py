"""From photos to a cascade, on tiny models that tell colours apart."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.teaching.learning import read_heads
from tests.teaching.support import BLACK, COLOURS, OWN, answers, paint, wrong
from tests.updates.support import stored_pictures


def small_network():
    keras.utils.set_random_seed(1)
    layers, pixels = keras.layers, keras.Input((12, 12, 3))
    x = layers.Conv2D(6, 3, 2, activation="tanh")(layers.Rescaling(1 / 127.5, -1)(pixels))
    x = layers.Add()([x, layers.Conv2D(6, 1, activation="tanh")(x)])
    x = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 3, 2, activation="tanh")(x))
    return keras.Model(pixels, layers.Dense(1000)(layers.Dense(4)(x)), name="small")


def with_frozen_network(classifier, kind, folder, lowered_by):
    """A bundle whose logits are low, as those of SigLIP's prompts, which all score under a half."""
    model = kj.ViT.from_config(classifier.get_config() | {"output_kind": kind})
    *weights, bias = classifier.get_weights()
    model.set_weights([*weights, bias - lowered_by])
    bundle = kj.Bundle(kj.export_bundle(model, folder, None))
    bundle.add(small_network(), frozen=True)
    return bundle


def loose(folder, names=tuple(COLOURS), count=14, seed=5):
    """Photos in no class folder."""
    for path in list(paint(folder, names, count, seed).glob("*/*")):
        path.rename(folder / f"{path.parent.name}-{path.name}")
    for name in names:
        (folder / name).rmdir()
    return folder


@pytest.fixture(scope="module")
def created(embedding_model, album, tmp_path_factory):
    folder = tmp_path_factory.mktemp("created")
    more, small = loose(folder / "more"), small_network()
    options = {"unlabelled": more, "model": embedding_model, "small": small, "threads": 1}
    return kj.Bundle.create(folder / "own", album / "taught", **options)


@pytest.fixture
def own(created, tmp_path):
    return kj.Bundle(shutil.copytree(created, tmp_path / "own"))


def test_the_cascade_runs_by_default_and_arguments_override_it(created, album):
    default, alone = (answers(created, album / "fresh", **x) for x in ({}, {"cost": 1}))
    assert wrong(default) == wrong(alone) == {}
    assert {x.plan.variant for x in alone.values()} == {None}
    assert np.mean([x.plan.variant == "small" and x.sure for x in default.values()]) > 0.7
    passed = [x for x in default.values() if "second_pass" in x.stages_ms]
    assert all(x.cost > 1 and x.plan.variant is None for x in passed)
    cheap = answers(created, album / "fresh", mean_cost=0.2)
    assert np.mean([x.cost for x in cheap.values()]) < 0.25


@pytest.mark.parametrize("kind", ["convolutional", "vit"])
def test_a_frozen_network_sees_the_sides_of_a_wide_frame(kind, embedding_model, album, tmp_path):
    small, crop = small_network(), {"resize": 13}
    if kind == "vit":
        small, crop = kj.ViT((12, 12, 3), 12, 1, 2, 8, pooling="mean", preprocessing=crop), None
    options = {"model": embedding_model, "small": small, "preprocessing": crop, "threads": 1}
    own = kj.Bundle.create(tmp_path / "own", album / "taught", **options)
    empty = np.zeros((20, 80, 3), np.uint8)
    item = empty.copy()
    item[:, :15] = 255
    with kj.Client(own, cost=min(x["cost"] for x in own.info()["levels"])) as client:
        results = [client.classify(x) for x in (empty, item)]
    assert results[0].plan.variant is not None
    assert not np.allclose(results[0].features, results[1].features, atol=0.01)


def test_junk_goes_on_to_the_model_and_is_unknown(created):
    with kj.Client(created) as client:
        result = client.classify(np.full_like(BLACK, (255, 0, 255)))
    assert (result.unknown, result.sure, result.plan.variant) == (True, False, None)


def test_no_unlabelled_picture_is_kept_and_none_counts_twice(own, created):
    before = own.info()["model"]
    own.teach(unlabelled=kj.Bundle(created)._path.with_name("more"))
    assert own.info()["model"] == before
    assert sum(blob.startswith(b"\xff\xd8") for blob in stored_pictures(own)) == 40
    report = own.report()
    assert (report["lessons"], report["accuracy"]) == (40, pytest.approx(1, abs=0.02))
    assert 40 < report["unlabelled"] <= 70
    assert report["agreement"] >= 0.95
    assert report["second_share"] >= 0.05  # That many known photos seem unknown, and go on.


def cyan_photos(bundle):
    """How many photos the small network has of the sixth class."""
    opened = BundleFolder.open(bundle)
    return int((read_heads(opened).by_role[opened.manifest.frozen.role].truths == 5).sum())


def test_a_lesson_reaches_both_networks_and_relabels(own, tmp_path):
    COLOURS["cyan"] = (30, 200, 200)
    try:
        own.teach(unlabelled=loose(tmp_path / "more", ["cyan"], 12))
        used = cyan_photos(own)
        own.teach(paint(tmp_path / "cyan", ["cyan"], 4, seed=8))
        fresh = paint(tmp_path / "fresh", ["cyan"], 6, seed=9)
    finally:
        del COLOURS["cyan"]
    assert (used, cyan_photos(own) > 4) == (0, True)  # Four are lessons.
    for rules in ({}, {"cost": 1}, {"cost": 0.2}):
        assert wrong(answers(own, fresh, **rules)) == {}


def test_a_correction_holds_in_the_cascade(own, album):
    photo = album / "fresh" / "red" / "00.png"
    with kj.Client(own) as client:
        client.teach(photo, "blue")
        assert client.classify(photo).label == "blue"
    with kj.Client(own, cost=0.2) as client:
        assert client.classify(photo).label == "blue"


def test_one_scene_and_junk_spoil_neither_answers_nor_figures(own, album, tmp_path):
    before, random = own.report(), np.random.default_rng(0)
    (camera := tmp_path / "camera").mkdir()
    scene = np.asarray(Image.open(album / "taught" / "red" / "00.png"), int)
    for n in range(120):
        pixels = scene + random.integers(-3, 4, scene.shape) + n % 7
        Image.fromarray(pixels.astype(np.uint8)).save(camera / f"scene-{n}.png")
    for n in range(12):
        junk = random.integers(0, 60, (2, 2, 3)) + np.array([190, 0, 190]) * (n % 2)
        Image.fromarray(junk.astype(np.uint8)).resize((40, 40)).save(camera / f"junk-{n}.png")
    own.teach(unlabelled=camera)
    assert own.report()["unlabelled_used"] <= before["unlabelled_used"] + 3
    assert wrong(answers(own, album / "fresh")) == {}
    assert kj.Client(own).classify(camera / "junk-1.png").unknown


def test_a_device_learns_more_without_keras_and_an_update_carries_it(own, album, tmp_path):
    device = own.write_device_copy(tmp_path / "device")
    assert device.info()["model"] == own.info()["model"]
    assert device.report() == own.report()
    collected = loose(tmp_path / "collected", seed=6)
    (collected / "red").mkdir()
    (collected / "red-00.png").rename(collected / "red" / "00.png")
    code = (
        "import sys; sys.modules.update(keras=None, tensorflow=None); "
        "from keras_janus.cli.app import main; main()"
    )
    flags = "teach", device, "--images", collected, "--unlabelled", collected
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert "Second passes" in done.stdout, done.stderr
    assert device.report()["lessons"] == 41
    assert device.report()["unlabelled"] > own.report()["unlabelled"] + 30
    other = own.write_device_copy(tmp_path / "other")
    assert other.update(device)["model"] == device.info()["model"]
    assert wrong(answers(other, album / "fresh")) == {}


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_class_names_and_a_folder_of_photos_are_enough(kind, tuned, album, tmp_path):
    bundle = with_frozen_network(tuned, kind, tmp_path / "bundle", lowered_by=30)
    assert {
        x.plan.variant for x in answers(bundle, album / "own-fresh", deadline_ms=1e-3).values()
    } != {"small"}
    bundle.teach(unlabelled=loose(tmp_path / "more", OWN, 24))
    results = answers(bundle, album / "own-fresh")
    assert wrong(results) == {}
    assert {x.output_kind for x in results.values()} == {kind}
    assert any(x.plan.variant == "small" for x in results.values())
    assert bundle.report()["accuracy"] is None


def test_the_command_without_unlabelled_photos(embedding_model, album, tmp_path, cli):
    embedding_model.save(large := tmp_path / "large.keras")
    small_network().save(small := tmp_path / "small.keras")
    flags = "--images", album / "taught", "--model", large, "--small", small
    done = cli("create", tmp_path / "own", *flags, "--device-out", tmp_path / "device")
    for told in ("5 classes", "Accuracy:       100.0% (", "frames a second", "--unlabelled"):
        assert told in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Next: keras-janus classify ")
    assert not {"codec", "server"} & set((done.stdout + done.stderr).lower().split())
    row = json.loads(
        cli("classify", tmp_path / "device", album / "fresh/red/00.png", "--json").stdout
    )
    assert row["label"] == "red"


def test_bad_input_is_refused_before_any_work(album, tuned, tmp_path):
    for message, arguments in {
        "needs `images`": {},
        "two classes": {"images": paint(tmp_path / "one", ["red"])},
        "gone": {"images": album / "taught", "unlabelled": tmp_path / "gone"},
        "Received: a classifier": {
            "images": album / "taught",
            "model": tuned,
            "small": small_network(),
        },
    }.items():
        with pytest.raises((ValueError, OSError), match=message):
            kj.Bundle.create(tmp_path / "own", **arguments)
    assert not (tmp_path / "own").exists()


def test_near_copies_do_not_vouch_for_each_other(embedding_model, tmp_path):
    """The classes are random pictures, so only a copy could tell them apart."""
    random = np.random.default_rng(0)
    for name in "abcde":
        (tmp_path / "photos" / name).mkdir(parents=True)
        for view in range(3):
            pixels = np.asarray(
                Image.fromarray(random.integers(9, 240, (4, 4, 3), np.uint8)).resize((40, 40))
            )
            for shot in range(4):
                Image.fromarray(pixels + np.uint8(shot)).save(
                    tmp_path / "photos" / name / f"{shot}{view}.png"
                )
    options = {"model": embedding_model, "small": small_network(), "threads": 1}
    report = kj.Bundle.create(tmp_path / "own", tmp_path / "photos", **options).report()
    assert report["accuracy_interval"][0] < 0.2 < report["accuracy_interval"][1]
    with pytest.raises(ValueError, match="lessons for other classes: 'a'"):
        kj.Bundle.create(tmp_path / "own", paint(tmp_path / "more"), replace=True, **options)


def test_small_items_in_a_still_scene_count_and_can_be_taken_back(own, tmp_path):
    before, items = own.report()["unlabelled"], loose(tmp_path / "items", count=4, seed=11)
    for path in items.iterdir():
        scene = Image.new("RGB", (640, 480), "gray")
        scene.paste(Image.open(path).resize((64, 48)), (64, 48))
        scene.save(path)
    own.teach(unlabelled=items)
    whole = own.report()
    own.teach(unlabelled=items, region=(0.1, 0.1, 0.2, 0.2))
    assert own.report()["unlabelled"] >= before + 18
    assert own.report()["unlabelled_used"] > whole["unlabelled_used"] + 4
    assert own.forget(images=items) >= 18
    assert own.report()["unlabelled"] == before


def test_a_copy_at_any_precision_keeps_the_unlabelled_photos_and_a_device_its_figures(
    own, album, tmp_path
):
    copy = own.export(tmp_path / "float", quantize=None)
    assert copy.report()["unlabelled"] == own.report()["unlabelled"]
    own.teach(album / "fresh" / "red" / "00.png", label="blue")
    assert own.write_device_copy(tmp_path / "device").report() == own.report()


def test_hard_frames_do_not_stretch_the_threshold(embedder, album, tmp_path):
    embedder.teach(album / "taught")
    hard = shutil.copytree(album / "fresh", tmp_path / "hard")
    for path in hard.glob("*/*"):
        Image.open(path).point(lambda x: 0.6 * x).save(path)
    junk = [np.full_like(BLACK, (x, y, 130)) for x in (60, 130, 220) for y in (0, 130)]

    def refused():
        with kj.Client(embedder) as client:
            return sum(client.classify(picture).unknown for picture in junk)

    before = refused()
    embedder.teach(hard / "yellow", label="yellow")
    assert refused() >= before - 1 > 2

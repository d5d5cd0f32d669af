import logging
import shutil

import keras
import numpy as np
import pytest
from scipy.special import softmax

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.photo_record import photo_id
from keras_janus.core.plan import Plan
from keras_janus.core.schedule import relative_cost
from keras_janus.core.task import EMBEDDING, SOFTMAX
from keras_janus.evaluation.evaluator import Evaluator
from keras_janus.export.tflite import runner
from keras_janus.training.students import smaller_copies
from tests.cli.support import invoke


def distilled_levels(bundle):
    return [x for x in read_calibration(bundle).levels if x.network.has_own_weights]


def small_model(**arguments):
    keras.utils.set_random_seed(0)
    model = kj.ViT((32, 32, 3), 4, 1, 2, 16, 16, pooling="mean", **arguments)
    positions = model.get_layer("embedding").positions  # Large, so that resizing them does harm.
    positions.assign(np.random.default_rng(0).normal(size=positions.shape))
    return model


@pytest.mark.slow
def test_a_killed_run_goes_on_and_gives_an_ordinary_model(paint, clock, tmp_path, caplog):
    caplog.set_level(logging.INFO, "keras_janus")
    model, folder = small_model(), paint(tmp_path / "photos", 60)
    (folder / "000.bmp").write_bytes(b"BM, and no more")
    weights, clock.kill_at = model.get_weights(), 200
    with pytest.raises(clock.Killed):
        kj.distill(model, folder, cost=0.4, minutes=4)
    assert caplog.text.count("000.bmp") == 1
    student = kj.distill(model, folder, cost=0.4, minutes=4)

    assert "Resuming after 2.9 minutes" in caplog.text
    assert 240 < clock.seconds < 240 + 31  # At most half a minute is done twice.
    assert not list((tmp_path / "cache" / "training").iterdir())
    assert all(map(np.array_equal, model.get_weights(), weights))
    assert relative_cost(student.schedule, student.geometry, model.geometry) <= 0.4
    student.save(tmp_path / "student.keras")
    loaded = keras.saving.load_model(tmp_path / "student.keras")
    record = loaded.photo_record
    assert (len(record.trained_on), len(record.held_out), model.photo_record) == (54, 6, None)
    assert record.trained_on | record.held_out == set(map(photo_id, folder.iterdir()))
    fresh = sorted(paint(tmp_path / "fresh", 30, seed=1).iterdir())
    wanted, *found = (
        each(each.preprocess(fresh)).numpy()
        for each in (model, loaded, *smaller_copies(model, [0.4]))
    )
    trained, untrained = (EMBEDDING.loss(x, wanted).mean() for x in found)
    assert trained < untrained / 2


def test_the_command_adds_levels_and_keeps_them_against_worse_ones(paint, clock, tmp_path, caplog):
    model = small_model(num_classes=5)
    folder = kj.export_bundle(model, tmp_path / "bundle", quantize=None, runtime="onnx")
    before, photos = BundleFolder.open(folder), paint(tmp_path / "photos", 100)

    def distill(*options):
        command = ["distill", folder, "--images", photos, "--cost", 0.3, *options]
        return invoke(command)

    done = distill("--cost", 0.2, "--minutes", 6, "--device-out", tmp_path / "device")
    assert done.exit_code == 0, done.exception
    assert 180 < clock.seconds <= 360
    after, device = BundleFolder.open(folder), BundleFolder.open(tmp_path / "device")
    assert before.manifest.files.items() < after.manifest.files.items()
    levels = distilled_levels(device)
    assert [level.cost for level in levels] == pytest.approx([0.3, 0.2], abs=0.01)
    # The other levels are measured too, so that no student has to compete with a prior.
    assert {level.quality.images for level in read_calibration(device).levels[1:]} == {10}
    assert not [role for role in device.manifest.files if role.startswith(("cloud", "keras"))]

    bench = Evaluator.for_batches(device, threads=1)
    plans = [bench.exported, *map(Plan, levels)]
    fresh = sorted(paint(tmp_path / "fresh", 40, seed=1).iterdir())
    rows = [bench.run(DecodedImage(path, device.manifest), plans) for path in fresh]
    wanted, *found = np.swapaxes([[outcome.logits for outcome in row] for row in rows], 0, 1)
    untrained = smaller_copies(model, [0.3, 0.2])
    for trained, rival in zip(found, untrained, strict=True):
        both = trained, rival(rival.preprocess(fresh)).numpy()
        ours, theirs = (SOFTMAX.loss(x, wanted).mean() for x in both)
        assert ours < theirs / 2

    caplog.set_level(logging.INFO, "keras_janus")
    for cost, told in ((1, False), (0.68, True)):
        portable = ["tflite", folder, "--out", tmp_path / "a.tflite", "--cost", cost]
        assert invoke(portable).exit_code == 0
        assert ("the bundle runs distilled-" in caplog.text) == told

    best = found[np.argmin([level.quality.loss for level in levels])]
    # A client that can run only one of the two models reads only that one's file.
    for cost, unread, expected in ((0.3, "edge", best[0]), (1, "distilled", wanted[0])):
        copy = BundleFolder.open(shutil.copytree(device.folder, tmp_path / unread))
        copy.file(unread).unlink()
        with kj.Client(copy.folder, cost=cost, runtime="litert") as client:
            for deadline_ms in (None, 1e-3, 1e4):
                logits = client.classify(fresh[0], deadline_ms=deadline_ms).logits
                np.testing.assert_allclose(logits, expected, atol=1e-5)

    files = sorted(folder.iterdir())
    assert "so it is unchanged" in str(distill("--minutes", 0.01, "--replace").exception)
    assert (BundleFolder.open(folder).manifest, sorted(folder.iterdir())) == (after.manifest, files)
    assert len(list((tmp_path / "cache" / "training").iterdir())) == 1  # It can be resumed.

    name = levels[0].network.name
    portable = kj.Bundle(folder).write_tflite(tmp_path / "student.tflite", variant=name)
    student = keras.saving.load_model(after.file(f"keras-{name}"))
    pixels = student.preprocessing.pixels(fresh[0])
    wanted_scores = softmax(student(student.preprocess(fresh[0]))[0])
    np.testing.assert_allclose(
        runner(portable.read_bytes())(pixels)["scores"][0], wanted_scores, atol=1e-4
    )
    with kj.Client(
        kj.Bundle(folder).export(tmp_path / "int8", quantize="int8"), cost=0.3
    ) as client:
        assert client.classify(fresh[0]).plan.variant.startswith("distilled")

    of_onnx = {"onnx", "onnx-weights", "distilled-onnx", "distilled-onnx-weights"}
    for runtime, lost in (("onnx", set()), ("litert", of_onnx)):
        again = BundleFolder.open(kj.export_bundle(model, folder, quantize=None, runtime=runtime))
        assert after.manifest.files.keys() - again.manifest.files.keys() == lost
        with kj.Client(folder, cost=0.3, runtime=runtime) as client:
            np.testing.assert_allclose(client.classify(fresh[0]).logits, best[0], atol=1e-4)
    assert f"keeps its network {name}" in caplog.text


@pytest.mark.slow
def test_by_default_the_first_student_also_runs_with_less_merging(paint, clock, tmp_path):
    folder = kj.export_bundle(small_model(num_classes=5), tmp_path / "bundle", quantize=None)
    command = ["distill", folder, "--images", paint(tmp_path / "photos", 60), "--minutes", 4]
    assert invoke(command).exit_code == 0
    *milder, first, _ = distilled_levels(BundleFolder.open(folder))
    assert {level.network for level in milder} == {first.network}
    assert all(first.cost <= 0.3 < level.cost <= 0.5 for level in milder)


@pytest.mark.slow
def test_calibration_promises_nothing_from_a_students_own_photos(paint, tmp_path, caplog):
    folder = kj.export_bundle(small_model(num_classes=5), tmp_path / "bundle", quantize=None)
    photos = paint(tmp_path / "photos", 60)

    def levels_after(command, images, *options):
        arguments = [command, folder, "--images", images, *options]
        done = invoke(arguments)
        assert done.exit_code == 0, done.exception
        return distilled_levels(BundleFolder.open(folder))

    held_out = levels_after("distill", photos, "--minutes", 4)
    for path in sorted(photos.iterdir()):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    levels_after("calibrate", photos)
    counts = {x.quality.images for x in read_calibration(BundleFolder.open(folder)).levels[1:]}
    assert counts == {level.quality.images for level in held_out} == {6}
    fresh = levels_after("calibrate", paint(tmp_path / "fresh", 9, seed=1))
    assert {level.quality.images for level in fresh} == {9}
    bundle = BundleFolder.open(folder)
    unseen = bundle.photo_record(bundle.manifest.networks).held_out
    for path in [path for path in photos.iterdir() if photo_id(path) in unseen]:
        path.unlink()
    assert levels_after("calibrate", photos) == fresh
    assert "trained on 54 of these images" in caplog.text


def test_bad_arguments_are_named(paint, tmp_path):
    model = small_model()
    with pytest.raises(ValueError, match="minutes=0"):
        kj.distill(model, tmp_path, minutes=0)
    with pytest.raises(ValueError, match=r"at least 8 images\. Received: 3"):
        kj.distill(model, paint(tmp_path / "few", 3), cost=0.5)
    for path in paint(tmp_path / "broken", 12).iterdir():
        path.write_bytes(b"BM" + path.name.encode())
    with pytest.raises(ValueError, match="None of 8 images can be read"):
        kj.distill(model, tmp_path / "broken", cost=0.5)

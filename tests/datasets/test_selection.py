"""Which photos each purpose takes, and what counts as a copy."""

import logging
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_janus.core.photo_record import PhotoRecord, photo_id
from keras_janus.datasets.data_set import read_data_set


def numbered(**counts):
    return [f"{x.replace('_', '/')}/{n}.png" for x, count in counts.items() for n in range(count)]


def names(entries):
    return {entry.name for entry in entries}


def test_each_purpose_takes_its_split_and_says_so(lay_out, caplog):
    caplog.set_level(logging.INFO, "keras_janus")
    files = {x: numbered(**{f"{x}_a": 5, f"{x}_b": 5}) for x in ("train", "val", "test")}
    data = read_data_set(lay_out([name for each in files.values() for name in each]))
    for purpose, split, held_out, said in [
        ("training", "train", files["val"], "Training on 10 images of the train split"),
        ("distilling", "train", files["val"], "Holding out 10 images of the validation split"),
        ("calibrating", "val", [], "Calibrating on 10 images of the validation split"),
        ("evaluating", "test", [], "Evaluating on 10 images of the test split"),
    ]:
        caplog.clear()
        chosen = data.select(purpose)
        assert (names(chosen.photos), names(chosen.held_out)) == ({*files[split]}, {*held_out})
        assert said in caplog.text


def test_evaluating_passes_over_a_test_split_without_labels(lay_out):
    data = read_data_set(lay_out(numbered(train_a=1, train_b=1, val_a=1, test=2)))
    assert names(data.select("evaluating").photos) == {"val/a/0.png"}


def test_later_purposes_go_by_the_record_whatever_the_names(lay_out, tmp_path, caplog):
    tuned = read_data_set(lay_out(numbered(old_a=40, old_b=30)) / "old").select("training")
    held_out = {entry.path.read_bytes() for entry in tuned.held_out}
    (tmp_path / "flat").mkdir()
    for number, path in enumerate(sorted(tmp_path.glob("old/*/*"), reverse=True)):
        shutil.copy(path, tmp_path / "flat" / f"{number}.png")
        Image.open(path).save(tmp_path / "flat" / f"{number}.jpg", quality=90)
    flat = read_data_set(tmp_path / "flat")

    distilled = flat.select("distilling", tuned.record)
    for entries in (distilled.held_out, flat.select("calibrating", distilled.record).photos):
        assert {x.path.with_suffix(".png").read_bytes() for x in entries} == held_out
        assert len(entries) == 14
    assert len(distilled.record.trained_on) == 126
    assert "overestimates" not in caplog.text
    assert flat.select("evaluating", tuned.record).seen == 63
    assert "trained on 63 of the 140 images" in caplog.text


@pytest.mark.parametrize("purpose", ["training", "distilling", "calibrating"])
def test_photos_that_were_trained_on_are_the_last_resort(purpose, lay_out, caplog):
    data = read_data_set(lay_out(numbered(a=20, b=20)))
    ids = {entry.name: photo_id(entry.path) for entry in data.photos}
    fresh = {"a/3.png", "a/4.png", "b/5.png", "b/6.png"}
    record = PhotoRecord(frozenset(ids[name] for name in ids.keys() - fresh))
    chosen = data.select(purpose, record)
    assert (names(chosen.held_out or chosen.photos), chosen.seen, caplog.text) == (fresh, 0, "")
    chosen = data.select(purpose, PhotoRecord(frozenset(ids.values())))
    assert chosen.seen == len(chosen.held_out or chosen.photos) > 0
    assert "overestimates" in caplog.text


def test_without_a_record_distilling_holds_out_what_the_release_fine_tuned_without(lay_out):
    data = read_data_set(lay_out(numbered(a=50, b=27, c=13)), label_column="none")
    # What `read_task` of 0.2.0 holds out of these folders.
    wanted = "a/13 a/20 a/27 a/31 a/33 b/13 b/24 b/6 c/12"
    assert names(data.select("distilling").held_out) == {f"{x}.png" for x in wanted.split()}


def _augmented(name):
    return lambda path, n: (
        Image.open(path).rotate(20 * n).save(path.parent / name.format(path.stem, n))
    )


COPIES = {
    "file": lambda path, n: shutil.copy(path, path.with_stem(f"{path.stem} ({n})")),
    "format": lambda path, n: Image.open(path).save(path.with_suffix((".jpg", ".bmp")[n - 1])),
    "size": lambda path, n: Image.open(path).resize((n * 40, n * 40)).save(f"{path}{n}.png"),
    "turn": lambda path, n: ImageOps.mirror(Image.open(path)).rotate(90 * n).save(f"{path}{n}.png"),
    "roboflow": _augmented("{}_png.rf.0123456789abcdef{}.png"),
    "augmentor": _augmented("x_original_{}.png_0000000{}-0000-0000-0000-00000000abcd.png"),
    "suffix": _augmented("{}_aug_{}.png"),
    "prefix": _augmented("aug_{1}_{0}.png"),
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("purpose", ["training", "distilling"])
def test_copies_stay_on_one_side(kind, purpose, lay_out):
    root = lay_out([f"{label}/{name}.png" for label in "ab" for name in "QRSTUV"])
    for path in list(root.glob("*/*")):
        COPIES[kind](path, 1), COPIES[kind](path, 2)
    chosen = read_data_set(root).select(purpose)
    trained, held_out = (
        {"".join([x.name[0], *filter(str.isupper, x.name)]) for x in side}
        for side in (chosen.photos, chosen.held_out)
    )
    assert (len(trained), len(held_out), chosen.copies, chosen.distinct) == (10, 2, 24, 2)


def test_a_small_item_on_a_fixed_background_is_no_copy(lay_out):
    root = lay_out("a/0.png b/0.png")
    for place in range(1, 5):
        pixels = np.array(Image.open(root / "a/0.png"))
        pixels[place * 9 : place * 9 + 6, 20:26] ^= 128
        Image.fromarray(pixels).save(root / f"a/{place}.png")
    assert read_data_set(root).select("training").copies == 0


def test_frames_that_are_all_alike_can_still_be_trained_on(lay_out, caplog):
    root = lay_out("a/0.png b/0.png")
    for path in list(root.glob("*/*")):
        for number in range(1, 5):
            Image.open(path).save(path.with_name(f"{number}.jpg"), quality=90 + number)
    assert len(read_data_set(root).select("training").held_out) == 2
    assert "near copies" in caplog.text


def test_a_copy_of_a_test_photo_is_not_trained_on(lay_out, caplog):
    root = lay_out(numbered(train_a=4, train_b=4, val_a=1, test_a=1))
    shutil.copy(root / "test/a/0.png", root / "train/a/0.png")
    shutil.copy(root / "val/a/0.png", root / "train/b/0.png")
    chosen = read_data_set(root).select("training")
    assert names(chosen.photos) == {f"train/{x}/{n}.png" for x in "ab" for n in (1, 2, 3)}
    assert "Left out 2 training images" in caplog.text


def test_a_validation_split_of_copies_is_not_measured_on(lay_out, caplog):
    root = lay_out(numbered(train_a=3, train_b=3))
    shutil.copytree(root / "train", root / "val")
    chosen = read_data_set(root).select("training")
    assert (len(chosen.photos), len(chosen.held_out)) == (4, 2)
    assert not {photo_id(x.path) for x in chosen.photos} & chosen.record.held_out
    assert "have copies among the validation" in caplog.text


@pytest.mark.parametrize("folder", ["train", "Unlabelled", "train/more"])
@pytest.mark.parametrize(("purpose", "count"), [("distilling", 32), ("calibrating", 312)])
def test_unlabelled_photos_fill_up_a_small_validation_split(purpose, count, folder, lay_out):
    given, loose = numbered(val_a=6, val_b=6), [f"{folder}/{n}.png" for n in range(300)]
    root = lay_out([*numbered(train_a=10, train_b=10), *given, *loose])
    record = None
    if folder == "train/more":  # It may be a class, so only a record shows that they are new.
        assert names(read_data_set(root).select("calibrating").photos) == set(given)
        record = PhotoRecord(frozenset(map(photo_id, root.glob("train/[ab]/*"))))
    chosen = read_data_set(root).select(purpose, record)
    measured = names(chosen.held_out or chosen.photos)
    assert (len(measured), chosen.seen) == (count, 0)
    assert measured > set(given)
    if record or purpose == "calibrating":
        assert measured <= {*given, *loose}


def test_a_student_is_not_judged_only_on_the_few_that_fine_tuning_held_out(lay_out):
    tuned = read_data_set(lay_out(numbered(a=60, b=60))).select("training")
    data = read_data_set(lay_out(numbered(more=300)), label_column="none")
    distilled = data.select("distilling", tuned.record)
    added = names(distilled.held_out) - names(tuned.held_out)
    assert (len(tuned.held_out), len(distilled.held_out), len(added)) == (12, 42, 30)
    assert all(name.startswith("more/") for name in added)
    assert not names(distilled.held_out) & names(distilled.photos)
    assert names(data.select("calibrating", distilled.record).photos) == names(distilled.held_out)

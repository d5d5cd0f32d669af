"""What an update and a rollback leave in a device's folder."""

import errno
import json
import os
import shutil
import stat

import pytest

import keras_janus as kj
from keras_janus.bundle.manifest import BundleError
from keras_janus.edge.updating import roll_back, update_device
from tests.updates.support import (
    FORMATS,
    NEW,
    OLD,
    THIRD,
    assert_answers_as,
    contents,
    device_files,
    edited,
    file_of,
    manifest_of,
    picture,
    with_file,
)


def assert_holds(device, *bundles):
    assert contents(device).keys() == {"manifest.json", *device_files(*bundles)}


@pytest.mark.parametrize("source", sorted(FORMATS.glob("*/bundle")), ids=lambda x: x.parent.name)
def test_each_released_bundle_makes_a_device_of_a_new_folder(source, tmp_path, caplog):
    (device := tmp_path / "device").mkdir()
    done = update_device(device, source)
    assert_holds(device, source)
    assert done["bytes"] == sum((source / name).stat().st_size for name in device_files(source))
    assert manifest_of(device)["version"] == 4
    assert "no longer used" not in caplog.text
    assert f"{device} held no model" in caplog.text
    source = shutil.copytree(source, tmp_path / "source")
    ours, theirs = (
        kj.Client(x, runtime="litert").classify(picture("red")) for x in (device, source)
    )
    assert ours.logits.tolist() == theirs.logits.tolist()
    assert done["model"] == theirs.model


def test_only_the_last_model_is_kept_and_a_second_rollback_is_refused(device):
    bundle = kj.Bundle(device)
    assert bundle.info()["former_model"] is None
    second = bundle.update(NEW)
    assert_answers_as(device, NEW)
    assert_holds(device, OLD, NEW)
    bundle.update(THIRD / "manifest.json")
    assert_answers_as(device, THIRD)
    assert_holds(device, NEW, THIRD)
    assert bundle.info()["former_model"] == second["model"] != bundle.info()["model"]
    assert bundle.rollback()["model"] == second["model"]
    with pytest.raises(BundleError, match="rolled back already"):
        bundle.rollback()
    assert_answers_as(device, NEW)
    assert_holds(device, NEW)


def test_a_stored_history_still_rolls_back(tmp_path):
    for folder in (OLD, NEW, FORMATS / "history-1"):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert_answers_as(tmp_path, NEW)
    assert kj.Bundle(tmp_path).update(NEW)["changed"] is False
    kj.Bundle(tmp_path).rollback()
    assert_answers_as(tmp_path, OLD)


def test_the_same_model_changes_nothing(device, tmp_path):
    bundle = kj.Bundle(device)
    model, before = bundle.update(NEW)["model"], contents(device)
    for source in (NEW, kj.Bundle(NEW).write_device_copy(tmp_path / "copy"), device):
        assert bundle.update(source) == {"model": model, "changed": False, "files": 0, "bytes": 0}
        assert contents(device) == before


def test_nor_does_it_on_a_released_device_copy(tmp_path):
    before = contents(edited(OLD, tmp_path, lambda data: data["files"].pop("cloud")))
    assert kj.Bundle(tmp_path).update(OLD)["changed"] is False
    assert contents(tmp_path) == before


def test_the_devices_own_work_stays_until_the_source_changes(tmp_path):
    source = FORMATS / "networks-3" / "bundle"
    device = kj.Bundle(source).write_device_copy(tmp_path)
    device.remove("colours")
    before = contents(tmp_path)
    assert device.update(source)["files"] == 0
    assert contents(tmp_path) == before
    # These two have one exported model, whose file is not fetched again.
    assert device.update(THIRD)["files"] == len(device_files(THIRD) - device_files(source))


def test_a_model_that_was_copied_over_an_update_is_replaced_again(device, tmp_path):
    kj.Bundle(device).update(NEW)
    kj.Bundle(kj.Bundle(THIRD).write_device_copy(tmp_path / "copy")).export(device, replace=True)
    assert kj.Bundle(device).update(NEW)["changed"]
    assert_answers_as(device, NEW)


@pytest.mark.parametrize("role", ["edge", "measurements"])
@pytest.mark.parametrize("damage", [lambda x: x.write_text("half"), lambda x: x.unlink()])
def test_a_damaged_file_is_repaired_and_the_way_back_stays(device, role, damage):
    bundle = kj.Bundle(device)
    bundle.update(NEW)
    before = contents(device)
    damage(file_of(device, role))
    assert bundle.update(NEW)["files"] == 1
    assert contents(device) == before


def test_a_damaged_manifest_is_replaced(device):
    path = device / "manifest.json"
    path.write_bytes(path.read_bytes()[:500])
    assert update_device(device, OLD)["files"] == 0
    assert_answers_as(device, OLD)


def test_a_damaged_model_does_not_become_the_way_back(device, caplog):
    bundle = kj.Bundle(device)
    bundle.update(NEW)
    file_of(device, "edge").write_text("half")
    bundle.update(THIRD)
    assert "not kept for a rollback" in caplog.text
    bundle.rollback()
    assert_answers_as(device, OLD)


def test_a_rollback_to_a_damaged_model_is_refused(device):
    former = file_of(device, "edge")
    kj.Bundle(device).update(NEW)
    former.write_text("half")
    with pytest.raises(BundleError, match=f"{former.name} does not match"):
        kj.Bundle(device).rollback()
    assert_answers_as(device, NEW)


def test_a_full_bundle_is_not_stripped(tmp_path):
    before = contents(shutil.copytree(OLD, tmp_path, dirs_exist_ok=True))
    for change in (lambda x: x.update(NEW), kj.Bundle.rollback):
        with pytest.raises(ValueError, match="full bundle"):
            change(kj.Bundle(tmp_path))
    assert contents(tmp_path) == before


def _renamed(role, name):
    def change(data):
        entry = data["files"]["codec"]
        data["files"][role] = entry | {"name": name.format(entry["sha256"][:12])}

    return lambda folder: edited(NEW, folder, change)


def _not_finite(data):
    data["preprocessing"]["mean"] = [1e39] * 3


REFUSED = {
    "named after their role": [
        _renamed("codec", "../codec-{}.npy"),
        _renamed("../codec", "../codec-{}.npy"),
        _renamed("codec", "requirements.txt"),
        _renamed("manifest", "manifest.json"),
        _renamed("notes", "notes-202401011200.json"),
    ],
    "format version 99.*Upgrade keras_janus": [
        lambda x: edited(NEW, x, lambda data: data.update(version=99))
    ],
    "source is refused.*version 99.*Upgrade keras_janus": [
        lambda x: with_file(NEW, x, "measurements", ".json", b'{"version": 99}')
    ],
    "does not run": [
        lambda x: with_file(NEW, x, "edge", ".tflite", b"not a model"),
        lambda x: with_file(NEW, x, "onnx", ".onnx", b"not a model"),
    ],
    "finite values": [
        lambda x: edited(NEW, x, lambda data: data.update(num_outputs=4, labels=None)),
        lambda x: edited(NEW, x, _not_finite),
    ],
    "no LiteRT file": [lambda x: with_file(NEW, x, "edge", ".keras", b"weights")],
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("cause", "make"), [(k, x) for k, each in REFUSED.items() for x in each])
def test_a_bad_bundle_is_refused_and_leaves_nothing(device, tmp_path, cause, make):
    source = make(tmp_path / "source")
    before = contents(tmp_path)
    with pytest.raises(BundleError, match=cause):
        update_device(device, source)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", [".whl", ".pkl", ".py", ".keras"])
def test_code_is_not_fetched(device, tmp_path, suffix, caplog):
    update_device(device, with_file(NEW, tmp_path / "source", "extra", suffix, b"code"))
    assert_holds(device, OLD, NEW)
    assert f"{suffix} is of no kind" in caplog.text


def test_the_users_own_files_stay(device, tmp_path):
    (mine := device / file_of(NEW, "codec").name).write_text("mine")
    with pytest.raises(BundleError, match=f"would overwrite .*{mine.name}"):
        update_device(device, NEW)
    mine.rename(device / "edge-0123456789ab.tflite")
    update_device(device, NEW)
    kj.Bundle(device).rollback()
    assert contents(device)["edge-0123456789ab.tflite"] == b"mine"
    (tmp_path / "manifest.json").write_text('{"name": "my web page"}')
    with pytest.raises(BundleError, match="not a bundle's"):
        update_device(tmp_path, NEW)


@pytest.mark.parametrize("change", ["model", "lesson"])
def test_a_stale_source_is_refused_even_after_one_with_no_order(
    device, embedders, tmp_path, change
):
    workshop = kj.Bundle(embedders[0])
    stale = workshop.write_device_copy(tmp_path / "stale")
    if change == "model":
        kj.Bundle(embedders[1]).export(workshop)
    else:
        kj.Client(workshop).teach(picture("red"), "red")
    for newer in (workshop, workshop.write_device_copy(tmp_path / "copy"), NEW):
        update_device(device, newer)
        before = contents(device)
        with pytest.raises(BundleError, match=r"of 20.* UTC, is older.*--force"):
            update_device(device, stale)
        assert contents(device) == before
    assert_answers_as(device, NEW)
    assert update_device(device, stale, force=True)["model"] == stale.info()["model"]
    assert update_device(device, stale)["changed"] is False
    assert update_device(device, workshop)["model"] == workshop.info()["model"]


def test_a_model_that_was_rolled_back_stays_away(device, embedders, tmp_path):
    good, bad = embedders
    for source in (good, bad):
        update_device(device, source)
    roll_back(device)
    assert update_device(device, good)["changed"] is False  # The bad one has been withdrawn.
    for later in (None, NEW):
        if later:
            update_device(device, later)
        for source in (bad, kj.Bundle(bad).write_device_copy(tmp_path / "copy")):
            with pytest.raises(BundleError, match=r"was rolled back.*--force"):
                update_device(device, source)
    assert update_device(device, bad, force=True)["changed"]
    update_device(device, NEW)
    assert update_device(device, bad)["changed"]


@pytest.mark.parametrize("name", ["devise", "devise/deeper", "."])
def test_a_mistyped_folder_is_refused_and_left_alone(device, tmp_path, name):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(BundleError, match=r"mkdir.*holds no model"):
        update_device(tmp_path / name, NEW)
    assert set(tmp_path.rglob("*")) == before
    assert update_device(tmp_path / name, NEW, force=True)["changed"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_belongs_to_the_folders_owner(embedders, tmp_path):
    (device := tmp_path / "device").mkdir()
    os.chown(device, 1234, 1234)
    for source in embedders:
        kj.Client(source).teach(picture("red"), "red")
        update_device(device, source)
        (device / "secrets.env").touch()
    assert any(device.glob("lessons-cache/*"))
    assert [x.name for x in device.rglob("*") if x.stat().st_uid != 1234] == ["secrets.env"]


def test_a_file_system_that_cannot_sync_a_folder(device, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    update_device(device, NEW)
    assert_answers_as(device, NEW)


def test_the_command(cli, device, tmp_path):
    assert json.loads(cli("update", device, "--from", NEW, "--json").stdout)["changed"]
    assert (
        f"Former:   the model {kj.Client(OLD).classify(picture('red')).model}"
        in cli("info", device).stdout
    )
    assert "is back at" in cli("update", device, "--rollback").stdout
    assert_answers_as(device, OLD)
    assert "Received: neither" in cli("update", device, status=1).stderr
    assert "--force" in cli("update", device, "--from", NEW, status=1).stderr
    assert "now has" in cli("update", device, "--from", NEW, "--force", "--allow-http").stdout
    assert "mkdir" in cli("update", tmp_path / "x", "--from", NEW, status=1).stderr
    assert not (tmp_path / "x").exists()

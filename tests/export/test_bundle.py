import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_janus as kj
from keras_janus.bundle.calibration import default_calibration, read_calibration, with_calibration
from keras_janus.bundle.description import describe
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError, checksum
from keras_janus.bundle.writing import updating, writing
from keras_janus.runtime.registry import open_engine


@pytest.fixture
def copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture(scope="module")
def small_model():
    return kj.ViT((8, 8, 3), 4, 1, 1, 8, num_classes=2)


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.suffix != ".lock"}


def store_levels(bundle, count=2):
    accuracy = default_calibration(bundle.manifest.networks)
    with updating(bundle) as (writer, manifest):
        fewer = replace(accuracy, levels=accuracy.levels[:count])
        return writer.commit(with_calibration(writer, manifest, fewer))


def test_export_replaces_a_bundle_and_keeps_the_models_schedule(tiny_model, copy, photo):
    before, pruned = BundleFolder.open(copy).manifest, kj.prune(tiny_model, alpha=1.0)
    bundle = BundleFolder.open(kj.export_bundle(pruned, copy, quantize="int8"))
    manifest = bundle.manifest
    assert (manifest.model_hash, manifest.schedule) == (before.model_hash, pruned.schedule)
    frame = manifest.model.frame(manifest.preprocessing.pixels(photo))
    logits = open_engine(bundle).run(frame, manifest.schedule).values
    np.testing.assert_allclose(logits, pruned(pruned.preprocess(photo))[0], atol=0.1)


def test_export_deletes_the_former_bundle_and_nothing_else(small_model, copy):
    names = "cloud-202401011200.jpg", "edge-0123456789ab.tflite", ".partial-notes", "notes.txt"
    for name in names:
        (copy / name).write_text("mine")
    store_levels(BundleFolder.open(copy))
    bundle = BundleFolder.open(kj.export_bundle(small_model, copy))
    assert bundle.manifest.files.keys() == {"edge", "cloud"}
    ours = {path.name: path.read_bytes() for path in bundle.paths}
    assert contents(copy) == ours | dict.fromkeys(names, b"mine")


def test_measurements_outlast_an_export_of_the_same_model(tiny_model, copy):
    store_levels(BundleFolder.open(copy))
    bundle = BundleFolder.open(kj.export_bundle(tiny_model, copy, quantize=None))
    assert len(read_calibration(bundle).levels) == 2


KILLED = """
import os, pathlib, sys
from keras_janus.bundle.writing import writing
with writing(pathlib.Path(sys.argv[1])) as writer:
    writer.store("edge", ".tflite", lambda path: path.write_text("whole"))
    writer.store("cloud", ".keras", lambda path: (path.write_text("half"), os._exit(9)))
"""


def test_the_next_writer_clears_what_a_killed_one_left(copy):
    before = contents(copy)
    assert subprocess.run([sys.executable, "-c", KILLED, copy], check=False).returncode == 9
    assert {b"whole", b"half"} < set(contents(copy).values())
    with writing(copy):
        pass
    assert contents(copy) == before


def test_a_writer_waits_for_another_and_keeps_its_work(copy):
    bundle = BundleFolder.open(copy)
    second = threading.Thread(target=store_levels, args=[bundle])
    with writing(copy) as writer:
        stored = writer.store("onnx", ".onnx", lambda path: path.write_text("first"))
        second.start()
        second.join(0.3)
        assert second.is_alive()
        writer.commit(replace(bundle.manifest, files=bundle.manifest.files | {"onnx": stored}))
    second.join()
    assert BundleFolder.open(copy).file("onnx").read_text() == "first"
    assert len(read_calibration(BundleFolder.open(copy)).levels) == 2


def test_a_long_job_stores_nothing_if_the_model_has_changed(small_model, copy):
    started_on = BundleFolder.open(copy)
    after = contents(kj.export_bundle(small_model, copy))
    with pytest.raises(BundleError, match="got another model"):
        store_levels(started_on)
    assert contents(copy) == after


@pytest.mark.parametrize("good_writes", range(7))
def test_a_full_disk_leaves_the_former_bundle(copy, monkeypatch, good_writes):
    before, allowed = contents(copy), iter(range(good_writes))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        store_levels(BundleFolder.open(copy))
    assert contents(copy) == before


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(version=5), "version 5.*Upgrade"),
        (edit_manifest(labels=["a"]), r"manifest\.json is damaged"),
        (lambda f: (f / "manifest.json").write_text("{"), r"manifest\.json is damaged"),
        (lambda f: (f / "manifest.json").unlink(), "not a bundle"),
        (lambda f: next(f.glob("*.tflite")).unlink(), r"edge-\w+\.tflite is missing"),
        (lambda f: os.truncate(next(f.glob("*.tflite")), 999), r"\.tflite does not match"),
    ],
)
def test_damage_is_refused_by_name(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        open_engine(BundleFolder.open(copy))


def test_another_programs_manifest_is_not_overwritten(tiny_model, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not a bundle's"):
        kj.export_bundle(tiny_model, tmp_path)


def places(data):
    """Every (container, key) in some JSON data."""
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


any_json = st.recursive(
    st.sampled_from([None, True, 10**12, "", "a/."]) | st.integers(-2, 40) | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def scratch_copy(tiny_bundle, tmp_path_factory):
    return shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("edited"), dirs_exist_ok=True)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 999), any_json | st.just(...))
def test_any_resealed_manifest_is_usable_or_refused(tiny_bundle, scratch_copy, place, value):
    data = json.loads((tiny_bundle / "manifest.json").read_text())
    del data["checksum"]
    container, key = (found := list(places(data)))[place % len(found)]
    if value is ...:
        del container[key]
    else:
        container[key] = value
    (scratch_copy / "manifest.json").write_text(json.dumps({**data, "checksum": checksum(data)}))
    try:
        told = describe(BundleFolder.open(scratch_copy))
    except BundleError:
        return
    assert all(0 < level["cost"] <= 1 for level in told["levels"])
    assert told["labels"] is None or len(told["labels"]) == told["num_outputs"]

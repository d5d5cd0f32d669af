import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from keras_janus.cloud.engine import CloudEngine

import keras_janus as kj
from keras_janus.bundle.folder import Bundle, commit, store
from keras_janus.core.activations import Activations
from keras_janus.core.files import staged
from keras_janus.runtime.engine import EdgeEngine


@pytest.fixture
def copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def test_one_file_and_one_trace_serve_every_plan(tiny_model, tiny_bundle, tiny_expected):
    bundle, images = Bundle.open(tiny_bundle), tiny_expected["pixels"]
    edge, cloud = EdgeEngine(bundle.file("edge"), tiny_model.geometry), CloudEngine(bundle)
    for plan in (
        {"alpha": 0},
        {"alpha": 1.0},
        {"schedule": kj.Schedule([0, 9, 99, 2], [5, 0, 3, 0], "weighted")},
    ):
        pruned = kj.prune(tiny_model, **plan)
        for point in range(6):
            cuts = [edge.run(Activations(0, image), pruned.schedule, point) for image in images]
            for engine in (edge, cloud):
                logits = engine.finish(cuts, pruned.schedule)
                np.testing.assert_allclose(logits, pruned(images), atol=1e-4)


def test_an_interrupted_run_can_go_on(tiny_model, tiny_bundle, tiny_expected):
    engine = EdgeEngine(Bundle.open(tiny_bundle).file("edge"), tiny_model.geometry)
    answers, schedule = iter([False, False, True]), tiny_model.schedule
    frame = Activations(0, tiny_expected["pixels"][0])
    paused = engine.run(frame, schedule, interrupt=lambda: next(answers))
    assert paused.point == 2
    logits = engine.run(paused, schedule).values
    np.testing.assert_allclose(logits, tiny_expected["logits"][0], atol=1e-4)


def test_export_replaces_a_bundle_and_keeps_the_models_schedule(tiny_model, copy, photo):
    (copy / "notes.txt").write_text("mine")
    before, pruned = Bundle.open(copy).manifest, kj.prune(tiny_model, alpha=1.0)
    kj.export_bundle(pruned, copy, quantize="int8")
    assert Bundle.open(copy).manifest.model_hash == before.model_hash
    assert sorted(p.suffix for p in copy.iterdir()) == [".json", ".keras", ".tflite", ".txt"]
    result = kj.Client(copy).classify(photo)
    assert result.plan.schedule == pruned.schedule
    np.testing.assert_allclose(result.logits, pruned(pruned.preprocess(photo))[0], atol=0.1)


@pytest.mark.parametrize("good_writes", [0, 1])
def test_a_full_disk_leaves_the_former_bundle(copy, photo, monkeypatch, good_writes):
    before, allowed = kj.Client(copy).classify(photo).logits, iter(range(good_writes))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    def replace_edge():
        manifest = Bundle.open(copy).manifest
        with staged(copy, ".tflite") as scratch:
            scratch.write_bytes(b"another model")
            manifest.files["edge"] = store("edge", scratch)
        commit(copy, manifest)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        replace_edge()
    np.testing.assert_array_equal(kj.Client(copy).classify(photo).logits, before)


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(version=2), "version 2.*Upgrade"),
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
        kj.Client(copy)


def test_another_programs_manifest_is_not_overwritten(tiny_model, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not a bundle's"):
        kj.export_bundle(tiny_model, tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files with ulimit")
def test_a_full_temporary_folder_is_named(tiny_bundle, tmp_path):
    model = Bundle.open(tiny_bundle).file("cloud")
    export = [sys.executable, "-m", "keras_janus", "export", model, "--out", tmp_path / "bundle"]
    limited = ["sh", "-c", 'ulimit -f 20 && exec "$@"', "sh", *export]
    done = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("or set TMPDIR.")

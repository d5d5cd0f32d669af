import re

import numpy as np
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli import demo as steps
from keras_janus.cli.demo_views import patch_groups
from keras_janus.core.schedule import token_counts
from tests.cli.support import invoke


def test_the_demo_prunes_cuts_and_outlives_the_link(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "cached_bundle", lambda *_: BundleFolder.open(tiny_bundle))
    monkeypatch.setattr(steps, "_FRAME_SECONDS", 0)
    picture = tmp_path / "merges.png"
    arguments = ["demo", "--picture", str(picture), "--frames", "2"]
    text = invoke(arguments, catch_exceptions=False).stdout
    assert re.search(r"100% +\S+ +1\.0x +24 of 24", text)
    assert re.search(r"\d \|cut\| \d", text)
    assert len(re.findall(r"(?m)^ +0  .* device .* class_\d$", text)) == 2
    with Image.open(picture) as drawn:
        assert drawn.width > drawn.height


def test_the_pictures_groups_are_the_tokens_of_keras(tiny_model, tiny_bundle, photo):
    bundle, schedule = BundleFolder.open(tiny_bundle), kj.Schedule([6, 0, 5, 0], [0, 3, 2, 0])
    groups = patch_groups(bundle, bundle.manifest.preprocessing.pixels(photo), schedule)[3]
    edge, _ = kj.split(tiny_model, 3, schedule=schedule)
    sizes = np.asarray(edge(tiny_model.preprocess([photo]))["sizes"])[0]
    assert len(sizes) == token_counts(schedule, tiny_model.geometry)[3]
    assert np.bincount(groups[groups >= 0])[1:].tolist() == sizes[1:].tolist()


def test_a_changed_model_is_exported_again(tmp_path):
    path = tmp_path / "model.keras"
    for labels in (("a", "b"), ("c", "d")):
        kj.ViT((8, 8, 3), 4, 1, 1, 8, labels=list(labels)).save(path)
        assert steps.cached_bundle(str(path)).manifest.labels == labels

import json

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.export.bundles import model_hash
from keras_janus.models import timm

NAMES = [f"name {index}" for index in range(1000)]


@pytest.fixture
def imagenet(edited):
    """A timm ViT with 1,000 classes and no names."""

    def widen(weights):
        for name in ("head.weight", "head.bias"):
            weights[name] = np.resize(weights[name], (1000, *weights[name].shape[1:]))

    return edited("timm", widen, num_classes=1000, label_names=None)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder in place of the hub's repository, with its keys in the order of a saved config."""
    names = {str(index): name for index, name in enumerate(NAMES)}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": names}, sort_keys=True))
    monkeypatch.setattr(timm, "IMAGENET_SOURCE", str(tmp_path))


def test_names_are_inferred_from_the_count_and_leave_the_hash(imagenet, source, monkeypatch):
    named = kj.ViT.from_preset(imagenet)
    assert named.labels == NAMES

    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(timm, "IMAGENET_SOURCE", "nobody/not-cached")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.warns(UserWarning, match="will answer with numbers.*no network"):
        unnamed = kj.ViT.from_preset(imagenet)
    assert unnamed.labels is None
    assert model_hash(unnamed) == model_hash(named)


def test_a_checkpoints_own_names_come_first(imagenet, source):
    config = json.loads((imagenet / "config.json").read_text()) | {"label_names": NAMES[::-1]}
    (imagenet / "config.json").write_text(json.dumps(config))
    assert kj.ViT.from_preset(imagenet).labels == NAMES[::-1]


@pytest.mark.real_model
def test_the_real_names_are_in_imagenets_order(imagenet):
    labels = kj.ViT.from_preset(imagenet).labels
    assert [labels[i] for i in (134, 472, 517, 638)] == ["crane", "canoe", "crane", "maillot"]

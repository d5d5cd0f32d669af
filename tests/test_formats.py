"""What a release stored must open in every later one. Never regenerate these files."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import open_packets, read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.runtime.profiler import read_profile

VERSIONS = sorted((Path(__file__).parent / "data" / "formats").iterdir())
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def test_keras_files(folder):
    stored = np.load(folder / "expected.npz")
    model = keras.saving.load_model(Bundle.open(folder / "bundle").file("cloud"))
    edge, cloud = (keras.saving.load_model(folder / f"{half}.keras") for half in ("edge", "cloud"))
    images = model.preprocess(stored["picture"])
    assert model.labels == ["a", "b", "c"]
    for logits in (model(images), cloud(edge(images))):
        np.testing.assert_allclose(logits[0], stored["logits"], atol=1e-4)


def test_bundle_calibration_and_profile(folder):
    stored = np.load(folder / "expected.npz")
    result = kj.Client(folder / "bundle").classify(stored["picture"])
    np.testing.assert_allclose(result.logits, stored["logits"], atol=1e-4)
    assert "pca-fine" in {c.codec for c in read_accuracy(Bundle.open(folder / "bundle")).codecs}
    assert read_profile(folder / "profile.json").stage_ms("mlp", 17) > 0


def test_packets(folder):
    stored, packets = np.load(folder / "expected.npz"), open_packets(Bundle.open(folder / "bundle"))
    names = [key.removeprefix("packet ") for key in stored if key.startswith("packet ")]
    assert len(names) >= 11
    for name in names:
        plan, state = packets.read(stored[f"packet {name}"].tobytes())
        assert f"{plan.point} {plan.codec}" == name
        # JPEG decoders may differ by a level or two.
        tolerance = 0.02 if "jpeg" in name else 1e-5
        np.testing.assert_allclose(state.values, stored[f"values {name}"], atol=tolerance)

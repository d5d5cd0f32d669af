"""What a release stored must open in every later one. Never regenerate these files."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.profiles import read_profile
from keras_janus.runtime.registry import open_engine, usable_runtimes

VERSIONS = sorted((Path(__file__).parent / "data" / "formats").glob("v*"))
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def test_keras_files(folder):
    stored = np.load(folder / "expected.npz")
    model = keras.saving.load_model(BundleFolder.open(folder / "bundle").file("cloud"))
    edge, cloud = (keras.saving.load_model(folder / f"{half}.keras") for half in ("edge", "cloud"))
    images = model.preprocess(stored["picture"])
    assert model.labels == ["a", "b", "c"]
    for logits in (model(images), cloud(edge(images))):
        np.testing.assert_allclose(logits[0], stored["logits"], atol=1e-4)


def test_bundle_calibration_and_profile(folder):
    stored = np.load(folder / "expected.npz")
    result = kj.Client(folder / "bundle").classify(stored["picture"])
    np.testing.assert_allclose(result.logits, stored["logits"], atol=1e-4)
    routes = read_calibration(BundleFolder.open(folder / "bundle")).routes
    assert {route.codec for route in routes if route.point} == {"quant"}  # It lists PCA too.
    assert all(route.quality.images for route in routes if route.codec == "quant")
    assert read_profile(folder / "profile.json").stage_ms("mlp", 17) > 0


def test_each_runtimes_file(folder):
    stored, bundle = np.load(folder / "expected.npz"), BundleFolder.open(folder / "bundle")
    manifest = bundle.manifest
    assert f"v{bundle.version}" == folder.name.partition("-")[0]
    for runtime in usable_runtimes(bundle):
        got = open_engine(bundle, runtime).run(
            manifest.model.frame(stored["picture"]), manifest.schedule
        )
        np.testing.assert_allclose(got.values, stored["logits"], atol=1e-4)


def test_packets(folder):
    stored, bundle = np.load(folder / "expected.npz"), BundleFolder.open(folder / "bundle")
    packets = Packets(bundle.manifest)
    names = [key.removeprefix("packet ") for key in stored if key.startswith("packet ")]
    assert len(names) >= 11
    for name in names:
        if "pca" in name:
            with pytest.raises(ValueError, match=f"must be in .*quant.*Received: '{name[2:]}'"):
                packets.read(stored[f"packet {name}"].tobytes())
            continue
        plan, state = packets.read(stored[f"packet {name}"].tobytes())
        assert f"{plan.point} {plan.codec}" == name
        # Decoders of pictures may differ by a level or two.
        tolerance = 0.02 if "jpeg" in name or "avif" in name else 1e-5
        np.testing.assert_allclose(state.values, stored[f"values {name}"], atol=tolerance)
        if plan.point:
            np.testing.assert_array_equal(state.positions, stored.get("positions"))

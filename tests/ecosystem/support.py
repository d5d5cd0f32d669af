import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.geometry import Activations
from keras_janus.runtime.registry import open_engine

RNG = np.random.default_rng(0)


def require(package):
    """Skips where the package is missing. One that is there but fails to import is a failure."""
    return pytest.importorskip(package, exc_type=ModuleNotFoundError)


def shaken(model):
    """Fresh biases are 0 and fresh scales 1, which would hide a weight in the wrong place."""
    for weight in model.trainable_weights:
        weight.assign_add(RNG.normal(0, 0.2, weight.shape).astype("float32"))
    return model


def assert_close(got, expected, atol=1e-4):
    got, expected = (keras.ops.convert_to_numpy(x) for x in (got, expected))
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol)


def assert_deploys(model, images, folder):
    """`split`, `prune` and `export_bundle` all keep `model`'s outputs."""
    expected = model(images)
    edge, cloud = kj.split(model, 1)
    assert_close(cloud(edge(images)), expected)
    pruned = kj.prune(model, alpha=1.0)
    assert np.abs(pruned(images) - expected).max() > 1e-3
    vit = kj.ViT.from_keras(model, preprocessing={"mean": [0.5] * 3, "std": [0.5] * 3})
    bundle = BundleFolder.open(kj.export_bundle(vit, folder, quantize=None))
    engine = open_engine(bundle)
    start = Activations(0, images[0])
    assert_close(engine.run(start, bundle.manifest.schedule).values, expected[0])
    assert_close(engine.run(start, pruned.schedule).values, pruned(images)[0])
    assert_close(keras.saving.load_model(bundle.file("cloud"))(images), expected)

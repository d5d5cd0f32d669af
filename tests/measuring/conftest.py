import shutil

import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.datasets.samples import load_samples
from keras_janus.evaluation.evaluator import Evaluator
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.registry import open_engine
from keras_janus.teaching.learning import read_heads


@pytest.fixture(scope="package")
def samples(tiny_bundle, photos):
    return load_samples(photos, BundleFolder.open(tiny_bundle).manifest, 99)


@pytest.fixture(scope="package")
def evaluator(tiny_bundle):
    bundle = BundleFolder.open(tiny_bundle)
    return Evaluator(
        bundle.manifest, WorkerPool(open_engine(bundle, threads=1)), read_heads(bundle)
    )


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    """A copy that a test may change."""
    return BundleFolder.open(shutil.copytree(tiny_bundle, tmp_path / "bundle"))


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    """An embedding model, and its bundle."""
    model = kj.ViT((16, 16, 3), 4, 2, 2, 8, num_classes=None)
    return model, kj.export_bundle(model, tmp_path_factory.mktemp("embedder"), quantize=None)


@pytest.fixture(scope="package")
def calibrated(tiny_bundle, photos, tmp_path_factory, cli):
    folder = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("calibrated") / "bundle")
    flags = [
        "--threads",
        1,
        "--minutes",
        1,
        "--max-images",
        12,
        "--device-out",
        folder.parent / "d",
    ]
    done = cli("calibrate", folder, "--images", photos, *flags)
    assert "only 12 images" in done.stderr
    assert "overestimates" in done.stdout
    assert "\n0.4 " in done.stdout.partition("--mean-cost")[2]
    return BundleFolder.open(folder)

import shutil

import keras
import pytest

import keras_janus as kj
from tests.teaching.support import OWN, paint
from tests.workflow.support import RELEASED, colour_network


@pytest.fixture(scope="package")
def album(tmp_path_factory):
    """Photos of five colours to teach, and others of them to try."""
    folder = tmp_path_factory.mktemp("album")
    for seed, name in enumerate(("taught", "fresh")):
        paint(folder / name, seed=seed)
        paint(folder / f"own-{name}", OWN, 24, seed=2 + seed)
    return folder


@pytest.fixture(scope="package")
def tuned():
    """It tells red, green and blue pictures apart."""
    return keras.saving.load_model(RELEASED / "tuned.keras")


@pytest.fixture(scope="package")
def embedding_model():
    keras.utils.set_random_seed(0)
    return kj.ViT((32, 32, 3), 4, 2, 2, 24, pooling="mean")


@pytest.fixture(scope="package")
def originals(embedding_model, tuned, album, tmp_path_factory):
    """An embedding model's bundle, and a calibrated classifier's with a small network."""
    folder = tmp_path_factory.mktemp("originals")
    kj.export_bundle(embedding_model, folder / "embedder", quantize=None)
    classifier = kj.Bundle(kj.export_bundle(tuned, folder / "classifier", quantize=None))
    classifier.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    classifier.teach(known=album / "own-taught")
    classifier.calibrate(album / "own-fresh", max_images=72, minutes=0, threads=1)
    return folder


@pytest.fixture
def embedder(originals, tmp_path):
    return kj.Bundle(shutil.copytree(originals / "embedder", tmp_path / "embedder"))


@pytest.fixture
def classifier(originals, tmp_path):
    return kj.Bundle(shutil.copytree(originals / "classifier", tmp_path / "classifier"))

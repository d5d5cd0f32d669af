import shutil

import keras
import numpy as np
import pytest

import keras_janus as kj
from tests.make_trained_fixtures import paint
from tests.workflow.support import RELEASED, colour_network


@pytest.fixture(scope="package")
def tuned():
    """It tells red, green and blue pictures apart."""
    return keras.saving.load_model(RELEASED / "tuned.keras")


@pytest.fixture(scope="package")
def colours(tmp_path_factory):
    return paint(tmp_path_factory.mktemp("colours"), seed=2)


@pytest.fixture(scope="package")
def plain(tuned, tmp_path_factory):
    return kj.export_bundle(tuned, tmp_path_factory.mktemp("plain"), quantize=None)


@pytest.fixture
def bundle(plain, tmp_path):
    """A copy that a test may change."""
    return kj.Bundle(shutil.copytree(plain, tmp_path / "bundle"))


@pytest.fixture
def trained(tmp_path):
    """A copy of the released bundle, with its students and its calibration."""
    return shutil.copytree(RELEASED / "bundle", tmp_path / "trained")


@pytest.fixture(scope="package")
def cascading(plain, colours, tmp_path_factory):
    """The plain bundle, calibrated with a small network."""
    bundle = kj.Bundle(shutil.copytree(plain, tmp_path_factory.mktemp("cascading") / "bundle"))
    bundle.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    bundle.calibrate(colours, max_images=60, minutes=0, threads=1)
    return bundle


@pytest.fixture(scope="package")
def paths(colours):
    return np.array(sorted(colours.glob("*/*")))[::3].tolist()

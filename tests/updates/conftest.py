import shutil

import keras
import pytest

import keras_janus as kj
from keras_janus.edge.updating import update_device
from tests.updates.support import OLD


@pytest.fixture
def device(tmp_path):
    (tmp_path / "device").mkdir()
    update_device(tmp_path / "device", OLD)
    return tmp_path / "device"


@pytest.fixture(scope="session")
def _embedders(tmp_path_factory):
    keras.utils.set_random_seed(0)
    models = [kj.ViT((side, side, 3), 8, 1, 2, width) for side, width in ((16, 16), (24, 24))]
    return [(x, kj.export_bundle(x, tmp_path_factory.mktemp("embedder"), None)) for x in models]


@pytest.fixture
def embedders(_embedders, tmp_path):
    """The bundles of two embedding models, whose inputs and widths differ."""
    return [shutil.copytree(x, tmp_path / f"source{i}") for i, (_, x) in enumerate(_embedders)]


@pytest.fixture(scope="session")
def keras_models(_embedders):
    return [model for model, _ in _embedders]

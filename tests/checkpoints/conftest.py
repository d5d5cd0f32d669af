import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints.inputs import FIXTURES, TINY


@pytest.fixture(scope="session")
def references():
    """What transformers and timm computed, as `make_references.py` saved it."""
    with np.load(FIXTURES / "references.npz") as file:
        return dict(file)


@pytest.fixture
def edited(tmp_path):
    """Copies a tiny checkpoint, with config keys replaced and its tensors passed to `tensors`."""

    def copy(family, tensors=None, **config):
        home = TINY if (TINY / family).exists() else FIXTURES
        folder = shutil.copytree(home / family, tmp_path / family)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        if tensors:
            weights = load_file(folder / "model.safetensors")
            tensors(weights)
            save_file(weights, folder / "model.safetensors")
        return folder

    return copy

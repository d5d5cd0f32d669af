"""A bundle's files of named arrays."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError, StoredFile
from keras_janus.bundle.writing import Writer

VERSION = 1


def read_arrays(bundle: BundleFolder, role: str) -> dict[str, np.ndarray]:
    return load_arrays(bundle.file(role))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
    if (version := arrays.pop("version")) > VERSION:
        raise BundleError(f"{path} has version {version}. Upgrade keras_janus.")
    return arrays


def store_arrays(writer: Writer, role: str, arrays: Mapping[str, Any]) -> dict[str, StoredFile]:
    buffer = io.BytesIO()  # NumPy's own error for a failed write gives no cause.
    np.savez(buffer, version=VERSION, **arrays)
    return writer.store_bytes(role, ".npz", buffer.getvalue())

"""What the server gives: a model's outputs, and its description to devices and other clients."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cloud.catalog import Model
from keras_janus.cloud.inputs import inputs_of
from keras_janus.core.activations import Activations
from keras_janus.core.errors import WireError
from keras_janus.runtime.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.packet import version_for
from keras_janus.runtime.protocol import MAX_FRAMES, Call

EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")
_PLATFORM = "keras_janus"


def outputs_of(model: Model) -> dict[str, int]:
    """Each output's name and length."""
    manifest = model.manifest
    names = "logits", "scores" if manifest.task.has_classes else "embedding"
    features = {"features": model.num_features} if model.num_features else {}
    return dict.fromkeys(names, manifest.num_outputs) | features


def wanted_outputs(call: Call, model: Model) -> dict[str, int]:
    """For each output to give, how many of the best classes it lists, or 0 for its values."""
    known, embeds = list(outputs_of(model)), not model.manifest.task.has_classes
    if not call.outputs:  # A device takes all of a reply's binary data for the logits.
        return dict.fromkeys(known[: 2 if embeds and "packet" not in call.inputs else 1], 0)
    for name, wishes in call.outputs.items():
        if name not in known:
            raise WireError(f"This model's outputs are {known}. Received: {name!r:.50}")
        if wishes.classification and name == "features":
            raise WireError("The output 'features' has no `classification`")
        if wishes.classification and embeds:
            raise WireError(
                "This model gives an embedding, and so has no `classification`. "
                "Ask for the output 'embedding' without it."
            )
    return {name: wishes.classification for name, wishes in call.outputs.items()}


def output(
    name: str, classes: int, frames: Sequence[Activations], manifest: Manifest
) -> np.ndarray:
    """One output for a batch. With `classes`, it is Triton's "score:index:label", best first."""
    if name == "features":
        return np.array([frame.features for frame in frames], "<f4")
    logits = np.stack([frame.values for frame in frames])
    if not classes and name != "scores":
        return logits.astype("<f4")
    shares = manifest.task.scores(logits)
    if not classes:
        return shares.astype("<f4")

    def describe(row: np.ndarray, index: int) -> bytes:
        label = f":{manifest.labels[index]}" if manifest.labels else ""
        return f"{row[index]:.6g}:{index}{label}".encode(errors="replace")

    best = np.argsort(-logits, axis=-1, kind="stable")[:, :classes]
    rows = [[describe(row, i) for i in order] for row, order in zip(shares, best, strict=True)]
    return np.array(rows, object)


def status(name: str, model: Model, queue_ms: float) -> dict[str, Any]:
    """A probe's reply. A device asks for `info` again when the fingerprint changes."""
    described = repr([_identity(name, model), model.profile.engine])
    fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
    return {"fingerprint": fingerprint, "queue_ms": round(queue_ms, 2)}


def info(name: str, model: Model, queue_ms: float) -> dict[str, Any]:
    profile = model.profile.to_json()
    return {**_identity(name, model), **status(name, model, queue_ms), "profile": profile}


def model_metadata(name: str, model: Model, versions: int, queue_ms: float) -> dict[str, Any]:
    manifest = model.manifest
    return {
        "name": name,
        "versions": [str(number + 1) for number in range(versions)],
        "platform": _PLATFORM,
        "inputs": [
            {"name": n, "datatype": spec.datatypes[0], "shape": [-1, *spec.shape], "optional": True}
            for n, spec in inputs_of(manifest).items()
        ],
        "outputs": [
            {"name": n, "datatype": "FP32", "shape": [-1, length]}
            for n, length in outputs_of(model).items()
        ],
        "parameters": {**info(name, model, queue_ms), "output_kind": manifest.output_kind},
    }


def model_config(name: str, model: Model) -> dict[str, Any]:
    """Triton's model configuration, whose shapes leave out the batch."""
    manifest = model.manifest
    told = {"model_hash": manifest.model_hash, "output_kind": manifest.output_kind}
    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": model.profile.engine,
        "version_policy": {"all": {}},
        "max_batch_size": MAX_FRAMES,
        "input": [
            {
                "name": n,
                "data_type": f"TYPE_{spec.datatypes[0].replace('BYTES', 'STRING')}",
                "format": "FORMAT_NONE",
                "dims": spec.shape,
                "is_shape_tensor": False,
                "optional": True,
            }
            for n, spec in inputs_of(manifest).items()
        ],
        "output": [
            {"name": n, "data_type": "TYPE_FP32", "dims": [length]}
            for n, length in outputs_of(model).items()
        ],
        "parameters": {key: {"string_value": value} for key, value in told.items()},
    }


def _identity(name: str, model: Model) -> dict[str, Any]:
    return {
        "name": name,
        "model_hash": model.manifest.model_hash,
        "tables_hash": None,  # Part of the wire, though no codec has tables.
        "packet_version": version_for(model.manifest.geometry),
        "codecs": list(dict.fromkeys([*IMAGE_CODECS, *TOKEN_CODECS])),
        "num_features": model.num_features,
    }

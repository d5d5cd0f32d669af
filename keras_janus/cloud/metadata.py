"""How the server describes a model: to devices, and in the protocol's and Triton's terms."""

import hashlib
from typing import Any

from keras_janus.cloud.catalog import Model
from keras_janus.cloud.inputs import inputs_of
from keras_janus.cloud.outputs import outputs_of
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.wire import packet
from keras_janus.wire.tensors import MAX_FRAMES

EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")
_PLATFORM = "keras_janus"


def status(name: str, model: Model, queue_ms: float) -> dict[str, Any]:
    """A probe's reply. A device asks for `info` again when the fingerprint changes."""
    described = repr([_identity(name, model), model.engine.profile.engine])
    fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
    return {"fingerprint": fingerprint, "queue_ms": round(queue_ms, 2)}


def info(name: str, model: Model, queue_ms: float) -> dict[str, Any]:
    profile = model.engine.profile.to_json()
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
        "backend": model.engine.profile.engine,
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
        "packet_version": packet.version_for(model.manifest.geometry),
        "codecs": list(dict.fromkeys([*IMAGE_CODECS, *TOKEN_CODECS])),
        "num_features": model.num_features,
    }

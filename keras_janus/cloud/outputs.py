"""What the server gives: a model's outputs, and its description to devices and other clients."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cloud.catalog import Model
from keras_janus.cloud.inputs import inputs_of
from keras_janus.cloud.service import Finished
from keras_janus.core.errors import WireError
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.packet import version_for
from keras_janus.runtime.protocol import MAX_FRAMES, Call
from keras_janus.teaching.heads import Prediction

EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")
_PLATFORM = "keras_janus"
_VECTORS = ("embedding", "features")


def outputs_of(model: Model, raw: bool = False) -> dict[str, tuple[str, int]]:
    """Each output's datatype and length. `raw` ones are for a device, which has its own lessons."""
    own, answers = model.manifest, _answers(model, raw)
    outputs = {"logits": ("FP32", answers.num_outputs)}
    if answers.task.has_classes:
        outputs["scores"] = "FP32", answers.num_outputs
    if answers is not own:
        outputs["label"] = "BYTES", 1
    if not raw and model.heads.threshold(model.level(own.schedule)) is not None:
        outputs["unknown"] = "UINT8", 1
    if not own.task.has_classes:
        outputs["embedding"] = "FP32", own.num_outputs
    if model.num_features:
        outputs["features"] = "FP32", model.num_features
    return outputs


def wanted_outputs(call: Call, model: Model) -> dict[str, int]:
    """For each output to give, how many of the best classes it lists, or 0 for its values."""
    raw = "packet" in call.inputs
    known, embeds = list(outputs_of(model, raw)), not _answers(model, raw).task.has_classes
    if not call.outputs:
        usual = ["logits", "embedding"] if embeds else ["logits"]
        if model.heads.taught:
            usual = [name for name in known if name not in _VECTORS]
        # A device takes all of a reply's binary data for the logits.
        return dict.fromkeys(["logits"] if raw else usual, 0)
    for name, wishes in call.outputs.items():
        if name not in known:
            raise WireError(f"This model's outputs are {known}. Received: {name!r:.50}")
        if wishes.classification and embeds:
            raise WireError(
                "This model gives an embedding, and so has no `classification`. "
                "Ask for the output 'embedding' without it."
            )
        if wishes.classification and name not in ("logits", "scores"):
            raise WireError(f"The output {name!r} has no `classification`")
    return {name: wishes.classification for name, wishes in call.outputs.items()}


def arrays(
    call: Call, model: Model, wanted: Mapping[str, int], frames: Sequence[Finished]
) -> dict[str, np.ndarray]:
    """The `wanted` outputs for a batch."""
    raw, own = "packet" in call.inputs, model.manifest
    if raw:
        found = [Prediction(own.task, x.outputs.values, x.outputs.features) for x in frames]
    else:
        found = [model.heads.answer(model.level(x.schedule), x.outputs) for x in frames]
    labels = _answers(model, raw).labels

    def row(name: str, frame: Finished, prediction: Prediction) -> np.ndarray:
        if name == "embedding":
            return frame.outputs.values.astype("<f4")
        return _output(name, wanted[name], prediction, labels)

    return {
        name: np.stack([row(name, *pair) for pair in zip(frames, found, strict=True)])
        for name in wanted
    }


def _answers(model: Model, raw: bool) -> Manifest:
    return model.manifest if raw else model.heads.manifest


def _output(name: str, top: int, found: Prediction, labels: Sequence[str] | None) -> np.ndarray:
    """One frame's. With `top`, it is Triton's "score:index:label" for that many, best first."""
    if top:
        scores, best = found.task.scores(found.logits), np.argsort(-found.logits, kind="stable")
        return _texts(
            f"{scores[i]:.6g}:{i}" + (f":{labels[i]}" if labels else "") for i in best[:top]
        )
    if name == "label" and labels:
        return _texts([labels[int(found.logits.argmax())]])
    if name == "unknown":
        return np.array([bool(found.unknown)], "u1")
    if name == "scores":
        return found.task.scores(found.logits).astype("<f4")
    return np.asarray(found.features if name == "features" else found.logits, "<f4")


def _texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([text.encode(errors="replace") for text in texts], object)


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
            {"name": n, "datatype": datatype, "shape": [-1, length]}
            for n, (datatype, length) in outputs_of(model).items()
        ],
        "parameters": info(name, model, queue_ms) | _about_answers(model),
    }


def model_config(name: str, model: Model) -> dict[str, Any]:
    """Triton's model configuration, whose shapes leave out the batch."""
    manifest = model.manifest
    told = {"model_hash": manifest.model_hash, "output_kind": model.heads.manifest.output_kind}
    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": model.profile.engine,
        "version_policy": {"all": {}},
        "max_batch_size": MAX_FRAMES,
        "input": [
            {
                "name": n,
                "data_type": _triton_type(spec.datatypes[0]),
                "format": "FORMAT_NONE",
                "dims": spec.shape,
                "is_shape_tensor": False,
                "optional": True,
            }
            for n, spec in inputs_of(manifest).items()
        ],
        "output": [
            {"name": n, "data_type": _triton_type(datatype), "dims": [length]}
            for n, (datatype, length) in outputs_of(model).items()
        ],
        "parameters": {key: {"string_value": value} for key, value in told.items()},
    }


def _triton_type(datatype: str) -> str:
    return f"TYPE_{datatype.replace('BYTES', 'STRING')}"


def _about_answers(model: Model) -> dict[str, Any]:
    heads = model.heads
    told = {"output_kind": heads.manifest.output_kind, "model": heads.model_id}
    taught = {"lessons": len(heads.lessons.lessons), "labels": heads.manifest.labels}
    return {**told, **taught} if heads.taught else told


def _identity(name: str, model: Model) -> dict[str, Any]:
    return {
        "name": name,
        "model_hash": model.manifest.model_hash,
        "tables_hash": None,  # Part of the wire, though no codec has tables.
        "packet_version": version_for(model.manifest.geometry),
        "codecs": list(dict.fromkeys([*IMAGE_CODECS, *TOKEN_CODECS])),
        "num_features": model.num_features,
    }

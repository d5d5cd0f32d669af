"""What the server gives: a model's outputs, and its description to devices and other clients."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_janus.cloud.catalog import Model
from keras_janus.cloud.inputs import inputs_of
from keras_janus.cloud.service import Finished
from keras_janus.core.errors import WireError
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.packet import version_for
from keras_janus.runtime.protocol import DTYPES, MAX_FRAMES, OutputParameters
from keras_janus.teaching.heads import Prediction

_PLATFORM = "keras_janus"


class Outputs:
    """A model's outputs. `raw` ones are for a device, which has its own lessons.

    `known` has each one's datatype and length.
    """

    def __init__(self, model: Model, raw: bool = False) -> None:
        own = model.manifest
        self._model, self._raw = model, raw
        self._answers = answers = own if raw else model.heads.manifest
        self.known = {"logits": ("FP32", answers.num_outputs)}
        if answers.task.has_classes:
            self.known["scores"] = "FP32", answers.num_outputs
        if answers is not own:
            self.known["label"] = "BYTES", 1
        if not raw and model.heads.threshold(model.level(own.schedule)) is not None:
            self.known["unknown"] = "UINT8", 1
        if not own.task.has_classes:
            self.known["embedding"] = "FP32", own.num_outputs
        if model.engines.num_features:
            self.known["features"] = "FP32", model.engines.num_features

    def wanted(self, asked: Mapping[str, OutputParameters]) -> dict[str, int]:
        """For each output to give, how many of the best classes it lists, or 0 for its values."""
        for name, wishes in asked.items():
            if name not in self.known:
                raise WireError(f"This model's outputs are {[*self.known]}. Received: {name!r:.50}")
            if wishes.classification and "scores" not in self.known:
                raise WireError(
                    "This model gives an embedding, and so has no `classification`. "
                    "Ask for the output 'embedding' without it."
                )
            if wishes.classification and name not in ("logits", "scores"):
                raise WireError(f"The output {name!r} has no `classification`")
        if asked:
            return {name: wishes.classification for name, wishes in asked.items()}
        if self._raw:  # A device takes all of a reply's binary data for the logits.
            return {"logits": 0}
        taught = self._model.heads.taught
        usual = ("logits", "scores", "label", "unknown") if taught else ("logits", "embedding")
        return {name: 0 for name in usual if name in self.known}

    def arrays(self, wanted: dict[str, int], frames: Sequence[Finished]) -> dict[str, np.ndarray]:
        rows: dict[str, list[Any]] = {name: [] for name in wanted}
        for outputs, schedule, _ in frames:
            if self._raw:
                found = Prediction(self._answers.task, outputs.values, outputs.features)
            else:
                found = self._model.heads.answer(self._model.level(schedule), outputs)
            for name, top in wanted.items():
                row = outputs.values if name == "embedding" else self._row(name, top, found)
                rows[name].append(row)
        datatypes = {name: "BYTES" if top else self.known[name][0] for name, top in wanted.items()}
        return {name: np.array(rows[name], DTYPES[datatypes[name]]) for name in wanted}

    def _row(self, name: str, top: int, found: Prediction) -> Any:
        """With `top`, it is Triton's "score:index:label" for that many classes, best first."""
        labels = self._answers.labels
        if top:
            scores = found.task.scores(found.logits)
            best = np.argsort(-found.logits, kind="stable")[:top]
            texts = (f"{scores[i]:.6g}:{i}" + (f":{labels[i]}" if labels else "") for i in best)
            return [text.encode(errors="replace") for text in texts]
        if name == "label" and labels:
            return [labels[int(found.logits.argmax())].encode(errors="replace")]
        if name == "unknown":
            return [bool(found.unknown)]
        if name == "scores":
            return found.task.scores(found.logits)
        return found.features if name == "features" else found.logits


def status(model: Model, queue_ms: float) -> dict[str, Any]:
    """A probe's reply. A device asks for `info` again when the fingerprint changes."""
    described = repr([_identity(model), model.engines.profile.engine])
    fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
    return {"fingerprint": fingerprint, "queue_ms": round(queue_ms, 2)}


def info(model: Model, queue_ms: float) -> dict[str, Any]:
    return _identity(model) | status(model, queue_ms) | {"profile": model.engines.profile.to_json()}


def _identity(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "model_hash": model.manifest.model_hash,
        "tables_hash": None,  # Part of the wire, though no codec has tables.
        "packet_version": version_for(model.manifest.geometry),
        "codecs": list(dict.fromkeys([*IMAGE_CODECS, *TOKEN_CODECS])),
        "num_features": model.engines.num_features,
    }


def model_metadata(model: Model, versions: int, queue_ms: float) -> dict[str, Any]:
    heads = model.heads
    about = {"output_kind": heads.manifest.output_kind, "model": heads.model_id}
    taught = {"lessons": len(heads.lessons.lessons), "labels": heads.manifest.labels}
    return {
        "name": model.name,
        "versions": [str(number + 1) for number in range(versions)],
        "platform": _PLATFORM,
        "inputs": [
            {"name": name, "datatype": datatypes[0], "shape": [-1, *shape], "optional": True}
            for name, (datatypes, shape) in inputs_of(model.manifest).items()
        ],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1, length]}
            for name, (datatype, length) in Outputs(model).known.items()
        ],
        "parameters": info(model, queue_ms) | about | (taught if heads.taught else {}),
    }


def model_config(model: Model) -> dict[str, Any]:
    """Triton's model configuration, whose shapes leave out the batch."""

    def entry(name: str, datatype: str, *dims: int) -> dict[str, Any]:
        data_type = f"TYPE_{datatype.replace('BYTES', 'STRING')}"
        return {"name": name, "data_type": data_type, "dims": dims}

    of_inputs = {"format": "FORMAT_NONE", "is_shape_tensor": False, "optional": True}
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": model.engines.profile.engine,
        "version_policy": {"all": {}},
        "max_batch_size": MAX_FRAMES,
        "input": [
            entry(name, datatypes[0], *shape) | of_inputs
            for name, (datatypes, shape) in inputs_of(model.manifest).items()
        ],
        "output": [entry(name, *kind) for name, kind in Outputs(model).known.items()],
        "parameters": {
            "model_hash": {"string_value": model.manifest.model_hash},
            "output_kind": {"string_value": model.heads.manifest.output_kind},
        },
    }

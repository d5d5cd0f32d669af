"""What a request may ask for, made from the engine's outputs."""

from collections.abc import Sequence

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cloud.catalog import Model
from keras_janus.core.activations import Activations
from keras_janus.core.errors import WireError
from keras_janus.wire.inference import Call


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

"""What a request may ask for, made from the logits."""

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.errors import WireError
from keras_janus.wire.inference import Call


def outputs_of(manifest: Manifest) -> tuple[str, ...]:
    return "logits", "scores" if manifest.task.has_classes else "embedding"


def wanted_outputs(call: Call, manifest: Manifest) -> dict[str, int]:
    """For each output to give, how many of the best classes it lists, or 0 for its values."""
    known, embeds = outputs_of(manifest), not manifest.task.has_classes
    if not call.outputs:  # A device takes all of a reply's binary data for the logits.
        return dict.fromkeys(known if embeds and "packet" not in call.inputs else known[:1], 0)
    for name, wishes in call.outputs.items():
        if name not in known:
            raise WireError(f"This model's outputs are {list(known)}. Received: {name!r:.50}")
        if wishes.classification and embeds:
            raise WireError(
                "This model gives an embedding, and so has no `classification`. "
                "Ask for the output 'embedding' without it."
            )
    return {name: wishes.classification for name, wishes in call.outputs.items()}


def output(name: str, classes: int, logits: np.ndarray, manifest: Manifest) -> np.ndarray:
    """One output for a batch. With `classes`, it is Triton's "score:index:label", best first."""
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

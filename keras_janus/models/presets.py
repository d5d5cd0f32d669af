"""Building a ViT from a checkpoint, with its own classifier, a new one, or one from prompts."""

import difflib
import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import keras
import numpy as np

from keras_janus.core.config import FIELDS, ViTConfig
from keras_janus.core.progress import track
from keras_janus.core.task import OutputKind
from keras_janus.datasets.templates import Prompts, grouped
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.layers import FeedForward, SelfAttention
from keras_janus.models.parts import assign, named_weights, parts_of
from keras_janus.models.pretrained import HEAD_ARGUMENTS, describe
from keras_janus.models.text import TextTower, read_text_tower, tokenize
from keras_janus.models.weights import read_weights

Model = TypeVar("Model", bound=keras.Model)

_OTHERS = ("preprocessing", "schedule", "output_kind", "dtype", "name", "trainable")
ARGUMENTS = (*FIELDS, "labels", *_OTHERS)
# Arguments of transformers' `from_pretrained`, and ours for the same purpose.
_MEANT = {
    "num_labels": "num_classes",
    "id2label": "labels",
    "problem_type": "output_kind",
    "use_auth_token": "token",
}


def load_preset(
    model_class: type[Model],
    preset: str | os.PathLike[str],
    hub: dict[str, Any],
    prompts: Prompts | None,
    overrides: dict[str, Any],
) -> Model:
    """The implementation of `ViT.from_preset`."""
    refuse_unknown("from_preset", overrides, (*ARGUMENTS, *hub, "prompts"))
    overrides = {k: v for k, v in overrides.items() if v is not None or k not in HEAD_ARGUMENTS}
    others = {name: overrides.pop(name) for name in _OTHERS if name in overrides}
    checkpoint = Checkpoint(preset, **hub)
    zero_shot = None if prompts is None else ZeroShot(checkpoint, prompts, overrides)
    if zero_shot:
        overrides |= {"labels": zero_shot.labels, "normalize_features": True}
    layout = describe(checkpoint, **overrides)
    arrays, output_kind = read_weights(checkpoint, layout), layout.output_kind
    if zero_shot:
        arrays |= zero_shot.classifier(layout.config)
        output_kind = zero_shot.output_kind

    given = others.get("preprocessing") or {}
    others["preprocessing"] = layout.preprocessing.get_config() | given
    others["output_kind"] = others.get("output_kind") or output_kind
    model = model_class(**layout.config.to_json(), labels=layout.labels, **others)
    weights, notes = named_weights(parts_of(model)), checkpoint.warnings
    if model.num_classes and "head/classifier/kernel" not in arrays:
        del weights["head/classifier/kernel"], weights["head/classifier/bias"]
        reset_classifier(model)
        notes.append(
            f"The classifier for {model.num_classes} classes is new and randomly initialised: "
            f"train the model before using it. All other weights are from {checkpoint.name}."
        )
    elif model.labels and model.output_kind == output_kind == "embedding":
        notes.append(
            f"{checkpoint.name} is a regression model, so its outputs are given as they are, as an "
            "embedding. Their cosine, by which levels are compared, does not see a change of scale."
        )
    assign(weights, arrays)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return model


def reset_classifier(model: keras.Model) -> None:
    """Gives the classifier small random weights, from which training starts gently."""
    layer = parts_of(model).head.classifier
    layer.kernel.assign(keras.initializers.TruncatedNormal(stddev=0.02)(layer.kernel.shape))
    layer.bias.assign(keras.ops.zeros(layer.bias.shape, layer.bias.dtype))


def refuse_unknown(function: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    """Raises for an argument that is not `known`, and suggests the one that was meant."""
    for name in sorted(set(given) - set(known)):
        close = difflib.get_close_matches(_MEANT.get(name, name), known, 1, 0.75)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        raise ValueError(f"`{function}` has no argument `{name}`.{hint}")


_BATCH = 32


class ZeroShot:
    """A classifier from text: CLIP's or SigLIP's text tower runs once, and leaves a dense layer.

    It checks and tokenizes the prompts at once, before any weight is read.
    """

    def __init__(self, checkpoint: Checkpoint, prompts: Prompts, overrides: dict[str, Any]) -> None:
        if clash := sorted(overrides.keys() & {"labels", "num_classes", "pooling"}):
            raise ValueError(
                "`prompts` decide the head; to name the classes, give them as {label: prompt}. "
                f"Received: prompts and {clash[0]}={overrides[clash[0]]!r}"
            )
        self._checkpoint, self._groups = checkpoint, grouped(prompts)
        self.labels = list(self._groups)
        with checkpoint.parsing():
            self._ids = tokenize(checkpoint, [t for texts in self._groups.values() for t in texts])
        is_clip = checkpoint.config["model_type"] == "clip"
        self.output_kind: OutputKind = "softmax" if is_clip else "sigmoid"
        if is_clip and len(self.labels) == 1:
            raise ValueError(
                "CLIP only compares classes with each other, so it needs at least two; SigLIP can "
                f"score one. Received: {self.labels}"
            )

    def classifier(self, image_tower: ViTConfig) -> dict[str, np.ndarray]:
        """The weights of a classifier whose logits are transformers' `logits_per_image`."""
        projected = image_tower.pre_logits_dim
        width = projected if isinstance(projected, int) else image_tower.hidden_dim
        with self._checkpoint.parsing():
            tower = read_text_tower(self._checkpoint, width)
        ends = np.cumsum([len(texts) for texts in self._groups.values()])
        groups = np.split(_unit(encode(tower, self._ids)), ends[:-1])
        classes = _unit(np.stack([vectors.mean(axis=0) for vectors in groups]))
        return {
            "head/classifier/kernel": tower.scale * classes.T,
            "head/classifier/bias": np.full(len(classes), tower.bias, np.float32),
        }


def encode(tower: TextTower, ids: np.ndarray) -> np.ndarray:
    """The vector of each row of ids, not normalised. It uses up the tower's weights."""
    common: dict[str, Any] = {"epsilon": tower.epsilon, "dtype": "float32"}
    causal, blocks = tower.end_id is not None, range(1, tower.num_layers + 1)
    attentions = [
        SelfAttention(tower.num_heads, False, False, causal=causal, name=f"attention_{b}", **common)
        for b in blocks
    ]
    mlps = [FeedForward(tower.mlp_dim, tower.activation, name=f"mlp_{b}", **common) for b in blocks]
    norm = keras.layers.LayerNormalization(name="norm", **common)
    units = len(tower.weights["projection/bias"])
    projection = keras.layers.Dense(units, dtype="float32", name="projection")
    for layer in (*attentions, *mlps, norm, projection):
        layer.build((None, None, tower.words.shape[1]))
        assign(named_weights([layer]), tower.weights)

    batches, vectors = [ids[i : i + _BATCH] for i in range(0, len(ids), _BATCH)], []
    for batch in track(batches, "Reading the prompts", "batches"):
        tokens = tower.words[batch] + tower.positions[: batch.shape[1]]
        for attention, mlp in zip(attentions, mlps, strict=True):
            tokens = mlp(attention(tokens, np.ones(batch.shape, np.float32))[0])
        outputs = keras.ops.convert_to_numpy(projection(norm(tokens)))
        vectors.append(outputs[np.arange(len(batch)), tower.read_at(batch)])
    return np.concatenate(vectors)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

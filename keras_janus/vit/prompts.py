"""A classifier from text: CLIP's or SigLIP's text tower runs once, and leaves a dense layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_janus.checkpoints.pretrained import Pretrained
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.templates import fill_templates
from keras_janus.checkpoints.text import TextTower, read_text_tower, tokenize
from keras_janus.core.progress import track
from keras_janus.vit.encoder import FeedForward, SelfAttention
from keras_janus.vit.parts import assign, named_weights

Prompts = Sequence[str] | Mapping[str, str | Sequence[str]]

MAX_PROMPTS = 100_000
_BATCH = 32


class ZeroShot:
    """Checks and tokenizes the prompts at once, before any weight is read."""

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
        self._softmax = checkpoint.config["model_type"] == "clip"
        if self._softmax and len(self.labels) == 1:
            raise ValueError(
                "CLIP only compares classes with each other, so it needs at least two; SigLIP can "
                f"score one. Received: {self.labels}"
            )

    def completed(self, image_tower: Pretrained) -> Pretrained:
        """The model with a classifier whose logits are transformers' `logits_per_image`."""
        projected = image_tower.config.pre_logits_dim
        width = projected if isinstance(projected, int) else image_tower.config.hidden_dim
        with self._checkpoint.parsing():
            tower = read_text_tower(self._checkpoint, width)
        ends = np.cumsum([len(texts) for texts in self._groups.values()])
        groups = np.split(_unit(encode(tower, self._ids)), ends[:-1])
        classes = _unit(np.stack([vectors.mean(axis=0) for vectors in groups]))
        image_tower.weights["head/classifier/kernel"] = tower.scale * classes.T
        image_tower.weights["head/classifier/bias"] = np.full(len(classes), tower.bias, np.float32)
        return replace(image_tower, output_kind="softmax" if self._softmax else "sigmoid")


def grouped(prompts: Prompts) -> dict[str, list[str]]:
    """Each label's texts, with templates filled. A text in a plain list is its own label."""
    if isinstance(prompts, str | bytes | set) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"`prompts` must be a list of texts, or {{label: texts}}. Received: prompts={prompts!r}"
        )
    groups: dict[str, list[str]] = {}
    pairs = prompts.items() if isinstance(prompts, Mapping) else ((p, [p]) for p in prompts)
    for label, given in pairs:
        texts = (
            [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        )
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"Each prompt must be a text. Received: {given!r} for {label!r}")
        if str(label) in groups:
            raise ValueError(f"Each class must be given once. Received: {label!r} twice")
        groups[str(label)] = texts
    groups = fill_templates(groups)
    if not 0 < (count := sum(map(len, groups.values()))) <= MAX_PROMPTS:
        raise ValueError(f"There must be 1 to {MAX_PROMPTS:,} prompts. Received: {count:,}")
    return groups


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

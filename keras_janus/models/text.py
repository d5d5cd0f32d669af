"""A classifier from text: CLIP's or SigLIP's text tower runs once, and leaves a dense layer."""

import string
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_janus.core.task import OutputKind
from keras_janus.core.terminal import track_batches
from keras_janus.datasets.prompts import Prompts, grouped
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.layers import FeedForward, SelfAttention
from keras_janus.models.transformers import TOWER_NAMES, activation_of, tower_config
from keras_janus.models.weights import Names, WeightLoader

_SIZES = {"clip": (512, 2048, 8, 77, 49408), "siglip": (768, 3072, 12, 64, 32000)}
_SIZE_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads"),
    *("max_position_embeddings", "vocab_size"),
)
_OLD_END_ID = 2  # Early CLIP configs give this, and mean the highest id.
_PREFIX = "text_model."
_NAMES = Names(
    **TOWER_NAMES | {"block": _PREFIX + TOWER_NAMES["block"]}, unbiased=("text_projection",)
)
_BATCH = 32


class ZeroShot:
    """It checks and tokenizes the prompts at once, before any weight is read."""

    def __init__(self, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._checkpoint, self._groups = checkpoint, grouped(prompts)
        self.labels = list(self._groups)
        with checkpoint.parsing():
            self._ids = tokenize(checkpoint, [t for texts in self._groups.values() for t in texts])
        self._is_clip = checkpoint.config["model_type"] == "clip"
        self.output_kind: OutputKind = "softmax" if self._is_clip else "sigmoid"
        if self._is_clip and len(self.labels) == 1:
            raise ValueError(
                "CLIP only compares classes with each other, so it needs at least two; SigLIP can "
                f"score one. Received: {self.labels}"
            )

    def fill(self, classifier: keras.layers.Dense) -> None:
        """Sets the weights with which the logits are transformers' `logits_per_image`."""
        checkpoint = self._checkpoint
        with checkpoint.parsing():
            vectors = _unit(encode(checkpoint, self._ids, classifier.kernel.shape[0]))
        ends = np.cumsum([len(texts) for texts in self._groups.values()])
        classes = _unit(np.stack([group.mean(axis=0) for group in np.split(vectors, ends[:-1])]))
        scale = float(np.exp(checkpoint.take("logit_scale")))
        bias = 0.0 if self._is_clip else float(checkpoint.take("logit_bias"))
        classifier.set_weights([scale * classes.T, np.full(len(classes), bias, np.float32)])


def encode(checkpoint: Checkpoint, ids: np.ndarray, outputs: int) -> np.ndarray:
    """The vector of each row of ids, not normalised. Its length `outputs` is the image tower's.

    CLIP's tower is causal and reads the token that ends the text. SigLIP's reads the last position.
    """
    config, clip = _text_config(checkpoint), checkpoint.config["model_type"] == "clip"
    width, inner, heads, length, vocabulary = (config[key] for key in _SIZE_KEYS)
    common = {"epsilon": config["layer_norm_eps"], "dtype": "float32"}
    blocks = [
        (
            SelfAttention(heads, False, False, causal=clip, **common),
            FeedForward(inner, activation_of(config), **common),
        )
        for _ in range(config.get("num_hidden_layers", 12))
    ]
    norm = keras.layers.LayerNormalization(**common)
    projection = keras.layers.Dense(outputs, dtype="float32")
    for layer in keras.tree.flatten([blocks, norm, projection]):
        layer.build((None, None, width))

    load = WeightLoader(checkpoint, _NAMES)
    for index, block in enumerate(blocks):
        load.block(index, *block)
    load.norm(norm, f"{_PREFIX}final_layer_norm")
    load.dense(projection, "text_projection" if clip else f"{_PREFIX}head")
    words = checkpoint.take(f"{_PREFIX}embeddings.token_embedding.weight", vocabulary, width)
    positions = checkpoint.take(f"{_PREFIX}embeddings.position_embedding.weight", length, width)
    others = (name for name in checkpoint.tensors if not name.startswith(_PREFIX))
    checkpoint.check_all_taken((*others, f"{_PREFIX}embeddings.position_ids"))

    end_id, vectors = config.get("eos_token_id", 49407), []
    for start in track_batches(len(ids), _BATCH, "Reading the prompts", "prompts"):
        batch = ids[start : start + _BATCH]
        tokens = words[batch] + positions[: batch.shape[1]]
        for attention, mlp in blocks:
            tokens = mlp(attention(tokens, np.ones(batch.shape, np.float32))[0])
        ends = (batch if end_id == _OLD_END_ID else batch == end_id).argmax(axis=1) if clip else -1
        projected = keras.ops.convert_to_numpy(projection(norm(tokens)))
        vectors.append(projected[np.arange(len(batch)), ends])
    return np.concatenate(vectors)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def tokenize(checkpoint: Checkpoint, texts: Sequence[str]) -> np.ndarray:
    """The texts' ids, one row each, padded as the tower was trained to expect."""
    config = _text_config(checkpoint)
    tokenizer = _load_tokenizer(checkpoint)
    options = checkpoint.read_json("tokenizer_config.json") or {}
    siglip = checkpoint.config["model_type"] == "siglip"
    # SigLIP saw no punctuation in training, and its tokenizer.json leaves some of it in.
    strips = siglip and "SiglipTokenizer" in options.get("tokenizer_class", "SiglipTokenizer")
    table = str.maketrans("", "", string.punctuation if strips else "")
    # SigLIP 2 saw only lower case, and its tokenizer.json is that of a model that saw both.
    cased = [text.lower() for text in texts] if options.get("do_lower_case", siglip) else texts
    rows = [list(tokenizer.encode(text.translate(table)).ids) for text in cased]

    length, empty = config["max_position_embeddings"], list(tokenizer.encode("").ids)
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length or row == empty:
            raise ValueError(
                f"A prompt must hold a word, and {checkpoint.name} reads at most {length} tokens. "
                f"Received: {len(row)} tokens in {text[:200]!r}"
            )
        if max(row) >= config["vocab_size"]:
            raise checkpoint.unsupported("its tokenizer must fit its text tower", id=max(row))
    padding = 0  # CLIP's tower never sees what follows the end.
    if not siglip:
        length = max(map(len, rows))
    elif token := options.get("pad_token"):
        token = token["content"] if isinstance(token, dict) else token
        padding = tokenizer.encode(token, add_special_tokens=False).ids[-1]
    else:
        padding = config.get("pad_token_id", 1)
    return np.array([row + [padding] * (length - len(row)) for row in rows])


def _text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    family = checkpoint.config.get("model_type")
    if family not in _SIZES or "logit_scale" not in checkpoint.tensors:
        rule = "`prompts` need a CLIP or SigLIP from transformers, with its text tower"
        architectures = checkpoint.config.get("architectures")
        raise checkpoint.unsupported(rule, model_type=family, architectures=architectures)
    sizes = dict(zip(_SIZE_KEYS, _SIZES[family], strict=True))
    return sizes | tower_config(checkpoint, "text")


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Prompts need the tokenizers package: pip install 'keras-janus[text]'"
        ) from error
    path = checkpoint.find("tokenizer.json")
    if path is None:
        raise ValueError(f"{checkpoint.name} has no tokenizer.json, which `prompts` need")
    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    except ValueError as error:
        raise ValueError(f"tokenizer.json of {checkpoint.name} is damaged: {error}") from error

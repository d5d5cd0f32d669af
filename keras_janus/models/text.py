"""The text towers of CLIP and SigLIP, as a configuration and arrays, and their tokenizers."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.transformers import (
    TOWER_DEFAULTS,
    activation_of,
    tower_block_names,
    tower_config,
)
from keras_janus.models.weights import Weights

_SIZES = {"clip": (512, 2048, 8, 77, 49408), "siglip": (768, 3072, 12, 64, 32000)}
_SIZE_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads"),
    *("max_position_embeddings", "vocab_size"),
)
_OLD_END_ID = 2  # Early CLIP configs give this, and mean the highest id.


@dataclass(frozen=True)
class TextTower:
    """A text's score against an image is `scale * cosine + bias`.

    `weights` holds the blocks', named as a ViT's, and those of `norm` and `projection`. A tower
    with an `end_id` is causal and reads that token; one without reads the last position.
    """

    num_layers: int
    num_heads: int
    mlp_dim: int
    activation: str
    epsilon: float
    end_id: int | None
    words: np.ndarray
    positions: np.ndarray
    weights: dict[str, np.ndarray]
    scale: float
    bias: float

    def read_at(self, ids: np.ndarray) -> np.ndarray:
        """For each row of ids, the position whose token stands for the text."""
        if self.end_id is None:
            return np.full(len(ids), ids.shape[1] - 1)
        return (ids if self.end_id == _OLD_END_ID else ids == self.end_id).argmax(axis=1)


def read_text_tower(checkpoint: Checkpoint, outputs: int) -> TextTower:
    """The tower that gives vectors of length `outputs`, as the image tower does."""
    config, prefix = _text_config(checkpoint), "text_model."
    clip = checkpoint.config["model_type"] == "clip"
    width, inner, heads, length, vocabulary = (config[key] for key in _SIZE_KEYS)
    depth = config.get("num_hidden_layers", 12)
    weights = Weights(checkpoint, width, unbiased=("text_projection",))
    weights.blocks(tower_block_names(prefix), [inner] * depth)
    weights.norm("norm", f"{prefix}final_layer_norm")
    weights.dense("projection", ["text_projection" if clip else f"{prefix}head"], (width, outputs))
    tower = TextTower(
        num_layers=depth,
        num_heads=heads,
        mlp_dim=inner,
        activation=activation_of(config),
        epsilon=config["layer_norm_eps"],
        end_id=config.get("eos_token_id", 49407) if clip else None,
        words=checkpoint.take(f"{prefix}embeddings.token_embedding.weight", vocabulary, width),
        positions=checkpoint.take(f"{prefix}embeddings.position_embedding.weight", length, width),
        weights=weights.arrays,
        scale=float(np.exp(checkpoint.take("logit_scale"))),
        bias=0.0 if clip else float(checkpoint.take("logit_bias")),
    )
    others = (name for name in checkpoint.tensor_names if not name.startswith(prefix))
    checkpoint.check_all_taken((*others, f"{prefix}embeddings.position_ids"))
    return tower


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
    if family not in _SIZES or "logit_scale" not in checkpoint.tensor_names:
        rule = "`prompts` need a CLIP or SigLIP from transformers, with its text tower"
        architectures = checkpoint.config.get("architectures")
        raise checkpoint.unsupported(rule, model_type=family, architectures=architectures)
    sizes = dict(zip(_SIZE_KEYS, _SIZES[family], strict=True))
    return TOWER_DEFAULTS[family] | sizes | tower_config(checkpoint, "text")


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

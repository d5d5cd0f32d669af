"""What a reader finds out about a checkpoint."""

from dataclasses import dataclass
from typing import Any

from keras_janus.media.preprocessing import Preprocessing


@dataclass(frozen=True)
class BlockNames:
    """A block's layers, each holding a `.weight` and a `.bias`, below `path.format(index)`.

    `qkv` is one fused layer or three. `qkv_biases` names their bias tensors, with None for a layer
    without one, and `scales` the tensors of the attention's and the MLP's layer scale.
    """

    path: str
    attention_norm: str
    qkv: tuple[str, ...]
    qkv_biases: tuple[str | None, ...]
    attention_output: str
    mlp_norm: str
    mlp_input: str
    mlp_output: str
    scales: tuple[str, ...] = ()


@dataclass(frozen=True)
class Positions:
    """The position embedding of a `grid` of patches. With no `name`, it is the fixed sinusoid.

    `covers_special` says whether it has rows for the special tokens, and `antialias` whether its
    library resizes it as timm does.
    """

    name: str | None
    grid: tuple[int, int]
    covers_special: bool = True
    antialias: bool = False


@dataclass(frozen=True)
class Reading:
    """The `ViT` arguments that a checkpoint describes, and where it keeps each weight.

    Several `classifiers` read one special token each, and their logits are averaged. `ignored`
    holds the prefixes of tensors that only pretraining uses. `new_head` holds the arguments that
    change when the model gets a classifier of the user's.
    """

    arguments: dict[str, Any]
    preprocessing: Preprocessing
    projection: str
    special_tokens: tuple[str, ...]
    positions: Positions
    blocks: BlockNames
    final_norm: str | None
    classifiers: tuple[str, ...]
    ignored: tuple[str, ...] = ()
    new_head: dict[str, Any] | None = None

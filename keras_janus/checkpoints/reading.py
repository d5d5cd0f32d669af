"""What a reader finds out about a checkpoint."""

from dataclasses import dataclass, field, replace
from typing import Any

from keras_janus.core.config import ViTConfig
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing


@dataclass(frozen=True)
class BlockNames:
    """A block's layers, each holding a `.weight` and a `.bias`, below `path.format(index)`.

    `qkv` is one fused layer or three, and a gated `mlp_input` one or two, the gate first.
    `qkv_biases` names their bias tensors, with None for a layer without one, and `scales` the
    tensors of the attention's and the MLP's layer scale.
    """

    path: str
    attention_norm: str
    qkv: tuple[str, ...]
    qkv_biases: tuple[str | None, ...]
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]
    mlp_output: str
    scales: tuple[str, ...] = ()


@dataclass(frozen=True)
class PoolNames:
    """The attention pooling below `path`. With `.weight` or `.bias`, `qkv` names one fused tensor,
    or the query's and then the other two's. Its MLP is `mlp.fc1` and `mlp.fc2`.
    """

    path: str
    probe: str
    qkv: tuple[str, ...]
    output: str
    norm: str


@dataclass(frozen=True)
class Positions:
    """The position embedding of a `grid` of patches. With no `name`, it is the fixed sinusoid.

    It has rows for the first `special` tokens too. `antialias` says whether its library resizes it
    as timm does.
    """

    name: str | None
    grid: tuple[int, int]
    special: int = 1
    antialias: bool = False


@dataclass(frozen=True)
class Reading:
    """The model that a checkpoint describes, and where it keeps each weight.

    `special_tokens` gives each tensor's number of tokens. Several `classifiers` read one special
    token each, and their logits are averaged. `unbiased` holds the endings of dense layers without
    a bias, and `ignored` the prefixes of tensors that the image model does not use. `new_head`
    holds the fields that change when the model gets a classifier of the user's.
    """

    config: ViTConfig
    preprocessing: Preprocessing
    projection: str
    special_tokens: dict[str, int]
    positions: Positions | None
    blocks: BlockNames
    final_norm: str | None
    classifiers: tuple[str, ...]
    labels: list[str] | None = None
    output_kind: OutputKind | None = None
    embedding_norm: str | None = None
    pool: PoolNames | None = None
    pre_logits: str | None = None
    unbiased: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    new_head: dict[str, Any] = field(default_factory=dict)

    def configured(self, **changes: Any) -> "Reading":
        """The same, with these fields of its `config` changed."""
        return replace(self, config=replace(self.config, **changes))

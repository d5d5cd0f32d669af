"""Where a checkpoint keeps each tensor, and turning those, laid out for PyTorch, into weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_janus.core.config import ViTConfig
from keras_janus.core.grids import resize_positions, sinusoid
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint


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
class Layout:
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

    def configured(self, **changes: Any) -> "Layout":
        """The same, with these fields of its `config` changed."""
        return replace(self, config=replace(self.config, **changes))


class Weights:
    """Gathers `arrays`, under names such as `attention_1/qkv/kernel`, for tokens of `width`."""

    def __init__(self, checkpoint: Checkpoint, width: int, unbiased: tuple[str, ...] = ()) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._take, self._width, self._unbiased = checkpoint.take, width, unbiased

    def norm(self, name: str, path: str) -> None:
        self.arrays[f"{name}/gamma"] = self._take(f"{path}.weight", self._width)
        self.arrays[f"{name}/beta"] = self._take(f"{path}.bias", self._width)

    def dense(
        self,
        name: str,
        paths: Sequence[str],
        shape: tuple[int, int],
        biases: Sequence[str | None] = (),
    ) -> None:
        """One layer with a kernel of `shape`, whose outputs are those of `paths` side by side."""
        inputs, outputs = shape
        kernels = [self._take(f"{p}.weight", outputs // len(paths), inputs) for p in paths]
        biases = biases or [None if p.endswith(self._unbiased) else f"{p}.bias" for p in paths]
        self.arrays[f"{name}/kernel"] = np.concatenate(kernels).T
        self.arrays[f"{name}/bias"] = np.concatenate(
            [self.bias(bias, outputs // len(biases)) for bias in biases]
        )

    def bias(self, name: str | None, size: int) -> np.ndarray:
        return self._take(name, size) if name else np.zeros(size, np.float32)

    def blocks(self, names: BlockNames, mlp_dims: Sequence[int], gated: bool = False) -> None:
        width = self._width
        for index, inner in enumerate(mlp_dims):
            path = f"{names.path.format(index)}."
            attention, mlp = f"attention_{index + 1}", f"mlp_{index + 1}"
            self.norm(f"{attention}/norm", path + names.attention_norm)
            biases = [name and path + name for name in names.qkv_biases]
            self.dense(
                f"{attention}/qkv", [path + n for n in names.qkv], (width, 3 * width), biases
            )
            self.dense(f"{attention}/projection", [path + names.attention_output], (width, width))
            self.norm(f"{mlp}/norm", path + names.mlp_norm)
            expansion = width, 2 * inner if gated else inner
            self.dense(f"{mlp}/expansion", [path + n for n in names.mlp_input], expansion)
            self.dense(f"{mlp}/projection", [path + names.mlp_output], (inner, width))
            for layer, name in zip((attention, mlp), names.scales, strict=False):
                self.arrays[f"{layer}/scale"] = self._take(path + name, width)

    def pool(self, names: PoolNames, heads: int, inner: int) -> None:
        width, path = self._width, f"{names.path}."
        rows = [3 * width] if len(names.qkv) == 1 else [width, 2 * width]
        fused = list(zip(names.qkv, rows, strict=True))
        kernel = np.concatenate([self._take(f"{path}{n}weight", r, width) for n, r in fused])
        bias = np.concatenate([self._take(f"{path}{n}bias", r) for n, r in fused])
        query = kernel[:width] @ self._take(path + names.probe, width) + bias[:width]
        # Each head's score is linear in the token. The keys' bias adds the same to all of them.
        products = (query[:, None] * kernel[width:-width]).reshape(heads, -1, width)
        self.arrays |= {
            "head/pool/scores/kernel": products.sum(axis=1).T * (width // heads) ** -0.5,
            "head/pool/scores/bias": np.zeros(heads, np.float32),
            "head/pool/value/kernel": kernel[-width:].T,
            "head/pool/value/bias": bias[-width:],
        }
        self.dense("head/pool/projection", [path + names.output], (width, width))
        self.norm("head/pool/mlp/norm", path + names.norm)
        self.dense("head/pool/mlp/expansion", [f"{path}mlp.fc1"], (width, inner))
        self.dense("head/pool/mlp/projection", [f"{path}mlp.fc2"], (inner, width))


def read_weights(checkpoint: Checkpoint, layout: Layout) -> dict[str, np.ndarray]:
    """Every weight of the model, but for a classifier that the layout does not name."""
    config, width = layout.config, layout.config.hidden_dim
    weights = Weights(checkpoint, width, layout.unbiased)
    arrays, shape, path = weights.arrays, config.image_shape, layout.projection

    patch = (config.tubelet_size, config.patch_size, config.patch_size)[4 - len(shape) :]
    kernel = checkpoint.take(f"{path}.weight", width, shape[-1], *patch)
    arrays["embedding/projection/kernel"] = np.moveaxis(kernel, (0, 1), (-1, -2)).reshape(-1, width)
    bias = None if path.endswith(layout.unbiased) else f"{path}.bias"
    arrays["embedding/projection/bias"] = weights.bias(bias, width)
    if tokens := [checkpoint.take(n, rows, width) for n, rows in layout.special_tokens.items()]:
        arrays["embedding/special_tokens"] = np.concatenate(tokens)
    if layout.positions:
        arrays["embedding/positions"] = _positions(checkpoint, layout.positions, config)
    if layout.embedding_norm:
        weights.norm("embedding/norm", layout.embedding_norm)

    weights.blocks(layout.blocks, config.geometry.mlp_dims, config.gated_mlp)

    if layout.final_norm:
        weights.norm("head/norm", layout.final_norm)
    if layout.pool and config.pooling_mlp_dim:
        weights.pool(layout.pool, config.num_heads, config.pooling_mlp_dim)
    if layout.pre_logits and isinstance(config.pre_logits_dim, int):
        weights.dense("head/pre_logits", [layout.pre_logits], (width, config.pre_logits_dim))
    if (paths := layout.classifiers) and (units := config.num_classes):
        # The mean of several classifiers is one layer over their tokens, side by side.
        inputs = 2 * width if config.pooling == "token_and_mean" else width
        kernels = [checkpoint.take(f"{path}.weight", units, inputs).T for path in paths]
        biases = [checkpoint.take(f"{path}.bias", units) for path in paths]
        arrays["head/classifier/kernel"] = np.concatenate(kernels) / len(paths)
        arrays["head/classifier/bias"] = np.mean(biases, axis=0)
    checkpoint.check_all_taken(layout.ignored)
    return arrays


def _positions(checkpoint: Checkpoint, positions: Positions, config: ViTConfig) -> np.ndarray:
    old, width, special = positions.grid, config.hidden_dim, config.num_learned_tokens
    if positions.name is None:
        steps = config.image_shape[0] // config.tubelet_size
        tables = np.split(sinusoid(steps * old[0] * old[1], width), steps)
        return np.concatenate([resize_positions(table, 0, old, config.grid) for table in tables])
    table = checkpoint.take(positions.name, positions.special + old[0] * old[1], width)
    table = np.insert(table, np.full(special - positions.special, positions.special), 0, axis=0)
    return resize_positions(table, special, old, config.grid, positions.antialias)

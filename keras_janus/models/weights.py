"""Where a checkpoint keeps each tensor, and loading those, laid out for PyTorch, into layers."""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_janus.core.config import FIELDS, ViTConfig
from keras_janus.core.grids import resize_positions, sinusoid
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.head import AttentionPooling
from keras_janus.models.layers import FeedForward, PatchEmbedding, SelfAttention
from keras_janus.models.parts import Parts


@dataclass(frozen=True, kw_only=True)
class Names:
    """A family's names for its layers. The defaults are transformers'.

    A model reads only the names of the layers that its configuration gives it.
    """

    projection: str = "embeddings.patch_embeddings.projection"
    special_tokens: tuple[str, ...] = tuple(
        f"embeddings.{name}" for name in ("cls_token", "distillation_token", "register_tokens")
    )
    positions: str | None = "embeddings.position_embeddings"  # None for the fixed sinusoid.
    first_norm: str = "pre_layrnorm"

    block: str = "encoder.layer.{}."  # The next names follow this.
    attention_norm: str = "layernorm_before"
    qkv: tuple[str, ...] = tuple(f"attention.attention.{x}" for x in ("query", "key", "value"))
    qv_biases: tuple[str, ...] = ()  # Where they are kept apart from their layers.
    attention_output: str = "attention.output.dense"
    mlp_norm: str = "layernorm_after"
    mlp_input: tuple[str, ...] = ("intermediate.dense",)  # Of two, the gate comes first.
    mlp_output: str = "output.dense"
    scales: tuple[str, str] = ("layer_scale1.lambda1", "layer_scale2.lambda1")

    final_norm: str = "layernorm"
    pool: str = "head."  # The attention pooling's names follow this.
    probe: str = "probe"
    pool_qkv: tuple[str, ...] = ("attention.in_proj_",)  # Or the query's, then the other two's.
    pool_output: str = "attention.out_proj"
    pool_norm: str = "layernorm"
    pre_logits: str = "visual_projection"
    classifiers: tuple[str, ...] = ()  # Of several, each reads one special token.

    unbiased: tuple[str, ...] = ()  # The endings of dense layers that have no bias.
    # The starts of unused tensors. transformers' own classifiers leave the pooler out too.
    ignored: tuple[str, ...] = ("embeddings.mask_token", "pooler.", "decoder.")


@dataclass(frozen=True, kw_only=True)
class Layout(Names):
    """The model that a checkpoint describes.

    Its position table is for `table_grid` patches, after the first `table_tokens` special tokens.
    `antialias` says whether its library resizes that as timm does. `new_pooling` is for a
    classifier of the user's.
    """

    config: ViTConfig
    preprocessing: Preprocessing
    labels: list[str] | None
    table_grid: tuple[int, int]
    table_tokens: int = 1
    antialias: bool = False
    output_kind: OutputKind | None = None
    new_pooling: str | None = None

    def changed(self, **changes: Any) -> "Layout":
        """The same, but for these fields of its own or of its `config`."""
        config = {name: changes.pop(name) for name in FIELDS if name in changes}
        return replace(self, config=replace(self.config, **config), **changes)

    def ignoring(self, *starts: str) -> "Layout":
        return replace(self, ignored=(*self.ignored, *starts))


class WeightLoader:
    """Fills built layers, whose shapes say what each tensor's must be."""

    def __init__(self, checkpoint: Checkpoint, names: Names) -> None:
        self._take, self._names = checkpoint.take, names

    def norm(self, layer: keras.Layer, path: str) -> None:
        layer.set_weights(
            [self._take(f"{path}.{x}", *layer.gamma.shape) for x in ("weight", "bias")]
        )

    def dense(self, layer: keras.Layer, *paths: str, bias: np.ndarray | None = None) -> None:
        """The layer's outputs are those of `paths`, side by side."""
        inputs, outputs = layer.kernel.shape[0], layer.units // len(paths)
        kernel = np.concatenate([self._take(f"{path}.weight", outputs, inputs) for path in paths])
        if bias is None:
            bias = np.concatenate([self.bias(path, outputs) for path in paths])
        layer.set_weights([kernel.T, bias])

    def bias(self, path: str, size: int) -> np.ndarray:
        is_unbiased = path.endswith(self._names.unbiased)
        return np.zeros(size, np.float32) if is_unbiased else self._take(f"{path}.bias", size)

    def block(self, index: int, attention: SelfAttention, mlp: FeedForward) -> None:
        names, path, bias = self._names, self._names.block.format(index), None
        if names.qv_biases:
            query, value = (self._take(path + x, attention.qkv.units // 3) for x in names.qv_biases)
            bias = np.concatenate([query, np.zeros_like(query), value])
        self.norm(attention.norm, path + names.attention_norm)
        self.dense(attention.qkv, *(path + name for name in names.qkv), bias=bias)
        self.dense(attention.projection, path + names.attention_output)
        self.norm(mlp.norm, path + names.mlp_norm)
        self.dense(mlp.expansion, *(path + name for name in names.mlp_input))
        self.dense(mlp.projection, path + names.mlp_output)
        for layer, name in zip((attention, mlp), names.scales, strict=True):
            if layer.layer_scale:
                layer.scale.assign(self._take(path + name, *layer.scale.shape))

    def pool(self, pool: AttentionPooling) -> None:
        names, path, heads, width = self._names, self._names.pool, pool.num_heads, pool.value.units
        rows = [3 * width] if len(names.pool_qkv) == 1 else [width, 2 * width]
        fused = list(zip(names.pool_qkv, rows, strict=True))
        kernel = np.concatenate([self._take(f"{path}{n}weight", r, width) for n, r in fused])
        bias = np.concatenate([self._take(f"{path}{n}bias", r) for n, r in fused])
        query = kernel[:width] @ self._take(path + names.probe, width) + bias[:width]
        # Each head's score is linear in the token. The keys' bias adds the same to all of them.
        products = (query[:, None] * kernel[width:-width]).reshape(heads, -1, width)
        pool.scores.kernel.assign(products.sum(axis=1).T * (width // heads) ** -0.5)
        pool.value.set_weights([kernel[-width:].T, bias[-width:]])
        self.dense(pool.projection, path + names.pool_output)
        self.norm(pool.mlp.norm, path + names.pool_norm)
        self.dense(pool.mlp.expansion, f"{path}mlp.fc1")
        self.dense(pool.mlp.projection, f"{path}mlp.fc2")


def load_weights(checkpoint: Checkpoint, layout: Layout, parts: Parts) -> None:
    """Fills every weight of the model, but for a classifier that the layout does not name."""
    config, head, load = layout.config, parts.head, WeightLoader(checkpoint, layout)
    _load_embedding(checkpoint, layout, parts.embedding, load)
    for index, block in enumerate(zip(parts.attentions, parts.mlps, strict=True)):
        load.block(index, *block)
    if config.head_norm != "none":
        load.norm(head.norm, layout.final_norm)
    if config.pooling == "attention":
        load.pool(head.pool)
    if config.pre_logits_dim:
        load.dense(head.pre_logits, layout.pre_logits)
    if paths := layout.classifiers:
        # The mean of several classifiers is one layer over their tokens, side by side.
        inputs, units = head.classifier.kernel.shape
        kernels = [checkpoint.take(f"{x}.weight", units, inputs // len(paths)).T for x in paths]
        biases = [load.bias(path, units) for path in paths]
        head.classifier.set_weights([np.concatenate(kernels) / len(paths), np.mean(biases, axis=0)])
    checkpoint.check_all_taken(layout.ignored)


def _load_embedding(
    checkpoint: Checkpoint, layout: Layout, embedding: PatchEmbedding, load: WeightLoader
) -> None:
    config, width, shape = layout.config, layout.config.hidden_dim, layout.config.image_shape
    patch = (config.tubelet_size, config.patch_size, config.patch_size)[4 - len(shape) :]
    kernel = checkpoint.take(f"{layout.projection}.weight", width, shape[-1], *patch)
    kernel = np.moveaxis(kernel, (0, 1), (-1, -2)).reshape(-1, width)
    embedding.projection.set_weights([kernel, load.bias(layout.projection, width)])
    counts = int(config.class_token), int(config.distillation_token), config.num_registers
    tokens = [
        checkpoint.take(name, count, width)
        for name, count in zip(layout.special_tokens, counts, strict=True)
        if count or name in checkpoint.tensors  # DINOv3 keeps a tensor even for no registers.
    ]
    if embedding.num_special:
        embedding.special_tokens.assign(np.concatenate(tokens))
    if not embedding.rotary:
        embedding.positions.assign(_positions(checkpoint, layout))
    if config.embedding_norm:
        load.norm(embedding.norm, layout.first_norm)


def _positions(checkpoint: Checkpoint, layout: Layout) -> np.ndarray:
    config, old, stored = layout.config, layout.table_grid, layout.table_tokens
    width, special = config.hidden_dim, config.num_learned_tokens
    if layout.positions is None:
        steps = config.image_shape[0] // config.tubelet_size
        tables = np.split(sinusoid(steps * old[0] * old[1], width), steps)
        return np.concatenate([resize_positions(table, 0, old, config.grid) for table in tables])
    table = checkpoint.take(layout.positions, stored + old[0] * old[1], width)
    table = np.insert(table, np.full(special - stored, stored), 0, axis=0)
    return resize_positions(table, special, old, config.grid, layout.antialias)

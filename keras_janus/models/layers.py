"""The layers before the head: the embedding, and the two halves of an encoder block."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_janus.core.grids import bilinear, patch_centres, rotary_frequencies
from keras_janus.mec.layer import MECConv2D

# A tensor of whichever back end Keras runs on.
Tensor = Any


def reshape_tokens(x: Tensor, *features: int) -> Tensor:
    """Reshapes all but the batch and token axes of `x` to `features`.

    Writing a lone unknown axis as -1 keeps shape arithmetic out of the graph; XNNPACK cannot run
    that arithmetic, and would hand the stage back to LiteRT's slow kernels around it.
    """
    leading = [-1 if length is None else length for length in x.shape[:2]]
    if leading == [-1, -1]:
        leading = list(ops.shape(x)[:2])
    return ops.reshape(x, (*leading, *features))


def built_dense(owner: keras.Layer, name: str, inputs: int, outputs: int) -> keras.layers.Dense:
    layer = keras.layers.Dense(outputs, dtype=owner.dtype_policy, name=name)
    layer.build((None, inputs))
    return layer


def built_norm(owner: keras.Layer, width: int, epsilon: float) -> keras.layers.LayerNormalization:
    layer = keras.layers.LayerNormalization(epsilon=epsilon, dtype=owner.dtype_policy, name="norm")
    layer.build((None, None, width))
    return layer


@keras.saving.register_keras_serializable(package="keras_janus")
class PatchEmbedding(keras.layers.Layer):
    """Cuts images, or clips, into patches and returns `(tokens, sizes)`.

    Special tokens come first, then the patches in time, row and column order. A clip's patch is a
    tubelet of `tubelet_size` frames. Each of `stem_filters` puts a 3x3 convolution of stride 2
    before the projection, so that neighbouring patches overlap.

    With `rotary`, no positions are added: each token's place, `(batch, count, 2)`, is a third
    output. `resize_to` resizes the input first, and `norm_epsilon` ends the layer with a norm.
    """

    def __init__(
        self,
        patch_size: int,
        hidden_dim: int,
        num_special: int = 1,
        tubelet_size: int = 1,
        stem_filters: Sequence[int] = (),
        *,
        rotary: bool = False,
        resize_to: Sequence[int] | None = None,
        norm_epsilon: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size
        self.hidden_dim = hidden_dim
        self.num_special = num_special
        self.tubelet_size = tubelet_size
        self.stem_filters = tuple(stem_filters)
        self.rotary = rotary
        self.resize_to = resize_to and tuple(resize_to)
        self.norm_epsilon = norm_epsilon
        strided: dict[str, Any] = {"strides": 2, "padding": "same", "data_format": "channels_last"}
        self.stem = [
            MECConv2D(n, 3, **strided, activation="gelu", dtype=self.dtype_policy, name=f"stem_{i}")
            for i, n in enumerate(stem_filters)
        ]
        self.projection = keras.layers.Dense(hidden_dim, dtype=self.dtype_policy, name="projection")

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape: tuple[Any, ...] = (None, *(self.resize_to or input_shape[-3:-1]), input_shape[-1])
        self.grid = shape[1] // self.patch_size, shape[2] // self.patch_size
        self.num_patches = math.prod((*input_shape[1:-3], *self.grid)) // self.tubelet_size
        for conv in self.stem:
            conv.build(shape)
            shape = conv.compute_output_shape(shape)
        side = self.patch_size >> len(self.stem)
        self.projection.build((None, None, self.tubelet_size * side * side * shape[-1]))
        noise = keras.initializers.TruncatedNormal
        if not self.rotary:
            self.positions = self.add_weight(
                shape=(self.num_special + self.num_patches, self.hidden_dim),
                initializer=noise(stddev=0.02),
                name="positions",
            )
        if self.num_special:
            self.special_tokens = self.add_weight(
                shape=(self.num_special, self.hidden_dim),
                initializer=noise(stddev=0.02),
                name="special_tokens",
            )
        if self.norm_epsilon is not None:
            self.norm = built_norm(self, self.hidden_dim, self.norm_epsilon)

    def call(self, images: Tensor) -> tuple[Tensor, ...]:
        x = ops.reshape(images, (-1, *images.shape[-3:]))
        for side in self.resize_to or ():  # Each pass resizes the first axis and makes it second.
            matrix = ops.cast(bilinear(x.shape[1], side), x.dtype)
            x = ops.swapaxes(ops.matmul(ops.transpose(x, (0, 2, 3, 1)), matrix), 2, 3)
        height, width = (count * self.patch_size for count in self.grid)
        if (height, width) != tuple(x.shape[1:3]):
            x = x[:, :height, :width]
        for conv in self.stem:
            x = conv(x)
        side = self.patch_size >> len(self.stem)
        rows, columns, line = x.shape[1] // side, x.shape[2] // side, side * x.shape[3]
        x = ops.reshape(x, (-1, self.tubelet_size, rows, side, columns, line))
        x = ops.transpose(x, (0, 2, 4, 1, 3, 5))
        x = ops.reshape(x, (-1, self.num_patches, self.tubelet_size * side * line))
        tokens = self.projection(x)
        if self.num_special:
            special = ops.zeros_like(tokens[:, :1]) + self.special_tokens
            tokens = ops.concatenate([special, tokens], axis=1)
        if not self.rotary:
            tokens += self.positions
        if self.norm_epsilon is not None:
            tokens = self.norm(tokens)
        sizes = ops.ones_like(tokens[:, :, 0], dtype="float32")
        if not self.rotary:
            return tokens, sizes
        return tokens, sizes, ops.expand_dims(sizes, 2) * patch_centres(self.grid, self.num_special)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        leading = input_shape[0], self.num_special + self.num_patches
        return ((*leading, self.hidden_dim), leading, (*leading, 2))[: 3 if self.rotary else 2]

    def compute_output_spec(self, images: Tensor) -> tuple[Tensor, ...]:
        tokens, *others = self.compute_output_shape(images.shape)
        exact = (keras.KerasTensor(shape, "float32") for shape in others)
        return keras.KerasTensor(tokens, self.compute_dtype), *exact


ACTIVATIONS = {
    "gelu": lambda x: ops.gelu(x, approximate=False),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "quick_gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "relu": ops.relu,
    "silu": ops.silu,
}


class _Residual(keras.layers.Layer):
    """A pre-norm branch that ends in a projection and is added to its input."""

    def __init__(
        self, epsilon: float = 1e-6, layer_scale: bool = False, dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.layer_scale = layer_scale
        self.dropout_rate = dropout

    def _build_residual(self, width: int, branch_width: int) -> None:
        self.norm = built_norm(self, width, self.epsilon)
        self.projection = built_dense(self, "projection", branch_width, width)
        self.dropout = keras.layers.Dropout(
            self.dropout_rate, dtype=self.dtype_policy, name="dropout"
        )
        if self.layer_scale:
            self.scale = self.add_weight(shape=(width,), initializer="ones", name="scale")

    def _add(self, tokens: Tensor, branch: Tensor, training: bool | None) -> Tensor:
        branch = self.dropout(branch, training=training)
        return tokens + (branch * self.scale if self.layer_scale else branch)


@keras.saving.register_keras_serializable(package="keras_janus")
class SelfAttention(_Residual):
    """Attention with its residual. Maps `(tokens, sizes)` to `(tokens, keys, importance)`.

    `keys` are averaged over heads. `importance` is the attention that each token gets from the
    class token, or from all tokens in a model without one. With `proportional`, a merged token
    draws attention as the `size` tokens it stands for would.

    `key_dim` is a head's width, by default its share of the token's. With `rotary_base`, queries
    and keys are rotated by the tokens' `positions`. `causal` hides later tokens, as in text.
    """

    def __init__(
        self,
        num_heads: int,
        class_token: bool = True,
        proportional: bool = True,
        *,
        key_dim: int | None = None,
        rotary_base: float | None = None,
        causal: bool = False,
        **kwargs: Any,
    ) -> None:
        # Half precision would round the positions.
        super().__init__(**{**kwargs, "autocast": False})
        self.key_dim = key_dim
        self.rotary_base = rotary_base
        self.causal = causal
        self.num_heads = num_heads
        self.class_token = class_token
        self.proportional = proportional

    def build(self, tokens_shape: tuple[int, ...]) -> None:
        width = tokens_shape[-1]
        self.head_dim = self.key_dim or width // self.num_heads
        self.qkv = built_dense(self, "qkv", width, 3 * self.num_heads * self.head_dim)
        self._build_residual(width, self.num_heads * self.head_dim)

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor,
        num_queries: int | None = None,
        training: bool | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """With `num_queries`, only that many leading tokens are computed and returned."""
        tokens, sizes = (ops.cast(x, self.compute_dtype) for x in (tokens, sizes))
        heads = reshape_tokens(self.qkv(self.norm(tokens)), 3 * self.num_heads, self.head_dim)
        query, key, value = ops.split(ops.transpose(heads, (0, 2, 1, 3)), 3, axis=1)
        if self.rotary_base:
            frequencies = rotary_frequencies(self.head_dim, self.rotary_base)
            angles = ops.expand_dims(ops.matmul(positions, frequencies), 1)
            query, key = _rotate(query, angles), _rotate(key, angles)
        if num_queries is not None:
            query, tokens = query[:, :, :num_queries], tokens[:, :num_queries]
        scores = ops.matmul(query * self.head_dim**-0.5, ops.transpose(key, (0, 1, 3, 2)))
        if self.proportional:
            scores += ops.expand_dims(ops.expand_dims(ops.log(sizes), 1), 1)
        if self.causal:
            scores += ops.cast(np.triu(np.full(scores.shape[2:], -np.inf), 1), scores.dtype)
        weights = ops.softmax(scores)
        mixed = ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3))
        mixed = reshape_tokens(mixed, self.num_heads * self.head_dim)
        tokens = self._add(tokens, self.projection(mixed), training)
        importance = ops.mean(weights[:, :, :1] if self.class_token else weights, axis=(1, 2))
        return tokens, ops.mean(key, axis=1), importance

    def compute_output_shape(self, tokens_shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        leading = tuple(tokens_shape[:2])
        return tuple(tokens_shape), (*leading, self.head_dim), leading


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = ops.split(heads, 2, axis=-1)
    cos, sin = (ops.cast(x, heads.dtype) for x in (ops.cos(angles), ops.sin(angles)))
    return heads * cos + ops.concatenate([-second, first], axis=-1) * sin


@keras.saving.register_keras_serializable(package="keras_janus")
class FeedForward(_Residual):
    """The block's MLP with its residual.

    A `gated` one expands to twice `mlp_dim`, and its activated first half multiplies the second.
    With `output_activation`, the activation also follows the projection.
    """

    def __init__(
        self,
        mlp_dim: int,
        activation: str = "gelu",
        *,
        gated: bool = False,
        output_activation: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.mlp_dim = mlp_dim
        self.activation = activation
        self.gated = gated
        self.output_activation = output_activation

    def build(self, input_shape: tuple[Any, ...]) -> None:
        units = 2 * self.mlp_dim if self.gated else self.mlp_dim
        self.expansion = built_dense(self, "expansion", input_shape[-1], units)
        self._build_residual(input_shape[-1], self.mlp_dim)

    def call(self, tokens: Tensor, training: bool | None = None) -> Tensor:
        activate, hidden = ACTIVATIONS[self.activation], self.expansion(self.norm(tokens))
        if self.gated:
            gate, hidden = ops.split(hidden, 2, axis=-1)
            branch = self.projection(activate(gate) * hidden)
        else:
            branch = self.projection(activate(hidden))
        return self._add(tokens, activate(branch) if self.output_activation else branch, training)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

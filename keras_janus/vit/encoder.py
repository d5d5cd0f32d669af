"""The two halves of an encoder block. Tokens are pruned between them."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_janus.core.grids import rotary_frequencies
from keras_janus.vit.shapes import Tensor, reshape_tokens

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

    def _dense(self, name: str, inputs: int, outputs: int) -> keras.layers.Dense:
        layer = keras.layers.Dense(outputs, dtype=self.dtype_policy, name=name)
        layer.build((None, None, inputs))
        return layer

    def _build_residual(self, width: int, branch_width: int) -> None:
        policy = self.dtype_policy
        self.norm = keras.layers.LayerNormalization(epsilon=self.epsilon, dtype=policy, name="norm")
        self.norm.build((None, None, width))
        self.projection = self._dense("projection", branch_width, width)
        self.dropout = keras.layers.Dropout(self.dropout_rate, dtype=policy, name="dropout")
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
        self.qkv = self._dense("qkv", width, 3 * self.num_heads * self.head_dim)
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
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"`activation` must be one of {sorted(ACTIVATIONS)}. "
                f"Received: activation={activation!r}"
            )
        self.mlp_dim = mlp_dim
        self.activation = activation
        self.gated = gated
        self.output_activation = output_activation

    def build(self, input_shape: tuple[Any, ...]) -> None:
        units = 2 * self.mlp_dim if self.gated else self.mlp_dim
        self.expansion = self._dense("expansion", input_shape[-1], units)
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

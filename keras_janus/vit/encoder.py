"""The two halves of an encoder block. Tokens are pruned between them."""

from typing import Any

import keras
from keras import ops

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
        branch = self.dropout(self.projection(branch), training=training)
        return tokens + (branch * self.scale if self.layer_scale else branch)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "epsilon": self.epsilon,
            "layer_scale": self.layer_scale,
            "dropout": self.dropout_rate,
        }


@keras.saving.register_keras_serializable(package="keras_janus")
class SelfAttention(_Residual):
    """Attention with its residual. Maps `(tokens, sizes)` to `(tokens, keys, importance)`.

    `keys` are averaged over heads. `importance` is the attention that each token gets from the
    class token, or from all tokens in a model without one. With `proportional`, a merged token
    draws attention as the `size` tokens it stands for would.
    """

    def __init__(
        self, num_heads: int, class_token: bool = True, proportional: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.class_token = class_token
        self.proportional = proportional

    def build(self, tokens_shape: tuple[int, ...]) -> None:
        self.head_dim = tokens_shape[-1] // self.num_heads
        self.qkv = self._dense("qkv", tokens_shape[-1], 3 * tokens_shape[-1])
        self._build_residual(tokens_shape[-1], tokens_shape[-1])

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor,
        num_queries: int | None = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """With `num_queries`, only that many leading tokens are computed and returned."""
        heads = reshape_tokens(self.qkv(self.norm(tokens)), 3 * self.num_heads, self.head_dim)
        query, key, value = ops.split(ops.transpose(heads, (0, 2, 1, 3)), 3, axis=1)
        if num_queries is not None:
            query, tokens = query[:, :, :num_queries], tokens[:, :num_queries]
        scores = ops.matmul(query * self.head_dim**-0.5, ops.transpose(key, (0, 1, 3, 2)))
        if self.proportional:
            scores += ops.expand_dims(ops.expand_dims(ops.log(sizes), 1), 1)
        weights = ops.softmax(scores)
        mixed = ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3))
        tokens = self._add(tokens, reshape_tokens(mixed, tokens.shape[-1]), training)
        importance = ops.mean(weights[:, :, :1] if self.class_token else weights, axis=(1, 2))
        return tokens, ops.mean(key, axis=1), importance

    def compute_output_shape(self, tokens_shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        leading = tuple(tokens_shape[:2])
        return tuple(tokens_shape), (*leading, tokens_shape[-1] // self.num_heads), leading

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "class_token": self.class_token,
            "proportional": self.proportional,
        }


@keras.saving.register_keras_serializable(package="keras_janus")
class FeedForward(_Residual):
    """The block's MLP with its residual."""

    def __init__(self, mlp_dim: int, activation: str = "gelu", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"`activation` must be one of {sorted(ACTIVATIONS)}. "
                f"Received: activation={activation!r}"
            )
        self.mlp_dim = mlp_dim
        self.activation = activation

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.expansion = self._dense("expansion", input_shape[-1], self.mlp_dim)
        self._build_residual(input_shape[-1], self.mlp_dim)

    def call(self, tokens: Tensor, training: bool | None = None) -> Tensor:
        hidden = ACTIVATIONS[self.activation](self.expansion(self.norm(tokens)))
        return self._add(tokens, hidden, training)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mlp_dim": self.mlp_dim, "activation": self.activation}

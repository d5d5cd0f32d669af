"""From tokens to logits."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_janus.models import layers
from keras_janus.models.layers import ACTIVATIONS, FeedForward, Tensor, reshape_tokens

PRE_LOGITS_ACTIVATIONS = {"tanh": ops.tanh, "linear": lambda x: x, **ACTIVATIONS}


class AttentionPooling(keras.layers.Layer):
    """A learned probe attends to `(tokens, sizes)`, and an MLP follows. It gives one token.

    The probe never changes, so it and the keys' projection are one dense layer, `scores`.
    """

    def __init__(
        self, num_heads: int, mlp_dim: int, activation: str, epsilon: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.mlp = FeedForward(
            mlp_dim, activation, epsilon=epsilon, dtype=self.dtype_policy, name="mlp"
        )

    def build(self, tokens_shape: tuple[Any, ...]) -> None:
        width = tokens_shape[-1]
        self.scores = layers.built_dense(self, "scores", width, self.num_heads)
        self.value = layers.built_dense(self, "value", width, width)
        self.projection = layers.built_dense(self, "projection", width, width)
        self.mlp.build((None, None, width))

    def call(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        width = tokens.shape[-1]
        scores = self.scores(tokens) + ops.expand_dims(ops.log(sizes), 2)
        weights = ops.transpose(ops.softmax(ops.transpose(scores, (0, 2, 1))), (0, 2, 1))
        values = reshape_tokens(self.value(tokens), self.num_heads, width // self.num_heads)
        mixed = ops.sum(ops.expand_dims(weights, 3) * values, axis=1)
        return self.mlp(self.projection(ops.reshape(mixed, (-1, 1, width))))


@keras.saving.register_keras_serializable(package="keras_janus")
class ClassifierHead(keras.layers.Layer):
    """Pools `(tokens, sizes)` and classifies; with no classes it returns the pooled features.

    The first `num_special` tokens are never pruned. `pooling` is one of:

    - "token": the class token.
    - "special": the special tokens, side by side.
    - "mean": the size-weighted mean of the patches.
    - "token_and_mean": the class token beside that mean.
    - "mean_of_all": the size-weighted mean of the special tokens and the patches.
    - "attention": `AttentionPooling` of the patches, made with `pool_arguments`.
    - "first_patch": the first patch, which counts as the last special token.
    - "flatten": all tokens, side by side.

    `head_norm` says what the layer norm acts on: the "tokens", the "pooled" result, or "none". By
    default that is "pooled" for "mean", and otherwise "tokens". `pre_logits_dim` gives the widths
    of dense layers before the classifier. `normalize` scales what it reads to length 1.
    """

    def __init__(
        self,
        num_classes: int | None,
        pooling: str = "token",
        num_special: int = 1,
        epsilon: float = 1e-6,
        head_norm: str | None = None,
        pre_logits_dim: int | Sequence[int] | None = None,
        *,
        pre_logits_activation: str = "tanh",
        normalize: bool = False,
        pool_arguments: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head_norm = head_norm or ("pooled" if pooling == "mean" else "tokens")
        widths = [pre_logits_dim] if isinstance(pre_logits_dim, int) else pre_logits_dim
        self.pre_logits_dims = tuple(widths or ())
        self.pre_logits_activation = pre_logits_activation
        self.normalize = normalize
        self.pool_arguments = pool_arguments
        self.num_classes = num_classes
        self.pooling = pooling
        self.num_special = num_special
        self.epsilon = epsilon

    def build(self, tokens_shape: tuple[int, ...]) -> None:
        policy, (_, count, width) = self.dtype_policy, tokens_shape
        if self.head_norm != "none":
            self.norm = layers.built_norm(self, width, self.epsilon)
        if self.pool_arguments:
            self.pool = AttentionPooling(
                **self.pool_arguments, epsilon=self.epsilon, dtype=policy, name="pool"
            )
            self.pool.build((None, None, width))
        parts = {"special": self.num_special, "token_and_mean": 2, "flatten": count}
        width = self.num_features = parts.get(self.pooling, 1) * width
        for name, units in zip(self._hidden_names(), self.pre_logits_dims, strict=True):
            setattr(self, name, layers.built_dense(self, name, width, units))
            width = units
        if self.num_classes:
            self.classifier = layers.built_dense(self, "classifier", width, self.num_classes)
        self.num_outputs = self.num_classes or width

    def hidden_layers(self) -> list[keras.layers.Dense]:
        """The dense layers between the pooling and the classifier."""
        return [getattr(self, name) for name in self._hidden_names()]

    def _hidden_names(self) -> list[str]:
        return [f"pre_logits_{i}" if i else "pre_logits" for i in range(len(self.pre_logits_dims))]

    def call(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        features = self.features(tokens, sizes)
        return self.classifier(features) if self.num_classes else features

    def features(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        """What the classifier reads."""
        special = self.num_special
        read = {"token": (0, 1), "special": (0, special), "first_patch": (special - 1, special)}
        if self.pooling in read:
            tokens = tokens[:, slice(*read[self.pooling])]
        pooled = self.norm(tokens) if self.head_norm == "tokens" else tokens
        if self.pooling == "token_and_mean":
            pooled = ops.concatenate([pooled[:, :1], self._mean(pooled, sizes)], axis=1)
        elif "mean" in self.pooling:
            pooled = self._mean(pooled, sizes)
        elif self.pooling == "attention":
            pooled = self.pool(pooled[:, special:], sizes[:, special:])
        if self.head_norm == "pooled":
            pooled = self.norm(pooled)
        features = ops.reshape(pooled, (-1, self.num_features))
        for layer in self.hidden_layers():
            features = PRE_LOGITS_ACTIVATIONS[self.pre_logits_activation](layer(features))
        if self.normalize:
            exact = ops.cast(features, "float32")
            exact *= ops.rsqrt(ops.sum(exact * exact, axis=-1, keepdims=True) + 1e-12)
            features = ops.cast(exact, features.dtype)
        return features

    def _mean(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        first = 0 if self.pooling == "mean_of_all" else self.num_special
        sizes = ops.expand_dims(sizes[:, first:], -1)
        shares = sizes / ops.sum(sizes, axis=1, keepdims=True)
        return ops.sum(tokens[:, first:] * shares, axis=1, keepdims=True)

    def compute_output_shape(self, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (tokens_shape[0], self.num_outputs)

"""From tokens to logits."""

from typing import Any

import keras
from keras import ops

from keras_janus.vit.shapes import Tensor

POOLINGS = ("token", "special", "mean", "token_and_mean", "mean_of_all")
NORMS = ("tokens", "pooled", "none")


@keras.saving.register_keras_serializable(package="keras_janus")
class ClassifierHead(keras.layers.Layer):
    """Pools `(tokens, sizes)` and classifies; with no classes it returns the pooled features.

    `pooling` is one of:

    - "token": the class token.
    - "special": the class and distillation tokens, side by side.
    - "mean": the size-weighted mean of the patches.
    - "token_and_mean": the class token beside that mean.
    - "mean_of_all": the size-weighted mean of the special tokens and the patches.

    `head_norm` says what the layer norm acts on: the "tokens", the "pooled" result, or "none". By
    default that is "pooled" for "mean", and otherwise "tokens". `pre_logits_dim` is the width of a
    tanh layer before the classifier.
    """

    def __init__(
        self,
        num_classes: int | None,
        pooling: str = "token",
        num_special: int = 1,
        epsilon: float = 1e-6,
        head_norm: str | None = None,
        pre_logits_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if pooling not in POOLINGS or (num_special == 0 and not pooling.startswith("mean")):
            raise ValueError(
                f"`pooling` must be one of {POOLINGS}, and a mean without a class token. "
                f"Received: pooling={pooling!r}"
            )
        if head_norm not in (None, *NORMS):
            raise ValueError(
                f"`head_norm` must be one of {NORMS}. Received: head_norm={head_norm!r}"
            )
        self.head_norm = head_norm or ("pooled" if pooling == "mean" else "tokens")
        self.pre_logits_dim = pre_logits_dim
        self.num_classes = num_classes
        self.pooling = pooling
        self.num_special = num_special
        self.epsilon = epsilon

    def build(self, tokens_shape: tuple[int, ...]) -> None:
        policy = self.dtype_policy
        if self.head_norm != "none":
            self.norm = keras.layers.LayerNormalization(
                epsilon=self.epsilon, dtype=policy, name="norm"
            )
            self.norm.build((None, None, tokens_shape[-1]))
        parts = {"special": self.num_special, "token_and_mean": 2}.get(self.pooling, 1)
        self.num_features = parts * tokens_shape[-1]
        if self.pre_logits_dim:
            self.pre_logits = keras.layers.Dense(
                self.pre_logits_dim, "tanh", dtype=policy, name="pre_logits"
            )
            self.pre_logits.build((None, self.num_features))
        if self.num_classes:
            self.classifier = keras.layers.Dense(self.num_classes, dtype=policy, name="classifier")
            self.classifier.build((None, self.pre_logits_dim or self.num_features))

    def call(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        if "mean" not in self.pooling:
            tokens = tokens[:, : self.num_special if self.pooling == "special" else 1]
        pooled = self.norm(tokens) if self.head_norm == "tokens" else tokens
        if self.pooling == "token_and_mean":
            pooled = ops.concatenate([pooled[:, :1], self._mean(pooled, sizes)], axis=1)
        elif "mean" in self.pooling:
            pooled = self._mean(pooled, sizes)
        if self.head_norm == "pooled":
            pooled = self.norm(pooled)
        features = ops.reshape(pooled, (-1, self.num_features))
        if self.pre_logits_dim:
            features = self.pre_logits(features)
        return self.classifier(features) if self.num_classes else features

    def _mean(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        first = 0 if self.pooling == "mean_of_all" else self.num_special
        sizes = ops.expand_dims(sizes[:, first:], -1)
        shares = sizes / ops.sum(sizes, axis=1, keepdims=True)
        return ops.sum(tokens[:, first:] * shares, axis=1, keepdims=True)

    def compute_output_shape(self, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (tokens_shape[0], self.num_classes or self.pre_logits_dim or self.num_features)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "pooling": self.pooling,
            "num_special": self.num_special,
            "epsilon": self.epsilon,
            "head_norm": self.head_norm,
            "pre_logits_dim": self.pre_logits_dim,
        }

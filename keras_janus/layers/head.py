"""From tokens to logits."""

from typing import Any

import keras
from keras import ops

from keras_janus.layers.shapes import Tensor

POOLINGS = ("token", "special", "mean", "token_and_mean")


@keras.saving.register_keras_serializable(package="keras_janus")
class ClassifierHead(keras.layers.Layer):
    """Pools `(tokens, sizes)` and classifies; with no classes it returns the pooled features.

    `pooling` is one of:

    - "token": the normalised class token.
    - "special": the normalised class and distillation tokens, side by side.
    - "mean": the size-weighted mean of the patches, normalised afterwards.
    - "token_and_mean": the normalised class token beside the mean of the normalised patches.
    """

    def __init__(
        self,
        num_classes: int | None,
        pooling: str = "token",
        num_special: int = 1,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if pooling not in POOLINGS or (num_special == 0 and pooling != "mean"):
            raise ValueError(
                f"`pooling` must be one of {POOLINGS}, and 'mean' without a class token. "
                f"Received: pooling={pooling!r}"
            )
        self.num_classes = num_classes
        self.pooling = pooling
        self.num_special = num_special
        self.epsilon = epsilon

    def build(self, tokens_shape: tuple[int, ...]) -> None:
        policy = self.dtype_policy
        self.norm = keras.layers.LayerNormalization(epsilon=self.epsilon, dtype=policy, name="norm")
        self.norm.build((None, None, tokens_shape[-1]))
        parts = {"special": self.num_special, "token_and_mean": 2}.get(self.pooling, 1)
        self.num_features = parts * tokens_shape[-1]
        if self.num_classes:
            self.classifier = keras.layers.Dense(self.num_classes, dtype=policy, name="classifier")
            self.classifier.build((None, self.num_features))

    def call(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        if self.pooling == "mean":
            pooled = self.norm(self._mean_patch(tokens, sizes))
        elif self.pooling == "token_and_mean":
            tokens = self.norm(tokens)
            pooled = ops.concatenate([tokens[:, :1], self._mean_patch(tokens, sizes)], axis=1)
        else:
            pooled = self.norm(tokens[:, : self.num_special if self.pooling == "special" else 1])
        features = ops.reshape(pooled, (-1, self.num_features))
        return self.classifier(features) if self.num_classes else features

    def _mean_patch(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        sizes = ops.expand_dims(sizes[:, self.num_special :], -1)
        shares = sizes / ops.sum(sizes, axis=1, keepdims=True)
        return ops.sum(tokens[:, self.num_special :] * shares, axis=1, keepdims=True)

    def compute_output_shape(self, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (tokens_shape[0], self.num_classes or self.num_features)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "pooling": self.pooling,
            "num_special": self.num_special,
            "epsilon": self.epsilon,
        }

"""From pixels to tokens."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_janus.vit.shapes import Tensor


@keras.saving.register_keras_serializable(package="keras_janus")
class PatchEmbedding(keras.layers.Layer):
    """Cuts images, or clips, into patches and returns `(tokens, sizes)`.

    Special tokens come first, then the patches in time, row and column order. A clip's patch is a
    tubelet of `tubelet_size` frames. Each of `stem_filters` puts a 3x3 convolution of stride 2
    before the projection, so that neighbouring patches overlap.
    """

    def __init__(
        self,
        patch_size: int,
        hidden_dim: int,
        num_special: int = 1,
        tubelet_size: int = 1,
        stem_filters: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size
        self.hidden_dim = hidden_dim
        self.num_special = num_special
        self.tubelet_size = tubelet_size
        self.stem_filters = tuple(stem_filters)
        self.stem = [self._stem_layer(i, filters) for i, filters in enumerate(stem_filters)]
        self.projection = keras.layers.Dense(hidden_dim, dtype=self.dtype_policy, name="projection")

    def _stem_layer(self, index: int, filters: int) -> keras.layers.Layer:
        from keras_janus.mec.layer import MECConv2D

        return MECConv2D(
            filters,
            3,
            strides=2,
            padding="same",
            activation="gelu",
            dtype=self.dtype_policy,
            name=f"stem_{index}",
        )

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape: tuple[Any, ...] = (None, *input_shape[-3:])
        for conv in self.stem:
            conv.build(shape)
            shape = conv.compute_output_shape(shape)
        side = self.patch_size >> len(self.stem)
        self.projection.build((None, None, self.tubelet_size * side * side * shape[-1]))
        noise = keras.initializers.TruncatedNormal
        count = self.compute_output_shape(input_shape)[1][1]
        self.positions = self.add_weight(
            shape=(count, self.hidden_dim), initializer=noise(stddev=0.02), name="positions"
        )
        if self.num_special:
            self.special_tokens = self.add_weight(
                shape=(self.num_special, self.hidden_dim),
                initializer=noise(stddev=0.02),
                name="special_tokens",
            )

    def call(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = ops.reshape(images, (-1, *images.shape[-3:]))
        for conv in self.stem:
            x = conv(x)
        side = self.patch_size >> len(self.stem)
        rows, columns, line = x.shape[1] // side, x.shape[2] // side, side * x.shape[3]
        x = ops.reshape(x, (-1, self.tubelet_size, rows, side, columns, line))
        x = ops.transpose(x, (0, 2, 4, 1, 3, 5))
        patches = self.positions.shape[0] - self.num_special
        tokens = self.projection(ops.reshape(x, (-1, patches, self.tubelet_size * side * line)))
        if self.num_special:
            special = ops.zeros_like(tokens[:, :1]) + self.special_tokens
            tokens = ops.concatenate([special, tokens], axis=1)
        return tokens + self.positions, ops.ones_like(tokens[:, :, 0], dtype="float32")

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        patches = math.prod(input_shape[1:-1]) // (self.tubelet_size * self.patch_size**2)
        count = patches + self.num_special
        return (input_shape[0], count, self.hidden_dim), (input_shape[0], count)

    def compute_output_spec(self, images: Tensor) -> tuple[Tensor, Tensor]:
        tokens, sizes = self.compute_output_shape(images.shape)
        return keras.KerasTensor(tokens, self.compute_dtype), keras.KerasTensor(sizes, "float32")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "patch_size": self.patch_size,
            "hidden_dim": self.hidden_dim,
            "num_special": self.num_special,
            "tubelet_size": self.tubelet_size,
            "stem_filters": list(self.stem_filters),
        }

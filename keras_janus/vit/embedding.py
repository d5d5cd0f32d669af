"""From pixels to tokens."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_janus.core.grids import bilinear, patch_centres
from keras_janus.vit.shapes import Tensor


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
        self.stem = [self._stem_layer(i, filters) for i, filters in enumerate(stem_filters)]
        self.projection = keras.layers.Dense(hidden_dim, dtype=self.dtype_policy, name="projection")

    def _stem_layer(self, index: int, filters: int) -> keras.layers.Layer:
        from keras_janus.mec.layer import MECConv2D

        return MECConv2D(
            filters,
            3,
            strides=2,
            padding="same",
            data_format="channels_last",
            activation="gelu",
            dtype=self.dtype_policy,
            name=f"stem_{index}",
        )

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
            self.norm = keras.layers.LayerNormalization(
                epsilon=self.norm_epsilon, dtype=self.dtype_policy, name="norm"
            )
            self.norm.build((None, None, self.hidden_dim))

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

"""Counting a Keras model's multiply-adds."""

import math

import keras
import numpy as np
from keras import layers

from keras_janus.vit.ecosystem.tracing import Call, trace

_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")


def count_multiply_adds(model: keras.Model) -> int:
    """Those of its convolutions, dense layers and attention, for one image."""
    image = np.zeros((1, *model.inputs[0].shape[1:]), np.float32)
    return sum(map(_work, trace(model, image)))


def kernel_size(layer: keras.Layer) -> int:
    """The number of weights by which a convolution or a dense layer multiplies."""
    kernels = (getattr(layer, name, None) for name in _KERNELS)
    return sum(math.prod(k.shape) for k in kernels if isinstance(k, keras.Variable))


def _work(call: Call) -> int:
    layer = call.layer
    # A transposed convolution applies its kernel at each place of the input, and not the output.
    places = call.input if isinstance(layer, layers.Conv2DTranspose) else call.output
    count = math.prod(places.shape[:-1])
    if isinstance(layer, layers.MultiHeadAttention):
        denses = layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense
        mixing = count * layer.num_heads * (layer.key_dim + (layer.value_dim or layer.key_dim))
        return count * (sum(map(kernel_size, denses)) + mixing)
    return count * kernel_size(layer)

"""Training the later layers of a network that runs whole.

Batch norms keep their statistics, which batches as small as a processor's would spoil.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_janus.vit.ecosystem.tracing import sublayers, trace
from keras_janus.vit.shapes import Tensor

# The first layers see edges and colours. They hold this share of the values that an image makes,
# and so of a step's time, but few of the weights.
_FROZEN_SHARE = 0.7
_BYTES_A_VALUE = 4


class Unfrozen:
    """Trains `model` itself. Called, it gives what `model` does at inference."""

    pace = 1.0

    def __init__(self, model: keras.Model) -> None:
        self._model, self._norms = model, _foldable(model)
        calls = trace(model, np.zeros((1, *model.input_shape[1:]), np.float32))
        made = np.cumsum([call.output.size for call in calls])
        early = zip(calls, made <= _FROZEN_SHARE * made[-1], strict=True)
        frozen = {id(w) for call, is_early in early if is_early for w in call.layer.weights}
        for layer, norm in self._norms.items():
            if isinstance(layer, layers.DepthwiseConv2D):  # Its gradient would take 40% of a step.
                frozen |= {id(layer.kernel), id(norm.gamma)}
        weights = model.trainable_weights
        self.variables = [w for w in weights if id(w) not in frozen] or weights
        self.image_bytes = _BYTES_A_VALUE * int(made[-1])
        for layer in sublayers(model):
            if isinstance(layer, layers.BatchNormalization):
                layer.trainable = False  # For its statistics. Its scale and shift are `variables`.

    def __call__(self, images: Tensor, training: bool = False) -> Tensor:
        # Keras has no public way to run a graph with other calls for some of its layers.
        return self._model._run_through_graph(images, lambda operation: operation, self._call)

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if operation in self._norms.values():
            return args[0]
        if operation in self._norms:
            return _folded(operation, self._norms[operation], args[0])
        return operation(*args, **kwargs)


def _foldable(model: keras.Model) -> dict[keras.Layer, layers.BatchNormalization]:
    """Each convolution whose output only a batch norm reads, and that norm."""
    found = {}
    for layer in model.layers:
        plain = type(layer) in (layers.Conv2D, layers.DepthwiseConv2D)
        if plain and _is_bare(layer) and len(layer._outbound_nodes) == 1:
            norm = layer._outbound_nodes[0].operation
            once = len(layer._inbound_nodes) == len(norm._inbound_nodes) == 1
            if once and type(norm) is layers.BatchNormalization and norm.axis in (-1, 3):
                found[layer] = norm
    return found


def _is_bare(layer: Any) -> bool:
    return layer.activation is keras.activations.linear and layer.data_format == "channels_last"


def _folded(layer: Any, norm: layers.BatchNormalization, x: Tensor) -> Tensor:
    """Scaling the kernel is far less work than scaling the output, forwards and backwards."""
    gain = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
    bias = ((layer.bias if layer.use_bias else 0) - norm.moving_mean) * gain
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    if isinstance(layer, layers.DepthwiseConv2D):
        kernel = layer.kernel * ops.reshape(gain, layer.kernel.shape[2:])
        x = ops.depthwise_conv(x, kernel, *options)
    else:
        x = ops.conv(x, layer.kernel * gain, *options)
    return tf.nn.bias_add(x, bias + (norm.beta if norm.center else 0))

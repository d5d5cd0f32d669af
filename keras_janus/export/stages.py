"""A ViT as the separate TFLite signatures that `EdgeEngine` calls.

The blocks are written out again here, over the layers' weights, for one image with any number of
tokens. Keras's own `Dense` and `LayerNormalization` bring shape arithmetic into such a graph, which
XNNPACK cannot run; in this form it takes every stage whole. Each export is checked against Keras.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_janus.vit.encoder import ACTIVATIONS, FeedForward, SelfAttention
from keras_janus.vit.model import ViT, parts_of

Outputs = dict[str, tf.Tensor]


def stage_signatures(model: ViT) -> dict[str, Any]:
    """Concrete functions named `embed`, `attend_1`, `mlp_1`, ... and `head`."""
    parts, geometry = parts_of(model), model.geometry
    images = tf.TensorSpec((1, *model.image_shape), name="images")
    tokens = tf.TensorSpec((None, model.hidden_dim), name="tokens")
    sizes = tf.TensorSpec((None,), name="sizes")

    def embed(images: tf.Tensor) -> Outputs:
        return {"tokens": tf.reshape(parts.embedding(images)[0], (-1, model.hidden_dim))}

    def head(tokens: tf.Tensor, sizes: tf.Tensor) -> Outputs:
        return {"logits": tf.reshape(parts.head(tokens[None], sizes[None]), (-1,))}

    stages = {"embed": _trace(embed, images), "head": _trace(head, tokens, sizes)}
    for block, (attention, mlp) in enumerate(zip(parts.attentions, parts.mlps, strict=True), 1):
        special_only = block == geometry.num_layers and not geometry.pools_patches
        attend = partial(_attend, attention, geometry.num_special if special_only else None)
        stages[f"attend_{block}"] = _trace(attend, tokens, sizes)
        stages[f"mlp_{block}"] = _trace(partial(_mlp, mlp), tokens)
    return stages


def _trace(function: Callable[..., Outputs], *specs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _attend(
    layer: SelfAttention, queries: int | None, tokens: tf.Tensor, sizes: tf.Tensor
) -> Outputs:
    width = tokens.shape[-1]

    def heads(x: tf.Tensor, part: int, gain: float = 1.0) -> tf.Tensor:
        # Three products are faster than a fused one, whose result has to be split by copying.
        x = _dense(layer.qkv, x, gain, slice(part * width, (part + 1) * width))
        return tf.transpose(tf.reshape(x, (-1, layer.num_heads, layer.head_dim)), (1, 0, 2))

    normed = _norm(layer.norm, tokens)
    asking = normed
    if queries is not None:
        asking, tokens = (tf.slice(x, (0, 0), (queries, width)) for x in (normed, tokens))
    query, key, value = heads(asking, 0, layer.head_dim**-0.5), heads(normed, 1), heads(normed, 2)
    scores = tf.matmul(query, key, transpose_b=True)
    weights = tf.nn.softmax(scores + tf.math.log(sizes) if layer.proportional else scores)
    mixed = tf.reshape(tf.transpose(tf.matmul(weights, value), (1, 0, 2)), (-1, width))
    outputs = {"tokens": tokens + _project(layer, mixed)}
    if queries is None:
        watchers = weights[:, :1] if layer.class_token else weights
        outputs |= {"keys": tf.reduce_mean(key, 0), "importance": tf.reduce_mean(watchers, (0, 1))}
    return outputs


def _mlp(layer: FeedForward, tokens: tf.Tensor) -> Outputs:
    hidden = ACTIVATIONS[layer.activation](_dense(layer.expansion, _norm(layer.norm, tokens)))
    return {"tokens": tokens + _project(layer, hidden)}


def _project(layer: SelfAttention | FeedForward, x: tf.Tensor) -> tf.Tensor:
    return _dense(layer.projection, x, _value(layer.scale) if layer.layer_scale else 1.0)


def _dense(
    layer: keras.layers.Dense, x: tf.Tensor, gain: Any = 1.0, units: slice = slice(None)
) -> tf.Tensor:
    # The converter folds this arithmetic. Folding it here would put the weights in the graph
    # itself, which is copied many times on its way there.
    kernel, bias = layer.kernel.value, _value(layer.bias)[units] * gain
    kernel = kernel if units == slice(None) else kernel[:, units]
    return tf.matmul(x, kernel if np.all(gain == 1) else kernel * gain) + bias


def _norm(layer: keras.layers.LayerNormalization, x: tf.Tensor) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    spread = tf.reduce_mean(centred * centred, -1, keepdims=True) + layer.epsilon
    # Gamma goes first so that the converter cannot fold it into the next weights: it shrinks the
    # outlier channels, and has to do so before the tokens are quantised.
    return centred * _value(layer.gamma) * tf.math.rsqrt(spread) + _value(layer.beta)


def _value(weight: keras.Variable) -> Any:
    with tf.init_scope():
        return keras.ops.convert_to_numpy(weight)

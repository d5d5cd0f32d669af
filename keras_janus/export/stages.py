"""A ViT's stages for one image, as both the TFLite and the ONNX writer take them.

The layers are written out again here, over their weights. Keras's own bring shape arithmetic into
a graph whose token count varies, which XNNPACK cannot run. Each export is checked against Keras.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_janus.export import graph
from keras_janus.export.graph import Function, Value
from keras_janus.vit.embedding import PatchEmbedding
from keras_janus.vit.encoder import FeedForward, SelfAttention
from keras_janus.vit.head import ClassifierHead
from keras_janus.vit.model import ViT, parts_of

_FLOORS = {"gelu": -0.171, "gelu_tanh": -0.171, "quick_gelu": -0.165, "relu": 0.0, "silu": -0.279}


def stage_functions(model: ViT, embeddings: Mapping[str, ViT]) -> dict[str, Function]:
    """`attend_1`, `mlp_1`, ... and `head` of `model`, and each of `embeddings` under its name."""
    parts, geometry, stages = parts_of(model), model.geometry, {}
    for name, source in embeddings.items():
        images = graph.argument(1, *source.image_shape)
        outputs = {"tokens": embed(parts_of(source).embedding, images)}
        stages[name] = Function({"images": images}, outputs)
    tokens, sizes = graph.argument(-1, model.hidden_dim), graph.argument(-1)
    both = {"tokens": tokens, "sizes": sizes}
    for block, (attention, layer) in enumerate(zip(parts.attentions, parts.mlps, strict=True), 1):
        queries = geometry.num_special if geometry.special_only(block) else None
        stages[f"attend_{block}"] = Function(both, attend(attention, tokens, sizes, queries))
        stages[f"mlp_{block}"] = Function({"tokens": tokens}, {"tokens": mlp(layer, tokens)})
    return stages | {"head": Function(both, {"logits": head(parts.head, tokens, sizes)})}


def embed(layer: PatchEmbedding, images: Value) -> Value:
    """The tokens of one normalised image or clip."""
    x = images.reshape(-1, *images.shape[-3:])
    for conv in layer.stem:
        x = graph.convolution(x, _array(conv.kernel), _array(conv.bias), 2).apply("gelu")
    frames, height, width, channels = x.shape
    side, special = layer.patch_size >> len(layer.stem), layer.num_special
    # Transposes of rank 4 that move whole lines are many times faster than one of rank 6.
    x = x.reshape(frames * height // side, side, width // side, side * channels)
    x = x.transpose(0, 2, 1, 3)
    if layer.tubelet_size > 1:
        x = x.reshape(-1, layer.tubelet_size, height * width // side**2, side * side * channels)
        x = x.transpose(0, 2, 1, 3)
    positions = _array(layer.positions)
    patches = _dense(layer.projection, x.reshape(len(positions) - special, -1))
    patches += positions[special:]
    if not special:
        return patches
    leading = graph.constant(_array(layer.special_tokens) + positions[:special])
    return graph.concatenate([leading, patches])


def attend(
    layer: SelfAttention, tokens: Value, sizes: Value | None, queries: int | None = None
) -> dict[str, Value]:
    """`tokens`, `keys` and `importance`; with `queries`, only that many leading `tokens`.

    `sizes` may be None where all are 1.
    """
    width, shift = tokens.shape[-1], _array(layer.norm.beta)

    def heads(x: Value, part: int, gain: float = 1.0) -> Value:
        # Three products are faster than a fused one, whose result has to be split by copying.
        x = _dense(layer.qkv, x, gain, slice(part * width, (part + 1) * width), shift)
        return x.reshape(-1, layer.num_heads, layer.head_dim).transpose(1, 0, 2)

    asking = normed = _norm(layer.norm, tokens)
    if queries is not None:
        asking, tokens = normed.slice(0, queries), tokens.slice(0, queries)
    query, key, value = heads(asking, 0, layer.head_dim**-0.5), heads(normed, 1), heads(normed, 2)
    scores = graph.matmul(query, key, transposed=True)
    if layer.proportional and sizes is not None:
        scores += sizes.apply("log")
    weights = scores.apply("softmax")
    mixed = graph.matmul(weights, value).transpose(1, 0, 2).reshape(-1, width)
    outputs = {"tokens": tokens + _project(layer, mixed)}
    if queries is None:
        watchers = weights.slice(0, 1, axis=1) if layer.class_token else weights
        outputs["keys"] = key.reduce("mean", 0).reshape(-1, layer.head_dim)
        outputs["importance"] = watchers.reduce("mean", 0, 1).reshape(-1)
    return outputs


def mlp(layer: FeedForward, tokens: Value) -> Value:
    hidden = _dense(layer.expansion, _norm(layer.norm, tokens), shift=_array(layer.norm.beta))
    return tokens + _project(layer, _activate(layer.activation, hidden), _FLOORS[layer.activation])


def head(layer: ClassifierHead, tokens: Value, sizes: Value) -> Value:
    """The logits, as a vector."""

    def normed(x: Value, where: str) -> Value:
        return _norm(layer.norm, x) + _array(layer.norm.beta) if layer.head_norm == where else x

    if "mean" not in layer.pooling:
        tokens = tokens.slice(0, layer.num_special if layer.pooling == "special" else 1)
    pooled = tokens = normed(tokens, "tokens")
    if "mean" in layer.pooling:
        first = 0 if layer.pooling == "mean_of_all" else layer.num_special
        shares = sizes.slice(first).reshape(-1, 1)
        pooled = (tokens.slice(first) * (shares / shares.reduce("sum", 0))).reduce("sum", 0)
    if layer.pooling == "token_and_mean":
        pooled = graph.concatenate([tokens.slice(0, 1), pooled])
    features = normed(pooled, "pooled").reshape(1, -1)
    if layer.pre_logits_dim:
        features = _dense(layer.pre_logits, features).apply("tanh")
    return (_dense(layer.classifier, features) if layer.num_classes else features).reshape(-1)


def _activate(name: str, x: Value) -> Value:
    if name in ("quick_gelu", "silu"):
        return x * (x * 1.702 if name == "quick_gelu" else x).apply("sigmoid")
    return x.apply(name)


def _project(layer: SelfAttention | FeedForward, x: Value, floor: float | None = None) -> Value:
    return _dense(
        layer.projection, x, _array(layer.scale) if layer.layer_scale else 1.0, floor=floor
    )


def _dense(
    layer: keras.layers.Dense,
    x: Value,
    gain: Any = 1.0,
    units: slice = slice(None),
    shift: np.ndarray | None = None,
    floor: float | None = None,
) -> Value:
    """`layer(x + shift)[:, units] * gain`, with all three folded into the weights."""
    kernel, bias = _array(layer.kernel)[:, units], _array(layer.bias)[units]
    bias = bias if shift is None else bias + shift @ kernel
    return graph.dense(x, kernel * gain, bias * gain, floor)


def _norm(layer: keras.layers.LayerNormalization, x: Value) -> Value:
    # Gamma is not folded into the next weights: it shrinks the outlier channels, and has to do so
    # before the tokens are quantised.
    return graph.layer_norm(x, _array(layer.gamma), layer.epsilon)


def _array(weight: keras.Variable) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(weight), np.float32)

"""A ViT's stages for one image, as each runtime's writer takes them, and storing their file.

The layers are written out again here, over their weights. Keras's own bring shape arithmetic into
a graph whose token count varies, which XNNPACK cannot run. Each export is checked against Keras.
"""

import importlib
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_janus.bundle.manifest import StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.core.geometry import Activations
from keras_janus.core.grids import bilinear, patch_centres, rotary_frequencies
from keras_janus.core.schedule import Schedule
from keras_janus.export import checks, graph
from keras_janus.export.graph import Function, Value
from keras_janus.models.head import AttentionPooling, ClassifierHead
from keras_janus.models.layers import FeedForward, PatchEmbedding, SelfAttention
from keras_janus.models.variants import prune
from keras_janus.models.vit import ViT, parts_of
from keras_janus.runtime.engine import Engine, NamedStages, embedding_stage
from keras_janus.runtime.registry import RUNTIMES, check_name, loadable, weights_role

logger = logging.getLogger("keras_janus")

_FLOORS = {"gelu": -0.171, "gelu_tanh": -0.171, "quick_gelu": -0.165, "relu": 0.0, "silu": -0.279}


def check_runtime(runtime: str) -> str:
    """Raises unless this installation can write and check that runtime's file."""
    check_name(runtime)
    try:
        RUNTIMES[runtime].release()
        importlib.import_module(f"keras_janus.export.{runtime}_writer")
    except ImportError as error:
        raise ImportError(
            f"Exporting for {runtime} needs keras-janus with its `{runtime}` extra: {error}"
        ) from error
    return runtime


def store_stages(
    writer: Writer, runtime: str, role: str, models: Mapping[str | None, ViT], quantize: str | None
) -> dict[str, StoredFile]:
    """Stores `models`, which share their blocks and head, by name. Gives the files by role."""
    chosen, first = RUNTIMES[runtime], next(iter(models.values()))
    functions = stage_functions(first, {embedding_stage(k): x for k, x in models.items()})
    serialize = importlib.import_module(f"keras_janus.export.{runtime}_writer").serialize
    limit = checks.ONNX_INT8_LIMIT if (runtime, quantize) == ("onnx", "int8") else None
    apart: dict[str, StoredFile] = {}

    def store_weights(data: bytes) -> str:
        apart.update(writer.store_bytes(weights_role(role), ".bin", data))
        return apart[weights_role(role)].name

    def write(path: Path) -> None:
        logger.info("Writing the %s file, and checking it against Keras", runtime)
        path.write_bytes(serialize(functions, quantize, *[store_weights] * chosen.weights_apart))
        with loadable([path, *(writer.folder / file.name for file in apart.values())]) as opened:
            stages = NamedStages(chosen.open_file(opened[0], 1, ()), first.geometry.num_special)
        engine = Engine(runtime, {name: (stages, x.geometry) for name, x in models.items()})
        for name, model in models.items():
            whole = prune(model, alpha=0)
            run = partial(_logits, engine, whole.schedule, name)
            checks.verify(run, whole, checks.probe_images(model.image_shape), quantize, limit)

    return {role: writer.store(role, chosen.suffix, write), **apart}


def _logits(engine: Engine, schedule: Schedule, name: str | None, images: np.ndarray) -> np.ndarray:
    return engine.run(Activations(0, images[0]), schedule, network=name).values[None]


def stage_functions(model: ViT, embeddings: Mapping[str, ViT]) -> dict[str, Function]:
    """`attend_1`, `mlp_1`, ... and `head` of `model`, and each of `embeddings` under its name."""
    parts, geometry, stages = parts_of(model), model.geometry, {}
    for name, source in embeddings.items():
        images, layer = graph.argument(1, *source.image_shape), parts_of(source).embedding
        outputs = {"tokens": embed(layer, images)}
        if layer.rotary:
            outputs["positions"] = graph.constant(first_positions(layer).ravel()).reshape(-1, 2)
        stages[name] = Function({"images": images}, outputs)
    count = geometry.num_tokens if model.pooling == "flatten" else -1
    tokens, sizes = graph.argument(count, model.hidden_dim), graph.argument(count)
    both = {"tokens": tokens, "sizes": sizes}
    placed = {"positions": graph.argument(count, 2)} if geometry.rotary else {}
    for block, (attention, layer) in enumerate(zip(parts.attentions, parts.mlps, strict=True), 1):
        queries = geometry.num_special if geometry.special_only(block) else None
        outputs = attend(attention, tokens, sizes, queries, **placed)
        stages[f"attend_{block}"] = Function(both | placed, outputs)
        stages[f"mlp_{block}"] = Function({"tokens": tokens}, {"tokens": mlp(layer, tokens)})
    return stages | {"head": Function(both, head(parts.head, tokens, sizes))}


def embed(layer: PatchEmbedding, images: Value) -> Value:
    """The tokens of one normalised image or clip."""
    x = images.reshape(-1, *images.shape[-3:])
    for side in layer.resize_to or ():  # Each pass resizes the first axis and makes it second.
        frames, old, other, channels = x.shape
        lines = x.transpose(0, 2, 3, 1).reshape(1, -1, old)
        x = graph.matmul(lines, graph.constant(bilinear(old, side)[None]))
        x = x.reshape(frames, other, channels, side).transpose(0, 1, 3, 2)
    for axis, count in enumerate(layer.grid, 1):
        if x.shape[axis] != count * layer.patch_size:
            x = x.slice(0, count * layer.patch_size, axis)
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
    tokens = _dense(layer.projection, x.reshape(layer.num_patches, -1))
    leading = _array(layer.special_tokens) if special else None
    if not layer.rotary:
        table = _array(layer.positions)
        tokens += table[special:]
        leading = None if leading is None else leading + table[:special]
    if leading is not None:
        tokens = graph.concatenate([graph.constant(leading), tokens])
    return tokens if layer.norm_epsilon is None else _whole_norm(layer.norm, tokens)


def first_positions(layer: PatchEmbedding) -> np.ndarray:
    """Where the tokens of a model with rotary positions are before any has merged."""
    return patch_centres(layer.grid, layer.num_special)


def attend(
    layer: SelfAttention,
    tokens: Value,
    sizes: Value | None,
    queries: int | None = None,
    positions: Value | None = None,
) -> dict[str, Value]:
    """`tokens`, `keys` and `importance`; with `queries`, only that many leading `tokens`.

    `sizes` may be None where all are 1. Only a layer with rotary positions takes `positions`.
    """
    width, shift = layer.num_heads * layer.head_dim, _array(layer.norm.beta)

    def heads(x: Value, part: int, gain: float = 1.0) -> Value:
        # Three products are faster than a fused one, whose result has to be split by copying.
        x = _dense(layer.qkv, x, gain, slice(part * width, (part + 1) * width), shift)
        return x.reshape(-1, layer.num_heads, layer.head_dim).transpose(1, 0, 2)

    asking = normed = _norm(layer.norm, tokens)
    if queries is not None:
        asking, tokens = normed.slice(0, queries), tokens.slice(0, queries)
    query, key, value = heads(asking, 0, layer.head_dim**-0.5), heads(normed, 1), heads(normed, 2)
    if positions is not None:
        query, key = _rotate(layer, positions, query, key, queries)
    scores = graph.matmul(query, key, transposed=True)
    if layer.proportional and sizes is not None:
        scores += sizes.apply("log")
    weights = scores.apply("softmax")
    mixed = graph.matmul(weights, value).transpose(1, 0, 2).reshape(-1, width)
    outputs = {"tokens": tokens + _dense(layer.projection, mixed, _scale(layer))}
    if queries is None:
        watchers = weights.slice(0, 1, axis=1) if layer.class_token else weights
        outputs["keys"] = key.reduce("mean", 0).reshape(-1, layer.head_dim)
        outputs["importance"] = watchers.reduce("mean", 0, 1).reshape(-1)
    return outputs


def mlp(layer: FeedForward, tokens: Value) -> Value:
    normed, shift, width = _norm(layer.norm, tokens), _array(layer.norm.beta), layer.mlp_dim
    hidden = _dense(layer.expansion, normed, units=slice(width), shift=shift)
    hidden = _activate(layer.activation, hidden)
    floor = None if layer.gated else _FLOORS[layer.activation]
    if layer.gated:
        hidden *= _dense(layer.expansion, normed, units=slice(width, None), shift=shift)
    if not layer.output_activation:
        return tokens + _dense(layer.projection, hidden, _scale(layer), floor=floor)
    branch = _activate(layer.activation, _dense(layer.projection, hidden, floor=floor))
    return tokens + branch * _scale(layer)


def head(layer: ClassifierHead, tokens: Value, sizes: Value) -> dict[str, Value]:
    """The `logits` and, if a classifier reads them, the `features`, as vectors."""

    def normed(x: Value, where: str) -> Value:
        return _whole_norm(layer.norm, x) if layer.head_norm == where else x

    special = layer.num_special
    read = {"token": (0, 1), "special": (0, special), "first_patch": (special - 1, special)}
    if layer.pooling in read:
        tokens = tokens.slice(*read[layer.pooling])
    pooled = tokens = normed(tokens, "tokens")
    if "mean" in layer.pooling:
        first = 0 if layer.pooling == "mean_of_all" else special
        shares = sizes.slice(first).reshape(-1, 1)
        pooled = (tokens.slice(first) * (shares / shares.reduce("sum", 0))).reduce("sum", 0)
    if layer.pooling == "token_and_mean":
        pooled = graph.concatenate([tokens.slice(0, 1), pooled])
    if layer.pooling == "attention":
        pooled = _probe(layer.pool, tokens.slice(special), sizes.slice(special))
    features = normed(pooled, "pooled").reshape(1, -1)
    for hidden in layer.hidden_layers():
        features = _activate(layer.pre_logits_activation, _dense(hidden, features))
    if layer.normalize:
        features *= ((features * features).reduce("sum", 1) + 1e-12).apply("rsqrt")
    if not layer.num_classes:
        return {"logits": features.reshape(-1)}
    logits = _dense(layer.classifier, features)
    return {"logits": logits.reshape(-1), "features": features.reshape(-1)}


def _probe(layer: AttentionPooling, tokens: Value, sizes: Value) -> Value:
    heads, width = layer.num_heads, tokens.shape[-1]
    scores = _dense(layer.scores, tokens).transpose(1, 0) + sizes.apply("log")
    values = _dense(layer.value, tokens).reshape(-1, heads, width // heads).transpose(1, 0, 2)
    mixed = graph.matmul(scores.apply("softmax").reshape(heads, 1, -1), values)
    return mlp(layer.mlp, _dense(layer.projection, mixed.reshape(1, width)))


def _rotate(
    layer: SelfAttention, positions: Value, query: Value, key: Value, queries: int | None
) -> tuple[Value, Value]:
    assert layer.rotary_base
    half = layer.head_dim // 2
    rows, columns = rotary_frequencies(layer.head_dim, layer.rotary_base)
    angles = positions.slice(0, 1, axis=1) * rows + positions.slice(1, 2, axis=1) * columns
    cos, sin = angles.apply("cos"), angles.apply("sin") * np.repeat([-1, 1], half)

    def turned(x: Value, cos: Value, sin: Value) -> Value:
        swapped = graph.concatenate([x.slice(half, axis=2), x.slice(0, half, axis=2)], 2)
        return x * cos + swapped * sin

    asking = (cos, sin) if queries is None else (cos.slice(0, queries), sin.slice(0, queries))
    return turned(query, *asking), turned(key, cos, sin)


def _activate(name: str, x: Value) -> Value:
    if name in ("quick_gelu", "silu"):
        return x * (x * 1.702 if name == "quick_gelu" else x).apply("sigmoid")
    return x if name == "linear" else x.apply(name)


def _scale(layer: SelfAttention | FeedForward) -> Any:
    return _array(layer.scale) if layer.layer_scale else 1.0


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


def _whole_norm(layer: keras.layers.LayerNormalization, x: Value) -> Value:
    return _norm(layer, x) + _array(layer.beta)


def _array(weight: keras.Variable) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(weight), np.float32)

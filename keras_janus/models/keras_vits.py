"""Finding a ViT's weights in another Keras model. KerasHub and KerasCV are never imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_janus.models.copying import input_shapes
from keras_janus.models.head import PRE_LOGITS_ACTIVATIONS
from keras_janus.models.layers import ACTIVATIONS
from keras_janus.models.tracing import Call, Layer, named, sublayers, to_numpy, trace


class Block(NamedTuple):
    """An encoder block, as the stock Keras layers that every source builds it from."""

    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp_input: Layer
    mlp_output: Layer


class Stage(NamedTuple):
    """What the embedding or half a block made of an input, and the layers that did it."""

    input: np.ndarray
    output: np.ndarray
    suspects: str


@dataclass(frozen=True)
class SourceViT:
    """The layers that hold a model's weights, and the `ViT` arguments that they do not show.

    The model computes `gain * images + offset` before its `projection`. `poolings` are the ones
    it may use; its outputs decide. Where there are `stages`, a copy is checked against each, so
    that an error can name the layer.
    """

    arguments: dict[str, Any]
    projection: Layer
    class_token: keras.Variable | np.ndarray | None
    positions: keras.Variable | np.ndarray
    blocks: list[Block]
    final_norm: Layer | None
    dense_layers: list[Layer]
    poolings: tuple[str, ...]
    gain: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    stages: Sequence[Stage] = ()
    head_suspects: str = ""


def probe_images(shape: tuple[int, ...], gain: Any, offset: Any) -> np.ndarray:
    """Two inputs that are noise from -1 to 1 once the model has scaled them."""
    noise = np.random.default_rng(0).uniform(-1, 1, (2, *shape))
    return ((noise - offset) / gain).astype(np.float32)


def _is_a(value: object, package: str, name: str) -> bool:
    """`isinstance`, for a class of a package that may not be installed."""
    return any(
        cls.__name__ == name and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def unsupported(rule: str, **received: Any) -> ValueError:
    """The error for a model that breaks `rule`."""
    values = ", ".join(f"{key}={value!r}" for key, value in received.items())
    return ValueError(f"Cannot convert this model to a keras_janus.ViT: {rule}. Received: {values}")


def read(model: keras.Model) -> SourceViT:
    """Raises `ValueError`, with the layer in the way, for a model that is no plain ViT."""
    inside = sublayers(model) if isinstance(model, keras.Model) else []
    attends = any(isinstance(layer, layers.MultiHeadAttention) for layer in inside)
    if not attends or _is_a(model, "keras_hub", "Backbone"):
        kept = [named(layer) for layer in getattr(model, "layers", ()) if layer.weights]
        weighted = f" of {', '.join(kept[:8])}" if kept else ""
        raise ValueError(
            "`model` must be a keras_janus.ViT, a KerasHub `ViTImageClassifier`, or built from "
            "KerasCV's `TransformerEncoder` or Keras's `MultiHeadAttention`. "
            f"Received: {type(model).__name__}{weighted}"
        )
    if _is_a(model, "keras_hub", "ViTImageClassifier"):
        return _read_hub(model)
    found, names = _read_stock(model), ("PatchingAndEmbedding", "TransformerEncoder")
    own = [next((x for x in inside if _is_a(x, "keras_cv", n)), None) for n in names]
    return found if None in own else _with_keras_cv(found, *own)


_NORM = layers.LayerNormalization
_BLOCK = (_NORM, layers.MultiHeadAttention, _NORM, layers.Dense, layers.Dense)
_KNOWN = (*_BLOCK, layers.Conv2D)
# An error leaves these out of the layers that it names.
_HARMLESS = (layers.Dropout, layers.Add, layers.Embedding, keras.Model)
_SCALING_GAIN = 0.1  # A model that scales its input down this far takes pixels from 0 to 255.


def _read_stock(model: keras.Model) -> SourceViT:
    """Reads a ViT written from Keras's own layers, as on keras.io or in KerasCV.

    The layers with weights are found by running the model. What lies between them (cutting patches,
    positions, a class token, activations, pooling) is read from the values, since people write it
    in many ways.
    """
    shape = _input_shape(model)
    plain = np.stack([np.zeros(shape, np.float32), np.full(shape, 255, np.float32)])
    projection = _split(trace(model, plain))[0]
    black, white = projection.input.reshape(2, -1)[:, : shape[-1]]
    gain = (white - black) / 255
    if not gain.all():
        raise unsupported("each channel must reach the patches", layer=named(projection.layer))

    images = probe_images(shape, gain, black)
    calls = trace(model, images)
    projection, blocks, norm, dense = _split(calls)
    tokens, patches = blocks[0][0].input, _as_tokens(projection.output)
    special = tokens.shape[1] - patches.shape[1]
    if tokens.ndim != 3 or special < 0 or tokens.shape[2] != patches.shape[2]:
        suspects = _suspects(calls, projection, blocks[0][0])
        raise unsupported("each projected patch must become one token", layer=suspects)
    added = (tokens - np.pad(patches, ((0, 0), (special, 0), (0, 0)))).mean(axis=0)
    special_tokens, added[:special] = added[:special].copy(), 0

    on_tokens = norm is not None and norm.input.ndim == 3
    marks = [call for block in blocks for call in (block[0], block[2])]
    marks += [norm] if norm and on_tokens else []
    stages = [Stage(images, tokens, _suspects(calls, None, marks[0]))]
    stages += [Stage(a.input, b.input, _suspects(calls, a, b)) for a, b in pairwise(marks)]
    flattens = bool(dense) and dense[0].input.shape[1:] == (tokens[0].size,)
    first = "token" if special else "first_patch"
    is_raw = np.abs(gain).max() <= _SCALING_GAIN
    raw = {"scale": 1.0, "mean": [0.0] * len(gain), "std": [1.0] * len(gain)}
    return SourceViT(
        arguments={
            "image_shape": shape,
            **_patching(calls, projection, shape),
            "num_registers": max(special - 1, 0),
            "activation": _activation(blocks[0][3], blocks[0][4], ACTIVATIONS),
            "mlp_output_activation": blocks[0][4].layer.activation is not keras.activations.linear,
            "head_norm": "tokens" if on_tokens else "pooled" if norm else "none",
            "pre_logits_activation": _head_activation(dense),
            "preprocessing": raw if is_raw else "unknown",
        },
        projection=projection.layer,
        class_token=special_tokens if special else None,
        positions=added,
        blocks=[Block(*(call.layer for call in block)) for block in blocks],
        final_norm=norm.layer if norm else None,
        dense_layers=[call.layer for call in dense],
        poolings=("flatten",) if flattens else ("mean", first, "mean_of_all"),
        gain=gain,
        offset=black,
        stages=stages,
        head_suspects=_suspects(calls, marks[-1], None),
    )


def _input_shape(model: keras.Model) -> tuple[int, ...]:
    shapes = input_shapes(model)
    shape = shapes[0] if len(shapes) == 1 else None
    if not shape or len(shape) != 4 or None in shape[1:] or shape[-1] not in (1, 3):
        raise unsupported(
            "it must be built, with one input of a fixed (height, width, 1 or 3 channels)",
            input_shapes=shapes,
        )
    return shape[1:]


def _split(calls: list[Call]) -> tuple[Call, list[list[Call]], Call | None, list[Call]]:
    """The calls of the patches' projection, of each block, of the last norm, and of the head."""
    rest = [call for call in calls if isinstance(call.layer, _KNOWN)]

    def take(*kinds: type) -> Call:
        if not rest or not isinstance(rest[0].layer, kinds):
            raise unsupported(
                "a Dense or Conv2D must project the patches, each block must be "
                "LayerNormalization, MultiHeadAttention, LayerNormalization and two Dense, and the "
                f"head at most one LayerNormalization, then Dense layers; {kinds[0].__name__} is "
                "due here",
                layer=named((rest[0] if rest else calls[-1]).layer),
            )
        return rest.pop(0)

    projection = take(layers.Dense, layers.Conv2D)
    if rest and isinstance(rest[0].layer, layers.Dense | layers.Conv2D):
        both = f"{named(projection.layer)}, {named(rest[0].layer)}"
        raise unsupported("one layer alone must project the patches", layers=both)
    blocks = [[take(kind) for kind in _BLOCK]]
    while any(isinstance(call.layer, layers.MultiHeadAttention) for call in rest):
        blocks.append([take(kind) for kind in _BLOCK])
    norm = take(_NORM) if rest and isinstance(rest[0].layer, _NORM) else None
    dense = [take(layers.Dense) for _ in range(len(rest))]
    if spread := next((call for call in dense if call.input.ndim != 2), None):
        raise unsupported(
            "the head's Dense layers must follow the pooling", layer=named(spread.layer)
        )
    return projection, blocks, norm, dense


def _patching(calls: list[Call], projection: Call, shape: tuple[int, ...]) -> dict[str, Any]:
    layer, size = projection.layer, shape[:2]
    for call in calls[: calls.index(projection)]:
        if call.output.ndim == 4 and call.output.shape[-1] == shape[-1]:
            size = call.output.shape[1:3]
    patch = math.isqrt(math.prod(layer.kernel.shape[:-1]) // shape[-1])
    count = (size[0] // patch) * (size[1] // patch) if patch else 0
    whole = patch * patch * shape[-1] == math.prod(layer.kernel.shape[:-1])
    if not whole or count != _as_tokens(projection.output).shape[1]:
        rule = f"it must project square patches that tile its {size[0]}x{size[1]} image"
        raise unsupported(rule, layer=named(layer))
    return {
        "patch_size": patch,
        "resize_to": None if size == shape[:2] else size,
        "crop_to_patches": any(side % patch for side in size),
    }


def _activation(before: Call, after: Call, choices: dict[str, Any]) -> str:
    """The choice that leads from one dense layer's product to the next one's input."""
    layer = before.layer
    bias = to_numpy(layer.bias) if layer.use_bias else 0
    product = before.input @ to_numpy(layer.kernel) + bias
    if product.shape != after.input.shape:
        raise unsupported("it must read the Dense layer before it", layer=named(after.layer))
    return min(choices, key=lambda n: np.linalg.norm(to_numpy(choices[n](product)) - after.input))


def _head_activation(dense: list[Call]) -> str:
    if len(dense) < 2:
        return "tanh"
    if (name := dense[0].layer.activation.__name__) not in PRE_LOGITS_ACTIVATIONS:
        rule = f"the head's hidden layers must use one of {tuple(PRE_LOGITS_ACTIVATIONS)}"
        raise unsupported(rule, layer=named(dense[0].layer), activation=name)
    return _activation(dense[0], dense[1], PRE_LOGITS_ACTIVATIONS)


def _suspects(calls: list[Call], start: Call | None, stop: Call | None) -> str:
    """The layers from `start` to before `stop` that a copy may fail on, unknown ones first."""
    span = calls[calls.index(start) if start else 0 : calls.index(stop) if stop else None]
    found = [call.layer for call in span if not isinstance(call.layer, _HARMLESS)]
    unknown = [layer for layer in found if not isinstance(layer, _KNOWN)]
    return ", ".join(map(named, unknown + [layer for layer in found if layer not in unknown]))


def _as_tokens(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1, x.shape[-1])


# KerasCV computes `keras.activations.gelu` by its tanh approximation.
_CV_ACTIVATIONS = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu"}


def _with_keras_cv(found: SourceViT, embedding: Layer, encoder: Layer) -> SourceViT:
    """KerasCV's layers hold stock ones, and state exactly what their values only suggest."""
    activation = getattr(encoder.activation, "__name__", encoder.activation)
    if activation not in _CV_ACTIVATIONS:
        rule = f"the encoders' activation must be one of {list(_CV_ACTIVATIONS)}"
        raise unsupported(rule, activation=activation)
    stated = {"activation": _CV_ACTIVATIONS[activation], "dropout_rate": encoder.mlp_dropout}
    arguments = found.arguments | stated
    table = embedding.position_embedding.embeddings
    return replace(found, arguments=arguments, class_token=embedding.class_token, positions=table)


_FILTERS = {"lanczos3": "lanczos", "lanczos5": "lanczos", "area": "box"}


def _read_hub(model: keras.Model) -> SourceViT:
    """Reads KerasHub's `ViTImageClassifier`."""
    backbone = model.backbone
    if backbone.data_format != "channels_last":
        raise unsupported("channels must come last", data_format=backbone.data_format)
    if model.pooling != "gap" and not (model.pooling == "token" and backbone.use_class_token):
        raise unsupported(
            "`pooling` must be 'gap', or 'token' with a class token",
            pooling=model.pooling,
            use_class_token=backbone.use_class_token,
        )
    embedding = backbone.get_layer("vit_patching_and_embedding")
    encoder = backbone.get_layer("vit_encoder")
    shape, sides = tuple(backbone.image_shape), tuple(embedding.patch_embedding.kernel_size)
    if sides[0] != sides[1]:
        raise unsupported("patches must be square", patch_size=sides)
    pre_logits = [model.intermediate_layer] if model.intermediate_dim else []
    return SourceViT(
        arguments={
            "image_shape": shape,
            "patch_size": sides[0],
            "dropout_rate": backbone.dropout_rate,
            "preprocessing": _hub_preprocessing(model, shape),
        },
        projection=embedding.patch_embedding,
        class_token=embedding.class_token if backbone.use_class_token else None,
        positions=embedding.position_embedding.embeddings,
        blocks=[
            Block(b.layer_norm_1, b.mha, b.layer_norm_2, b.mlp.dense_1, b.mlp.dense_2)
            for b in encoder.encoder_layers
        ],
        final_norm=encoder.layer_norm,
        dense_layers=[*pre_logits, model.output_dense],
        poolings=("token" if model.pooling == "token" else "mean_of_all",),
    )


def _hub_preprocessing(model: keras.Model, shape: tuple[int, ...]) -> dict[str, Any] | str:
    if (converter := getattr(model.preprocessor, "image_converter", None)) is None:
        return "unknown"
    if converter.pad_to_aspect_ratio:
        raise unsupported("its image converter must crop or stretch", pad_to_aspect_ratio=True)
    gain = np.broadcast_to(1.0 if converter.scale is None else converter.scale, shape[-1])
    offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, shape[-1])
    return {
        "resize": min(shape[:2]) if converter.crop_to_aspect_ratio else None,
        "interpolation": _FILTERS.get(converter.interpolation, converter.interpolation),
        "mean": (-offset / (255 * gain)).tolist(),
        "std": (1 / (255 * gain)).tolist(),
    }

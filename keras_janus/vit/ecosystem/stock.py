"""The reader for a ViT written from Keras's own layers, as in the example on keras.io.

The layers with weights are found by running the model. What lies between them (cutting patches,
positions, a class token, activations, pooling) is read from the values, since people write it in
many ways.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_janus.vit.ecosystem.reading import (
    Block,
    Reading,
    Stage,
    is_a,
    named,
    probe_images,
    raw_pixels,
    to_numpy,
    unsupported,
)
from keras_janus.vit.ecosystem.tracing import Call, sublayers, trace
from keras_janus.vit.encoder import ACTIVATIONS
from keras_janus.vit.head import PRE_LOGITS_ACTIVATIONS

_NORM = layers.LayerNormalization
_BLOCK = (_NORM, layers.MultiHeadAttention, _NORM, layers.Dense, layers.Dense)
_KNOWN = (*_BLOCK, layers.Conv2D)
# An error leaves these out of the layers that it names.
_HARMLESS = (layers.Dropout, layers.Add, layers.Embedding, keras.Model)


def recognises(model: keras.Model) -> bool:
    attends = any(isinstance(layer, layers.MultiHeadAttention) for layer in sublayers(model))
    return attends and not is_a(model, "keras_hub", "Backbone")


def read(model: keras.Model) -> Reading:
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
    return Reading(
        arguments={
            "image_shape": shape,
            **_patching(calls, projection, shape),
            "num_registers": max(special - 1, 0),
            "activation": _activation(blocks[0][3], blocks[0][4], ACTIVATIONS),
            "mlp_output_activation": blocks[0][4].layer.activation is not keras.activations.linear,
            "head_norm": "tokens" if on_tokens else "pooled" if norm else "none",
            "pre_logits_activation": (
                _activation(dense[0], dense[1], PRE_LOGITS_ACTIVATIONS) if dense[1:] else "tanh"
            ),
        },
        projection=projection.layer,
        class_token=special_tokens if special else None,
        positions=added,
        blocks=[Block(*(call.layer for call in block)) for block in blocks],
        final_norm=norm.layer if norm else None,
        dense_layers=[call.layer for call in dense],
        poolings=("flatten",) if flattens else ("mean", first, "mean_of_all"),
        preprocessing=raw_pixels(gain),
        gain=gain,
        offset=black,
        stages=stages,
        head_suspects=_suspects(calls, marks[-1], None),
    )


def _input_shape(model: keras.Model) -> tuple[int, ...]:
    inputs = getattr(model, "inputs", None)
    built = (model.get_build_config() or {}).get("input_shape")
    shapes = [tuple(x.shape) for x in inputs] if inputs else [built and tuple(built)]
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
    for call in calls[: _index(calls, projection)]:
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
    product = before.input @ to_numpy(layer.kernel) + (
        to_numpy(layer.bias) if layer.use_bias else 0
    )
    if product.shape != after.input.shape:
        raise unsupported("it must read the Dense layer before it", layer=named(after.layer))
    return min(choices, key=lambda n: np.linalg.norm(to_numpy(choices[n](product)) - after.input))


def _suspects(calls: list[Call], start: Call | None, stop: Call | None) -> str:
    """The layers from `start` to before `stop` that a copy may fail on, unknown ones first."""
    span = calls[_index(calls, start) if start else 0 : _index(calls, stop) if stop else None]
    found = [call.layer for call in span if not isinstance(call.layer, _HARMLESS)]
    unknown = [layer for layer in found if not isinstance(layer, _KNOWN)]
    return ", ".join(map(named, unknown + [layer for layer in found if layer not in unknown]))


def _index(calls: Sequence[Call], call: Call) -> int:
    return next(index for index, other in enumerate(calls) if other is call)


def _as_tokens(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1, x.shape[-1])

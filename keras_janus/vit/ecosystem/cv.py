"""The reader for models built from KerasCV's `PatchingAndEmbedding` and `TransformerEncoder`."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_janus.vit.ecosystem.reading import (
    Block,
    Layer,
    Reading,
    is_a,
    named,
    raw_pixels,
    to_numpy,
    unsupported,
)

# KerasCV computes `keras.activations.gelu` by its tanh approximation.
_ACTIVATIONS = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu"}


def recognises(model: keras.Model) -> bool:
    return any(_is_embedding(layer) for layer in _layers(model))


def read(model: keras.Model) -> Reading:
    layers = list(_layers(model))
    start = next(i for i, layer in enumerate(layers) if _is_embedding(layer))
    embedding = layers[start]
    if not embedding.built:
        raise unsupported("it must be built, so call it once first", built=False)
    shape = _input_shape(embedding)[1:]
    declared = tuple(model.inputs[0].shape[1:]) if getattr(model, "inputs", None) else shape
    if declared != shape:
        raise unsupported(f"its input must have the shape that it embeds, {shape}", shape=declared)

    rest = [layer for layer in layers[start + 1 :] if layer.weights]
    encoders = _take(rest, lambda layer: is_a(layer, "keras_cv", "TransformerEncoder"))
    norms = _take(rest, lambda layer: isinstance(layer, keras.layers.LayerNormalization), 1)
    dense_layers = _take(rest, lambda layer: isinstance(layer, keras.layers.Dense), 2)
    if rest or not encoders:
        raise unsupported(
            "`PatchingAndEmbedding` must be followed by `TransformerEncoder`s, at most one "
            "`LayerNormalization`, and at most two `Dense` layers",
            layers=[named(layer) for layer in rest],
        )
    activation = getattr(encoders[0].activation, "__name__", encoders[0].activation)
    if activation not in _ACTIVATIONS:
        rule = f"the encoders' activation must be one of {list(_ACTIVATIONS)}"
        raise unsupported(rule, activation=activation)
    gain, offset = _rescaling(layers[:start], shape)
    head_norm = "tokens" if norms and len(_input_shape(norms[0])) == 3 else "pooled"
    return Reading(
        arguments={
            "image_shape": shape,
            "activation": _ACTIVATIONS[activation],
            "dropout_rate": encoders[0].mlp_dropout,
            "head_norm": head_norm if norms else "none",
        },
        projection=embedding.projection,
        class_token=embedding.class_token,
        positions=embedding.position_embedding.embeddings,
        blocks=[Block(e.layer_norm1, e.attn, e.layer_norm2, e.dense1, e.dense2) for e in encoders],
        final_norm=norms[0] if norms else None,
        dense_layers=dense_layers,
        poolings=("token", "mean", "mean_of_all"),
        preprocessing=raw_pixels(gain),
        gain=gain,
        offset=offset,
    )


def _is_embedding(layer: Layer) -> bool:
    return is_a(layer, "keras_cv", "PatchingAndEmbedding")


def _layers(model: keras.Model) -> Iterator[Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers(layer)
        elif not isinstance(layer, keras.layers.InputLayer):
            yield layer


def _input_shape(layer: Layer) -> tuple[int, ...]:
    return tuple(layer.get_build_config()["input_shape"])


def _take(layers: list[Layer], wanted: Any, most: int | None = None) -> list[Layer]:
    """Removes and returns the leading layers that are `wanted`."""
    taken: list[Layer] = []
    while layers and len(taken) != most and wanted(layers[0]):
        taken.append(layers.pop(0))
    return taken


def _rescaling(layers: list[Layer], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The gain and offset of each channel that `layers` apply, from a black and a white image."""
    x = np.stack([np.zeros(shape, np.float32), np.full(shape, 255, np.float32)])
    for layer in layers:
        if layer.trainable_weights:
            rule = "only rescaling may come before `PatchingAndEmbedding`"
            raise unsupported(rule, layer=named(layer))
        x = layer(x, training=False)
    black, white = to_numpy(x)[:, 0, 0]
    return (white - black) / 255, black

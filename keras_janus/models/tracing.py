"""Watching a Keras model run, to learn what its layers do however they are nested."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np

Layer: TypeAlias = keras.layers.Layer


@dataclass(frozen=True, eq=False)
class Call:
    """A layer with its first input and its first output."""

    layer: Layer
    input: np.ndarray
    output: np.ndarray


def all_layers(model: Layer) -> list[Layer]:
    """The model and every layer in it, once each."""
    return list(model._flatten_layers())


def sublayers(model: Layer) -> list[Layer]:
    """The layers inside `model`, where `MultiHeadAttention` counts as one."""
    inside = all_layers(model)[1:]
    attentions = (x for x in inside if isinstance(x, keras.layers.MultiHeadAttention))
    hidden = {id(part) for attention in attentions for part in all_layers(attention)[1:]}
    return [layer for layer in inside if id(layer) not in hidden]


def trace(model: keras.Model, images: np.ndarray) -> list[Call]:
    """The calls that `model` makes for `images`, in the order in which they end."""
    calls: list[Call] = []

    def watched(layer: Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def record(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            ends = (
                filter(keras.ops.is_tensor, keras.tree.flatten(x))
                for x in ([args, kwargs.get("query")], outputs)
            )
            first, last = (next(tensors, None) for tensors in ends)
            if first is not None and last is not None:
                calls.append(Call(layer, to_numpy(first), to_numpy(last)))
            return outputs

        return record

    layers = [layer for layer in sublayers(model) if "call" not in vars(layer)]
    try:
        for layer in layers:
            vars(layer)["call"] = watched(layer, layer.call)
        model(images, training=False)
    finally:
        for layer in layers:
            vars(layer).pop("call", None)
    return calls


def to_numpy(x: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.cast(x, "float32"))


def relative_error(got: Any, expected: Any) -> float:
    """The difference's norm as a share of `expected`'s; infinite where they cannot be compared."""
    if got is None or tuple(got.shape) != tuple(expected.shape):
        return np.inf
    ours, theirs = to_numpy(got), to_numpy(expected)
    error = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-12)
    return float(error) if np.isfinite(error) else np.inf


def named(layer: Layer) -> str:
    return f"{layer.name} ({type(layer).__name__})"

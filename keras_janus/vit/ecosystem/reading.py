"""What a reader finds in another library's ViT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np

Layer: TypeAlias = keras.layers.Layer


@dataclass(frozen=True)
class Block:
    """An encoder block, as the stock Keras layers that every source builds it from."""

    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp_input: Layer
    mlp_output: Layer


@dataclass(frozen=True)
class Stage:
    """What the embedding or half a block made of an input, and the layers that did it."""

    input: np.ndarray
    output: np.ndarray
    suspects: str


@dataclass(frozen=True)
class Reading:
    """The layers that hold a model's weights, and the `ViT` arguments that they do not show.

    The model computes `gain * images + offset` before its `projection`. `poolings` are the ones
    it may use; its outputs decide. `preprocessing` is None if the model does not tell. Where
    there are `stages`, a copy is checked against each, so that an error can name the layer.
    """

    arguments: dict[str, Any]
    projection: Layer
    class_token: keras.Variable | np.ndarray | None
    positions: keras.Variable | np.ndarray
    blocks: list[Block]
    final_norm: Layer | None
    dense_layers: list[Layer]
    poolings: tuple[str, ...]
    preprocessing: dict[str, Any] | None
    gain: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    stages: Sequence[Stage] = ()
    head_suspects: str = ""


def probe_images(shape: tuple[int, ...], gain: Any, offset: Any) -> np.ndarray:
    """Two inputs that are noise from -1 to 1 once the model has scaled them."""
    noise = np.random.default_rng(0).uniform(-1, 1, (2, *shape))
    return ((noise - offset) / gain).astype(np.float32)


def raw_pixels(gain: np.ndarray) -> dict[str, Any] | None:
    """The preprocessing of a model that scales its input far down: none, from 0 to 255."""
    if np.abs(gain).max() > 0.1:
        return None
    return {"scale": 1.0, "mean": [0.0] * len(gain), "std": [1.0] * len(gain)}


def to_numpy(x: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.cast(x, "float32"))


def named(layer: Layer) -> str:
    return f"{layer.name} ({type(layer).__name__})"


def is_a(value: object, package: str, name: str) -> bool:
    """`isinstance`, for a class of a package that may not be installed."""
    return any(
        cls.__name__ == name and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def unsupported(rule: str, **received: Any) -> ValueError:
    """The error for a model that breaks `rule`."""
    values = ", ".join(f"{key}={value!r}" for key, value in received.items())
    return ValueError(f"Cannot convert this model to a keras_janus.ViT: {rule}. Received: {values}")

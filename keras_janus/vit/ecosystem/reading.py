"""What a reader finds in another library's ViT."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np

Layer: TypeAlias = keras.layers.Layer


@dataclass(frozen=True)
class Block:
    """An encoder block, as the stock Keras layers that both libraries build it from."""

    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp_input: Layer
    mlp_output: Layer


@dataclass(frozen=True)
class Reading:
    """The layers that hold a model's weights, and the `ViT` arguments that they do not show.

    The model computes `gain * images + offset` before its `projection`. `poolings` are the ones
    it may use; its outputs decide. `preprocessing` is None if the model does not tell.
    """

    arguments: dict[str, Any]
    projection: Layer
    class_token: keras.Variable | None
    positions: keras.Variable
    blocks: list[Block]
    final_norm: Layer | None
    dense_layers: list[Layer]
    poolings: tuple[str, ...]
    preprocessing: dict[str, Any] | None
    gain: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0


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

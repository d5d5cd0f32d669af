"""Vision transformers for small hardware.

Public names load on first use, so importing this package loads neither Keras nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

__version__ = "0.1.0"

if TYPE_CHECKING:
    from keras_janus.core.schedule import Schedule as Schedule
    from keras_janus.edge.client import Client as Client
    from keras_janus.export.bundles import export_bundle as export_bundle
    from keras_janus.export.tflite import export_tflite as export_tflite
    from keras_janus.mec.conversion import convert_to_mec as convert_to_mec
    from keras_janus.mec.layer import MECConv2D as MECConv2D
    from keras_janus.optimizers.accumulation import AccumAdam as AccumAdam
    from keras_janus.optimizers.accumulation import AccumAdamW as AccumAdamW
    from keras_janus.optimizers.accumulation import (
        extend_with_gradient_accumulation as extend_with_gradient_accumulation,
    )
    from keras_janus.optimizers.flush import FlushAccumulation as FlushAccumulation
    from keras_janus.vit.model import ViT as ViT
    from keras_janus.vit.splitting import prune as prune
    from keras_janus.vit.splitting import split as split
    from keras_janus.vit.token_pruning import TokenPruning as TokenPruning

_HOMES = {
    "AccumAdam": "optimizers.accumulation",
    "AccumAdamW": "optimizers.accumulation",
    "Client": "edge.client",
    "FlushAccumulation": "optimizers.flush",
    "MECConv2D": "mec.layer",
    "Schedule": "core.schedule",
    "TokenPruning": "vit.token_pruning",
    "ViT": "vit.model",
    "convert_to_mec": "mec.conversion",
    "export_bundle": "export.bundles",
    "export_tflite": "export.tflite",
    "extend_with_gradient_accumulation": "optimizers.accumulation",
    "prune": "vit.splitting",
    "split": "vit.splitting",
}
__all__ = list(_HOMES)

# The modules whose import registers a class that a `.keras` file may name.
_SERIALIZABLE: tuple[str, ...] = (
    "optimizers.accumulation",
    "vit.model",
    "mec.layer",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])


def _register_with_keras(_keras: object) -> None:
    for module in _SERIALIZABLE:
        importlib.import_module(f"{__name__}.{module}")


# Runs now if Keras is already loaded, and otherwise as soon as it is.
wrapt.register_post_import_hook(_register_with_keras, "keras")

"""Vision transformers for small hardware.

Public names load on first use, so importing this package loads neither Keras nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

__version__ = "0.1.0"

_HOMES = {
    "Schedule": "planning.schedule",
    "export_bundle": "export.bundles",
    "export_tflite": "export.tflite",
    "TokenPruning": "layers.token_pruning",
    "ViT": "models.vit",
    "prune": "models.splitting",
    "split": "models.splitting",
    "AccumAdam": "optimizers.accumulation",
    "AccumAdamW": "optimizers.accumulation",
    "FlushAccumulation": "optimizers.flush",
    "extend_with_gradient_accumulation": "optimizers.accumulation",
    "MECConv2D": "layers.mec_conv",
    "convert_to_mec": "models.mec_conversion",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    pass

# The modules whose import registers a class that a `.keras` file may name.
_SERIALIZABLE: tuple[str, ...] = (
    "optimizers.accumulation",
    "models.vit",
    "layers.mec_conv",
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

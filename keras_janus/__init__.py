"""Vision models for small hardware.

Public names load on first use, so importing this package loads neither Keras nor TensorFlow.
"""

import importlib
import sys

import lazy_loader
import wrapt

__version__ = "0.4.0"

# The public names are listed in `__init__.pyi`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A ViT that was pickled by version 0.3 names the module that it was in.
sys.modules[f"{__name__}.vit"] = sys.modules[f"{__name__}.vit.model"] = sys.modules[__name__]

# The modules whose import registers a class that a `.keras` file may name.
_SERIALIZABLE: tuple[str, ...] = (
    "optimizers.accumulation",
    "models.vit",
    "mec.layer",
)


def _register_with_keras(_keras: object) -> None:
    for module in _SERIALIZABLE:
        importlib.import_module(f"{__name__}.{module}")


# Runs now if Keras is already loaded, and otherwise as soon as it is.
wrapt.register_post_import_hook(_register_with_keras, "keras")

"""Which runtime a layer is being traced for. Tiles are sized and joined differently for each."""

import traceback
from typing import Literal

import keras

Runtime = Literal["eager", "tensorflow", "xla", "tflite", "portable"]
"""A portable graph runs anywhere, and holds a second copy of the output to join its tiles."""


def current() -> Runtime:
    if keras.backend.backend() != "tensorflow":
        return "xla"
    import tensorflow as tf

    if tf.executing_eagerly():
        return "eager"
    if _is_called_from("tensorflow.lite.", "keras.src.export.litert"):
        return "tflite"
    return "xla" if tf.__internal__.get_enclosing_xla_context() else "tensorflow"


def is_saving() -> bool:
    """Whether the graph goes into a SavedModel, and from there to a runtime that is not known."""
    return _is_called_from("tensorflow.python.saved_model.save", "keras.src.export.saved_model")


def _is_called_from(*modules: str) -> bool:
    """Exporters set no flag while they trace, so they are known by the call stack."""
    names = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(modules) for name in names)

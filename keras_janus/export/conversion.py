"""TensorFlow functions to TFLite bytes."""

import contextlib
import io
import tempfile
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# A FlatBuffer addresses 2 GiB. Quantised models pass through a float32 file, so it binds them too.
MAX_BYTES = 2**31 - 2**24
# The error of an output's norm past which an export counts as broken, not merely rounded.
TOLERANCES = {None: 1e-3, "int8": 0.25}


def check_exportable(model: keras.Model, quantize: str | None) -> None:
    """Raises for what would otherwise fail minutes into a conversion."""
    if quantize not in TOLERANCES:
        raise ValueError(f"`quantize` must be None or 'int8'. Received: quantize={quantize!r}")
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "Exporting needs Keras's TensorFlow back end: save the model, and export it with "
            f"KERAS_BACKEND=tensorflow. Received: {keras.backend.backend()}"
        )
    size = 4 * model.count_params()
    if size > MAX_BYTES:
        raise ValueError(
            "A TFLite file holds at most 2 GiB, and quantising starts from a float32 one. "
            f"Received: {size / 2**30:.2f} GiB of float32 weights in {model.name!r}"
        )


def convert(signatures: Mapping[str, Any], model: keras.Model) -> bytes:
    """Freezes concrete functions over `model`'s weights into one file of builtin ops."""
    holder = tf.Module()
    holder.state = [variable.value for variable in model.variables]
    with tempfile.TemporaryDirectory() as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(holder, folder, signatures=dict(signatures), options=options)
        except (tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError) as error:
            raise OSError(
                f"The converter has no room for its copy of the weights in {tempfile.gettempdir()}."
                f" Free {4 * model.count_params() / 1e6:,.1f} MB there, or set TMPDIR."
            ) from error
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        return converter.convert()


def to_int8(content: bytes) -> bytes:
    """Stores dense weights as int8, by channel. XNNPACK quantises each token as it runs."""
    from ai_edge_quantizer import qtyping, quantizer

    tool = quantizer.Quantizer(content)
    tool.add_dynamic_config(".*", qtyping.TFLOperationName.FULLY_CONNECTED, num_bits=8)
    with contextlib.redirect_stderr(io.StringIO()):  # One of its progress bars has no switch.
        result = tool.quantize(enable_progress_bar=False, enable_progress_report=False)
    return bytes(result.quantized_model)


def probe_images(shape: tuple[int, ...], count: int) -> np.ndarray:
    """Seeded inputs on which to compare an exported file with Keras."""
    return np.random.default_rng(0).uniform(-1, 1, (count, *shape)).astype(np.float32)


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The difference's norm as a share of `expected`'s; infinite where they cannot be compared."""
    if got.shape != expected.shape:
        return np.inf
    error = np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-6)
    return float(error) if np.isfinite(error) else np.inf


def require_agreement(error: float, quantize: str | None) -> None:
    if error > TOLERANCES[quantize]:
        raise ValueError(
            f"The {quantize or 'float32'} TFLite model disagrees with Keras, so it was not saved. "
            f"Its relative error is {error:.3g}, and the limit {TOLERANCES[quantize]}."
        )

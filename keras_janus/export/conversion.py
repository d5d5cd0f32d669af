"""TensorFlow functions to TFLite bytes."""

import contextlib
import io
import tempfile
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from keras_janus.export.litert_writer import PER_CHANNEL_VERSION


def require_tensorflow() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "Exporting needs Keras's TensorFlow back end: save the model, and export it with "
            f"KERAS_BACKEND=tensorflow. Received: {keras.backend.backend()}"
        )


def convert(signatures: Mapping[str, Any], model: keras.Model) -> bytes:
    """Freezes concrete functions over `model`'s weights into one file of builtin ops."""
    require_tensorflow()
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
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(result.quantized_model))
    for code in model.operatorCodes:  # The quantizer leaves the float model's versions.
        if code.builtinCode == schema.BuiltinOperator.FULLY_CONNECTED:
            code.version = max(code.version, PER_CHANNEL_VERSION)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))

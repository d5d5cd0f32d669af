"""Any Keras model as a TFLite file, through TensorFlow's converter, and smaller weights for it."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from keras_janus.export import checks
from keras_janus.export.litert_writer import PER_CHANNEL_VERSION, Subgraph, pack
from keras_janus.models.classifier import Classifier

# The operators whose weights become int8, each with the fewest inputs and outputs that it needs.
# An int8 layer first quantises its input. In a narrow layer of a convolutional network that takes
# longer than it saves, and such layers lose the most to rounding.
WIDE_LAYERS = {"CONV_2D": 64, "FULLY_CONNECTED": 64}
DENSE_LAYERS = {"FULLY_CONNECTED": 1}
# The first version of each operator that scales int8 weights by channel under float inputs.
_INT8_VERSIONS = {"CONV_2D": 5, "FULLY_CONNECTED": PER_CHANNEL_VERSION}
_FLOAT16_LAYERS = {"CONV_2D": 1, "DEPTHWISE_CONV_2D": 1, "FULLY_CONNECTED": 1}
_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}

Forward = Callable[[tf.Tensor], Mapping[str, tf.Tensor]]


def serialize_whole(classifier: Classifier, precision: str | None) -> bytes:
    """A file whose signature "whole" maps one image's normalised `pixels` to `logits` and, if the
    model has a `head`, `features`. It has been checked against Keras.

    `precision` is None for float32, or "int8" for int8 weights in the wide layers.
    """
    checks.check_exportable(classifier.model, precision)
    model, shape = with_outputs(classifier, ("logits", "features")), classifier.image_shape
    probes = classifier.preprocessing.normalize(checks.probe_pixels(shape).astype(np.uint8))
    return convert_whole(partial(model, training=False), model, probes, precision, "whole")


def with_outputs(classifier: Classifier, names: Collection[str]) -> keras.Model:
    """Its model for these of `logits` and `features`, without the layers that they do not need."""
    outputs = {"logits": classifier.model.outputs[0]}
    if classifier.head is not None:
        outputs["features"] = classifier.head.input
    named = {name: x for name, x in outputs.items() if name in names}
    return keras.Model(classifier.model.inputs[0], named, name=classifier.model.name)


def convert_whole(
    forward: Forward, model: keras.Model, probes: np.ndarray, quantize: str | None, signature: str
) -> bytes:
    """As `convert`, for a network without tokens, on one image. It is checked on `probes`."""
    spec = tf.TensorSpec((1, *probes.shape[1:]), name="pixels")
    content = convert(forward, model, spec, signature)
    verify_whole(content, forward, probes, None)
    if quantize:
        content = with_rounded_weights(content, quantize, WIDE_LAYERS)
        verify_whole(content, forward, probes, quantize)
    return content


def verify_whole(
    content: bytes, forward: Forward, probes: np.ndarray, quantize: str | None
) -> None:
    limit = checks.LOOSE_LIMIT if quantize == "int8" else None  # The tight one is for ViTs.
    checks.verify(partial(run_file, content), forward, probes, quantize, limit)


def convert(forward: Forward, model: keras.Model, spec: tf.TensorSpec, signature: str) -> bytes:
    """Freezes `forward`, a function over `model`'s weights, into a file of builtin operators.

    The converter folds batch norms and fuses activations.
    """
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "Exporting needs Keras's TensorFlow back end: save the model, and export it with "
            f"KERAS_BACKEND=tensorflow. Received: {keras.backend.backend()}"
        )
    function = tf.function(forward, autograph=False).get_concrete_function(spec)
    holder = tf.Module()
    holder.state = [variable.value for variable in model.variables]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with tempfile.TemporaryDirectory() as folder, quiet():
        try:
            tf.saved_model.save(holder, folder, signatures={signature: function}, options=options)
        except (tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError) as error:
            raise OSError(
                f"The converter has no room for its copy of the weights in {tempfile.gettempdir()}."
                f" Free {4 * model.count_params() / 1e6:,.1f} MB there, or set TMPDIR."
            ) from error
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, [signature])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            return converter.convert()
        except Exception as error:  # The converter's own error has no public class.
            raise ValueError(
                f"Each operation of {model.name!r} must be one that LiteRT has built in. "
                f"Received: {str(error).strip()[:300]}"
            ) from error


def with_rounded_weights(content: bytes, quantize: str, int8_layers: Mapping[str, int]) -> bytes:
    """Stores all kernels as "float16", or those of `int8_layers` as "int8".

    XNNPACK then quantises the inputs of those layers.
    """
    model, is_int8 = read_model(content), quantize == "int8"
    graph, layers = model.subgraphs[0], int8_layers if is_int8 else _FLOAT16_LAYERS
    former, graph.operators = graph.operators, []
    for operator in former:
        code = model.operatorCodes[operator.opcodeIndex]
        if (name := operator_name(code)) in layers:
            source, kernel = (graph.tensors[index] for index in operator.inputs[:2])
            stored = model.buffers[kernel.buffer].data
            grouped = is_int8 and name == "CONV_2D" and kernel.shape[-1] != source.shape[-1]
            wide = min(kernel.shape[0], np.prod(kernel.shape[1:])) >= layers[name]
            unrounded = stored is not None and kernel.type == schema.TensorType.FLOAT32
            if unrounded and wide and not grouped:  # A shared kernel comes twice.
                values = stored.view(np.float32).reshape(kernel.shape)
                Subgraph(model, graph, None).store(operator.inputs[1], values, quantize)
            if kernel.type == schema.TensorType.INT8:
                code.version = max(code.version, _INT8_VERSIONS[name])
                if name == "FULLY_CONNECTED":
                    operator.builtinOptions.asymmetricQuantizeInputs = True
        graph.operators.append(operator)
    return pack(model)


def read_model(content: bytes) -> schema.ModelT:
    return schema.ModelT.InitFromPackedBuf(content, 0)


def operator_name(code: schema.OperatorCodeT) -> str:
    return _NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]


def run_file(content: bytes, images: np.ndarray) -> dict[str, np.ndarray]:
    """The outputs of a file with one signature and one input for a batch, an image at a time."""
    with quiet():
        run = Interpreter(model_content=content).get_signature_runner()
        (name,) = run.get_input_details()
        results = [run(**{name: image[None].astype(np.float32)}) for image in images]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The converter and LiteRT write to standard error from C++, whatever the log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nothing:
            os.dup2(nothing.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)

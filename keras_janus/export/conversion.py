"""Any Keras model as a TFLite file, through TensorFlow's converter, and smaller weights for it."""

import contextlib
import copy
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from keras_janus.export import checks
from keras_janus.export.graph import int8_columns
from keras_janus.export.litert_writer import FLOAT16_VERSION, PER_CHANNEL_VERSION, pack
from keras_janus.models.classifier import Classifier

# The operators whose weights become int8, each with the fewest inputs and outputs that it needs.
# An int8 layer first quantises its input. In a narrow layer of a convolutional network that takes
# longer than it saves, and such layers lose the most to rounding.
WIDE_LAYERS = {"CONV_2D": 64, "FULLY_CONNECTED": 64}
DENSE_LAYERS = {"FULLY_CONNECTED": 1}
# The first version of each operator that scales int8 weights by channel under float inputs.
_INT8_VERSIONS = {"CONV_2D": 5, "FULLY_CONNECTED": PER_CHANNEL_VERSION}
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


def serialize_whole(classifier: Classifier, precision: str | None) -> bytes:
    """A file whose signature "whole" maps one image's normalised `pixels` to `logits` and, if the
    model has a `head`, `features`. It has been checked against Keras.

    `precision` is None for float32, or "int8" for int8 weights in the wide layers.
    """
    checks.check_exportable(classifier.model, precision)
    outputs = {"logits": classifier.model.outputs[0]}
    if classifier.head is not None:
        outputs["features"] = classifier.head.input
    model = keras.Model(classifier.model.inputs[0], outputs, name=classifier.model.name)

    def seen(probe: np.ndarray) -> np.ndarray:
        return classifier.preprocessing.normalize(np.rint(127.5 * (probe + 1)).astype(np.uint8))

    def verified(content: bytes, precision: str | None) -> bytes:
        checks.verify(
            lambda probe: run_file(content, seen(probe)),
            lambda probe: model(seen(probe), training=False),
            classifier.image_shape,
            precision,
            limit=checks.LOOSE_LIMIT if precision else None,  # The tight one was measured on ViTs.
        )
        return content

    spec = tf.TensorSpec((1, *classifier.image_shape), name="pixels")
    exact = verified(convert(lambda x: model(x, training=False), model, spec, "whole"), None)
    return verified(with_int8_weights(exact), precision) if precision else exact


def convert(
    forward: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
    model: keras.Model,
    spec: tf.TensorSpec,
    signature: str = "serving_default",
) -> bytes:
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


def with_int8_weights(content: bytes, layers: Mapping[str, int] = WIDE_LAYERS) -> bytes:
    """Stores the weights of `layers` as int8, by channel. XNNPACK quantises their inputs."""
    model = read_model(content)
    graph = model.subgraphs[0]
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if (name := operator_name(code)) not in layers:
            continue
        source, kernel = (graph.tensors[index] for index in operator.inputs[:2])
        stored = model.buffers[kernel.buffer].data
        grouped = name == "CONV_2D" and kernel.shape[-1] != source.shape[-1]
        narrow = min(kernel.shape[0], np.prod(kernel.shape[1:])) < layers[name]
        if stored is None or grouped or narrow:
            continue
        if kernel.type == schema.TensorType.FLOAT32:  # A shared one comes twice.
            whole, scales = int8_columns(stored.view(np.float32).reshape(kernel.shape[0], -1).T)
            kernel.type, kernel.buffer = schema.TensorType.INT8, len(model.buffers)
            kernel.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=np.zeros(len(scales), np.int64)
            )
            model.buffers.append(schema.BufferT(whole.T.ravel().view(np.uint8)))
        if name == "FULLY_CONNECTED":
            operator.builtinOptions.asymmetricQuantizeInputs = True
        code.version = max(code.version, _INT8_VERSIONS[name])
    return pack(model)


def with_float16_weights(content: bytes) -> bytes:
    """Stores the kernels as float16, which operators at the start widen again."""
    model = read_model(content)
    graph, number = model.subgraphs[0], schema.BuiltinOperator.DEQUANTIZE
    weighted = (
        x for x in graph.operators if operator_name(model.operatorCodes[x.opcodeIndex]) in _WEIGHTED
    )
    widening = []
    for index in sorted({operator.inputs[1] for operator in weighted}):
        kernel = graph.tensors[index]
        if (stored := model.buffers[kernel.buffer].data) is None:
            continue
        half = copy.copy(kernel)
        half.type, half.buffer, kernel.buffer = schema.TensorType.FLOAT16, len(model.buffers), 0
        model.buffers.append(schema.BufferT(stored.view("f4").astype("f2").view(np.uint8)))
        widening.append(schema.OperatorT(len(model.operatorCodes), [len(graph.tensors)], [index]))
        graph.tensors.append(half)
    model.operatorCodes.append(schema.OperatorCodeT(number, None, FLOAT16_VERSION, number))
    graph.operators = [*widening, *graph.operators]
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

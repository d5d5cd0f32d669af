"""A network without tokens as one LiteRT file, which runs it whole."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from keras_janus.cnn.classifier import Classifier
from keras_janus.export import checks, conversion
from keras_janus.export.graph import int8_columns
from keras_janus.export.litert_writer import PER_CHANNEL_VERSION
from keras_janus.export.portable.rules import operator_name, read_model

SIGNATURE, INPUT = "whole", "pixels"
# Each int8 layer first quantises its input. With fewer inputs or outputs than this, that takes
# longer than it saves, and such layers lose the most to rounding.
_INT8_WIDTH = 64
# The first version of each operator that scales int8 weights by channel under float inputs.
_INT8_VERSIONS = {"CONV_2D": 5, "FULLY_CONNECTED": PER_CHANNEL_VERSION}
Forward = Callable[[tf.Tensor], dict[str, tf.Tensor]]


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
    content = converted(
        lambda x: model(x, training=False), model, classifier.image_shape, SIGNATURE
    )
    _verify(content, model, classifier, None)
    if precision:
        content = with_int8_weights(content)
        _verify(content, model, classifier, precision)
    return content


def converted(forward: Forward, model: keras.Model, shape: tuple[int, ...], name: str) -> bytes:
    """`forward` for one image. The converter folds batch norms and fuses activations."""
    conversion.require_tensorflow()
    spec = tf.TensorSpec((1, *shape), name=INPUT)
    function = tf.function(forward, autograph=False).get_concrete_function(spec)
    try:
        with quiet():
            return conversion.convert({name: function}, model)
    except OSError:
        raise
    except Exception as error:  # The converter's own error has no public class.
        raise ValueError(
            f"Each operation of {model.name!r} must be one that LiteRT has built in. "
            f"Received: {str(error).strip()[:300]}"
        ) from error


def with_int8_weights(content: bytes) -> bytes:
    """Stores the wide layers' weights as int8, by channel. XNNPACK quantises their inputs."""
    model = read_model(content)
    graph = model.subgraphs[0]
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if (name := operator_name(code)) not in _INT8_VERSIONS:
            continue
        source, kernel = (graph.tensors[index] for index in operator.inputs[:2])
        stored = model.buffers[kernel.buffer].data
        grouped = name == "CONV_2D" and kernel.shape[-1] != source.shape[-1]
        narrow = min(kernel.shape[0], np.prod(kernel.shape[1:])) < _INT8_WIDTH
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
    return repacked(model)


def repacked(model: schema.ModelT) -> bytes:
    """The file, without the buffers that nothing reads any more."""
    readers = [*(t for graph in model.subgraphs for t in graph.tensors), *(model.metadata or ())]
    for index in set(range(len(model.buffers))) - {reader.buffer for reader in readers}:
        model.buffers[index].data = None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def run_file(content: bytes, images: np.ndarray) -> dict[str, np.ndarray]:
    """The file's outputs for a batch, run one image at a time."""
    with quiet():
        run = Interpreter(model_content=content).get_signature_runner()
        results = [run(**{INPUT: image[None].astype(np.float32)}) for image in images]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def _verify(
    content: bytes, model: keras.Model, classifier: Classifier, precision: str | None
) -> None:
    def seen(probe: np.ndarray) -> np.ndarray:
        return classifier.preprocessing.normalize(np.rint(127.5 * (probe + 1)).astype(np.uint8))

    checks.verify(
        lambda probe: run_file(content, seen(probe)),
        lambda probe: model(seen(probe), training=False),
        classifier.image_shape,
        precision,
        limit=checks.LOOSE_LIMIT if precision else None,  # The tight one was measured on ViTs.
    )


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

"""A network without tokens as the file for phones and browsers that a whole ViT also gives."""

import copy
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_janus.cnn.classifier import Classifier
from keras_janus.core.files import write_atomically
from keras_janus.export import checks, whole
from keras_janus.export.litert_writer import FLOAT16_VERSION
from keras_janus.export.portable import comparison, metadata
from keras_janus.export.portable.network import INPUT, LUMA
from keras_janus.export.portable.rules import OPERATORS, operator_name, read_model

logger = logging.getLogger("keras_janus")

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# What TFLite's GPU delegate has for convolutional networks, beyond what a ViT needs.
_ON_GPUS = {
    *(*OPERATORS, *_WEIGHTED, "AVERAGE_POOL_2D", "HARD_SWISH", "LEAKY_RELU", "MAX_POOL_2D"),
    *("PAD", "PRELU", "RELU6", "RESIZE_BILINEAR", "STRIDED_SLICE"),
}


def export_whole_portable(
    classifier: Classifier, path: Path, quantize: str | None, **told: object
) -> Path:
    """Writes a file from RGB `pixels` of 0 to 255 to `scores`, once it has matched Keras.

    `quantize` is None for float32 weights, "float16" or "int8". What is `told` goes into the
    file's description, whose hash is otherwise this network's own, which no server has.
    """
    if quantize not in _ROUNDINGS:
        raise ValueError(
            f"`quantize` must be None, 'float16' or 'int8'. Received: quantize={quantize!r}"
        )
    checks.check_exportable(classifier.model, None)
    logger.info("Writing the portable file, and checking it against Keras")
    recipe, kind = classifier.preprocessing, classifier.output_kind
    output, shape = "embedding" if kind == "embedding" else "scores", (*recipe.size, 3)

    def forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        if len(recipe.mean) == 1:
            pixels = tf.nn.conv2d(pixels, LUMA.astype(np.float32).reshape(1, 1, 3, 1), 1, "VALID")
        mean, std = np.array(recipe.mean), np.array(recipe.std)
        # Centring first suits float16.
        normalised = (pixels - mean / recipe.scale) * (recipe.scale / std)
        logits = classifier.model(normalised, training=False)
        return {output: logits if kind == "embedding" else getattr(tf.nn, kind)(logits)}

    exact = whole.converted(forward, classifier.model, shape, "serving_default")
    description = _describe(classifier, quantize, hashlib.sha256(exact).hexdigest()) | told
    content = _with_metadata(_ROUNDINGS[quantize](exact), classifier.name, output, description)
    reference = comparison.in_keras(
        lambda batch: {"logits": classifier.model(batch, training=False)}, recipe, kind
    )
    with whole.quiet():
        run, wanted = (
            comparison.on_probes(x, kind) for x in (comparison.runner(content), reference)
        )
        checks.verify(
            run, wanted, shape, quantize, limit=checks.LOOSE_LIMIT if quantize == "int8" else None
        )
    if others := sorted(set(map(operator_name, read_model(content).operatorCodes)) - _ON_GPUS):
        logger.warning("A phone's GPU may leave these operators to its CPU: %s", ", ".join(others))
    write_atomically(path, content)
    return path


def _describe(classifier: Classifier, quantize: str | None, model_hash: str) -> dict[str, Any]:
    """As `metadata.describe` gives for a whole, unpruned model of no blocks."""
    return {
        "format": metadata.FORMAT,
        "version": metadata.VERSION,
        "model_hash": model_hash,
        "quantize": quantize,
        "point": 1,
        "num_layers": 0,
        "schedule": None,
        "cost": 1.0,
        "pruning": {},
        "output_kind": classifier.output_kind,
        "channels": classifier.image_shape[-1],
        "fit": metadata.fit_of(classifier.preprocessing),
        "labels": classifier.labels,
    }


def _with_metadata(content: bytes, name: str, output: str, description: dict[str, Any]) -> bytes:
    model, files = read_model(content), metadata.packed_files(description, [output])
    graph = model.subgraphs[0]
    graph.tensors[graph.inputs[0]].name, graph.tensors[graph.outputs[0]].name = INPUT, output
    standard = metadata.tflite_metadata(name, [output], files)
    model.metadata = [
        *(model.metadata or ()),
        schema.MetadataT("TFLITE_METADATA", len(model.buffers)),
    ]
    model.buffers.append(schema.BufferT(np.frombuffer(standard, np.uint8)))
    return metadata.with_files(whole.repacked(model), files)


def _with_float16_weights(content: bytes) -> bytes:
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
    return whole.repacked(model)


_ROUNDINGS: dict[str | None, Callable[[bytes], bytes]] = {
    None: bytes,
    "float16": _with_float16_weights,
    "int8": whole.with_int8_weights,
}

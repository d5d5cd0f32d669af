"""One model as one TFLite file, plain or portable, written once it has matched Keras."""

import logging
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.core.files import write_atomically
from keras_janus.core.schedule import Schedule
from keras_janus.export import checks, conversion, metadata
from keras_janus.export.bundles import model_hash
from keras_janus.export.litert_writer import extend, pack, replace_operators, serialize
from keras_janus.export.portable_answers import TaughtHead, answer_function
from keras_janus.export.portable_graph import INPUT, LUMA, l2_normalization, lowered, network
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.classifier import Classifier
from keras_janus.models.copying import ROUNDED_TOLERANCE, as_input, in_float32, input_shapes
from keras_janus.models.variants import ORIGINS, as_vit, prune, split
from keras_janus.models.vit import ViT

logger = logging.getLogger("keras_janus")

# What TFLite's GPU delegate has. A ViT's file holds no others.
GPU_OPERATORS = {
    *("ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "CONV_2D", "COS"),
    *("DEPTHWISE_CONV_2D", "DEQUANTIZE", "DIV", "FLOOR", "FULLY_CONNECTED", "GELU", "HARD_SWISH"),
    *("LEAKY_RELU", "LOG", "LOGISTIC", "MAX_POOL_2D", "MAXIMUM", "MEAN", "MINIMUM", "MUL", "PAD"),
    *("PRELU", "REDUCE_MAX", "RELU", "RELU6", "RESHAPE", "RESIZE_BILINEAR", "RSQRT", "SIN"),
    *("SLICE", "SOFTMAX", "SQRT", "SQUARE", "STRIDED_SLICE", "SUB", "SUM", "TANH", "TRANSPOSE"),
}
_SIGNATURE = "serving_default"


def export_tflite(
    edge: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    portable: bool = False,
) -> Path:
    """Writes the edge half of `split`, or a whole ViT, as a TFLite file of builtin ops.

    The file has one signature. Its input is `images`, and its outputs are named as `edge`'s. Its
    metadata holds `edge`'s preprocessing and labels. It replaces `path` only after LiteRT has
    reloaded it and matched `edge`.

    Args:
        edge: A Keras model with one image input.
        path: Where to write.
        quantize: None for float32 weights, or "int8". A portable file also takes "float16".
        portable: Whether to write for phones and browsers: fixed shapes, only operators that
            mobile GPUs have, and metadata. The input is then `pixels`, one RGB image from 0 to
            255, and a whole classifier gives `scores`.

    >>> import tempfile
    >>> from ai_edge_litert.interpreter import Interpreter
    >>> from keras_janus import ViT
    >>> model = ViT((16, 16, 3), 4, 1, 1, 8, labels=["cat", "dog"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = export_tflite(model, f"{folder}/model.tflite", "float16", portable=True)
    ...     Interpreter(model_content=path.read_bytes()).get_signature_list()
    {'serving_default': {'inputs': ['pixels'], 'outputs': ['scores']}}
    """
    path = Path(path)
    shapes = input_shapes(edge) if isinstance(edge, keras.Model) else []
    if len(shapes) != 1 or None in shapes[0][1:]:
        raise ValueError(
            "`edge` must be a Keras model with one input of a fixed size, such as the first half "
            f"from `split`. Received: {type(edge).__name__} with inputs of {shapes}"
        )
    if path.is_dir():
        raise ValueError(f"`path` must name a file. Received the folder {path}")
    if portable:
        vit, point = _origin_of(edge)
        return export_portable(vit, path, quantize, point=point)
    if quantize == "float16":
        raise ValueError("Only a file with `portable=True` takes quantize='float16'")
    checks.check_exportable(edge, quantize)
    file = conversion.read_model(_plain_file(edge, quantize))
    write_atomically(path, metadata.with_metadata(file, edge.name, metadata.describe_plain(edge)))
    return path


def _plain_file(model: keras.Model, quantize: str | None) -> bytes:
    exact, shape = in_float32(model), input_shapes(model)[0][1:]
    forward, probes = partial(_named_outputs, exact), checks.probe_images(shape)
    spec = tf.TensorSpec((None, *shape), name="images")
    content = conversion.convert(forward, exact, spec, _SIGNATURE)
    run = partial(conversion.run_file, content)
    checks.verify(run, forward, probes, None)
    if exact is not model:  # The model itself rounds, and so may choose other merges.
        checks.verify(run, partial(_named_outputs, model), probes, "float16", ROUNDED_TOLERANCE)
    if not (quantize and exact.weights):
        return content
    content = conversion.with_rounded_weights(content, quantize, conversion.DENSE_LAYERS)
    # Of any other model, such as a half that was loaded, we cannot tell whether it prunes.
    limit, apart = checks.LOOSE_LIMIT, None
    if model in ORIGINS or isinstance(model, ViT):
        (vit, point), limit = _origin_of(model), checks.LIMITS[quantize]
        if vit.schedule.prunes:
            apart = partial(_plain_file, split(vit, point, alpha=0)[0], quantize)
    checks.verify(partial(conversion.run_file, content), forward, probes, quantize, limit, apart)
    return content


def _named_outputs(model: keras.Model, images: Any) -> dict[str, Any]:
    """A dict's go by their keys, a list's by their layers or places, and one is `logits`."""
    outputs = model(as_input(model, images), training=False)
    paths, values = zip(*keras.tree.flatten_with_path(outputs), strict=True)
    names = ["_".join(map(str, path)) or "logits" for path in paths]
    if isinstance(outputs, list | tuple):
        layers = list(getattr(model, "output_names", None) or ())
        names = layers if len(set(layers)) == len(values) else [f"output_{x}" for x in names]
    return dict(zip(names, values, strict=True))


def _origin_of(model: keras.Model) -> tuple[ViT, int]:
    """The ViT, under its schedule, that `model` is the first part of, and the split point."""
    if model in ORIGINS:
        vit, cut = ORIGINS[model]
        return prune(vit, schedule=cut.schedule), cut.point
    if isinstance(getattr(model, "output", None), dict) and "tokens" in model.output:
        raise ValueError(
            "A portable edge half records the whole model's hash, which a saved half does not "
            f"know. Load the whole model and `split` it again. Received: {model.name!r}"
        )
    vit = as_vit(model)
    return vit, vit.geometry.edge_only


def export_portable(
    model: ViT | Classifier,
    path: Path,
    quantize: str | None,
    head: TaughtHead | None = None,
    point: int | None = None,
    schedule: Schedule | None = None,
    **told: object,
) -> Path:
    """Writes `model` up to `point`, or whole. What is `told` goes into the file's description.

    A whole network answers through `head`, if it has been taught. A `schedule` replaces a ViT's
    own, unless it would ruin the model.
    """
    if quantize not in checks.WEIGHT_BYTES:
        raise ValueError(
            f"`quantize` must be None, 'float16' or 'int8'. Received: quantize={quantize!r}"
        )
    logger.info("Writing the portable file, and checking it against Keras")
    if isinstance(model, Classifier):
        point = end = 1
        answer = answer_function(model.output_kind, model.num_outputs, head)
        file = _classifier_file(model, answer.inputs.keys(), quantize)
    else:
        end, schedule = model.geometry.edge_only, schedule or model.schedule
        point = end if point is None else model.geometry.check_point(point)
        checks.check_pruning(model, schedule)
        model = vit = in_float32(prune(model, schedule=schedule))
        answer = answer_function(vit.output_kind, vit.output.shape[-1], head)
        file = conversion.read_model(_vit_file(vit, point, quantize))
        told = {"model_hash": model_hash(vit)} | told
    description = metadata.describe(model, point, quantize) | told
    if point == end:
        extend(file, lowered(answer), head.precision if head else None)
        description |= {"threshold": head.threshold} if head else {}
    if others := sorted(set(map(conversion.operator_name, file.operatorCodes)) - GPU_OPERATORS):
        logger.warning("A phone's GPU may leave these operators to its CPU: %s", ", ".join(others))
    content = metadata.with_metadata(file, model.name, description)
    if isinstance(model, ViT):
        _warn_of_overflow(content, model)
    write_atomically(path, content)
    return path


def runner(content: bytes, **options: object) -> Callable[[np.ndarray], checks.Outputs]:
    """A function from one image's RGB pixels to the file's outputs, on LiteRT."""
    run = Interpreter(model_content=content, **options).get_signature_runner()
    return lambda pixels: run(**{INPUT: pixels[None].astype(np.float32)})


def _vit_file(vit: ViT, point: int, quantize: str | None) -> bytes:
    if len(vit.image_shape) != 3 or vit.image_shape[-1] != len(vit.preprocessing.mean):
        kind = "a video model" if len(vit.image_shape) == 4 else "a model"
        raise ValueError(
            "A portable file takes one RGB or grey image. "
            f"Received: {kind} with image_shape={vit.image_shape}"
        )
    if point == 0:
        raise ValueError(
            "At point 0 the edge computes nothing: send the pixels to the server. Received: point=0"
        )
    edge = split(vit, point)[0]
    checks.check_size(edge, quantize)
    content = serialize({_SIGNATURE: lowered(network(vit, point))}, quantize)
    run, probes = runner(content), checks.probe_pixels((*vit.preprocessing.size, 3))
    forward = partial(_from_pixels, edge, vit.preprocessing)
    verify = partial(checks.verify, lambda pixels: run(pixels[0]), forward, probes, quantize)

    def apart() -> None:
        _vit_file(prune(vit, alpha=0), point, quantize)
        if 4 * edge.count_params() <= checks.MAX_BYTES:
            _vit_file(vit, point, None)
        else:  # No float32 file can hold these weights.
            verify(checks.LOOSE_LIMIT)

    verify(apart=apart if quantize and vit.schedule.prunes else None)
    return content


def _classifier_file(
    classifier: Classifier, outputs: Collection[str], quantize: str | None
) -> schema.ModelT:
    checks.check_size(classifier.model, None)
    model, preprocessing = conversion.with_outputs(classifier, outputs), classifier.preprocessing
    forward = partial(_from_pixels, model, preprocessing)
    probes = checks.probe_pixels((*preprocessing.size, 3))
    content = conversion.convert_whole(forward, model, probes, quantize, _SIGNATURE)
    file = conversion.read_model(content)
    replace_operators(file, "L2_NORMALIZATION", l2_normalization)
    conversion.verify_whole(pack(file), forward, probes, quantize)
    return file


def _from_pixels(model: keras.Model, preprocessing: Preprocessing, pixels: Any) -> Any:
    """`model`'s outputs for RGB pixels, in operations that a phone's GPU has."""
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    if len(mean) == 1:
        pixels = tf.nn.conv2d(pixels, LUMA.astype(np.float32).reshape(1, 1, 3, 1), 1, "VALID")
    centred = pixels - mean / preprocessing.scale  # Centring first suits float16.
    return model(centred * (preprocessing.scale / std), training=False)


def _warn_of_overflow(content: bytes, vit: ViT) -> None:
    """Mobile GPUs compute in float16, where a value above 65,504 is infinite."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    graph = conversion.read_model(content).subgraphs[0]
    pixels = checks.probe_pixels((*vit.preprocessing.size, 3))[:1]
    interpreter.set_tensor(graph.inputs[0], pixels)
    interpreter.invoke()
    peak = max(np.abs(interpreter.get_tensor(x.outputs[0])).max() for x in graph.operators)
    if peak > np.finfo(np.float16).max:
        logger.warning(
            "This model computes values up to %.3g, which overflow float16 arithmetic. On a GPU, "
            "ask for float32 precision.",
            peak,
        )

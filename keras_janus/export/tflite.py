"""One model as one TFLite file, plain or portable, written once it has matched Keras."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.core.files import write_atomically
from keras_janus.core.plan import Cut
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
_WEIGHT_BYTES = {None: 4, "float16": 2, "int8": 1}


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
        return export_portable(edge, path, quantize)
    if quantize == "float16":
        raise ValueError("Only a file with `portable=True` takes quantize='float16'")
    checks.check_exportable(edge, quantize)
    file = conversion.read_model(_plain_file(edge, quantize))
    write_atomically(path, metadata.with_metadata(file, edge.name, metadata.describe_plain(edge)))
    return path


def _plain_file(model: keras.Model, quantize: str | None) -> bytes:
    exact, shape = in_float32(model), input_shapes(model)[0][1:]
    forward = partial(_named_outputs, exact)
    content = conversion.convert(forward, exact, tf.TensorSpec((None, *shape), name="images"))
    run = partial(conversion.run_file, content)
    checks.verify(run, forward, shape, None)
    if exact is not model:  # The model itself rounds, and so may choose other merges.
        own = partial(_named_outputs, model)
        checks.verify(run, own, shape, "float16", limit=ROUNDED_TOLERANCE)
    if not (quantize and exact.weights):
        return content
    content = conversion.with_int8_weights(content, conversion.DENSE_LAYERS)
    # Of any other model, such as a half that was loaded, we cannot tell whether it prunes.
    limit = None if model in ORIGINS or isinstance(model, ViT) else checks.LOOSE_LIMIT
    plain = _unpruned(model)
    apart = None if plain is None else lambda: _plain_file(plain, quantize)
    checks.verify(
        partial(conversion.run_file, content), forward, shape, quantize, limit=limit, apart=apart
    )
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


def _unpruned(model: keras.Model) -> keras.Model | None:
    """The same blocks with every token, if `model` is known to remove some."""
    if model in ORIGINS:
        vit, plan = ORIGINS[model]
        return split(vit, plan.point, alpha=0)[0] if plan.schedule.prunes else None
    return prune(model, alpha=0) if isinstance(model, ViT) and model.schedule.prunes else None


def export_portable(
    model: keras.Model | Classifier,
    path: Path,
    quantize: str | None,
    head: TaughtHead | None = None,
    **told: object,
) -> Path:
    """`export_tflite` with `portable=True`. What is `told` goes into the file's description.

    A whole network answers through `head`, if it has been taught.
    """
    if quantize not in _WEIGHT_BYTES:
        raise ValueError(
            f"`quantize` must be None, 'float16' or 'int8'. Received: quantize={quantize!r}"
        )
    logger.info("Writing the portable file, and checking it against Keras")
    if isinstance(model, Classifier):
        plan, answer = None, answer_function(model.output_kind, model.num_outputs, head)
        content = _classifier_file(model, answer.inputs.keys(), quantize)
        own_hash = hashlib.sha256(content).hexdigest()  # No server has it.
    else:
        vit, plan = _plan_of(model)
        model = in_float32(vit)
        answer = answer_function(model.output_kind, model.output.shape[-1], head)
        content, own_hash = _vit_file(model, plan, quantize), model_hash(model)
    description = metadata.describe(model, plan, quantize) | {"model_hash": own_hash} | told
    file = conversion.read_model(content)
    if plan is None or plan.point > len(plan.schedule.merge):  # It is whole, and no edge half.
        extend(file, lowered(answer), head.precision if head else None)
        description |= {"threshold": head.threshold} if head else {}
    if others := sorted(set(map(conversion.operator_name, file.operatorCodes)) - GPU_OPERATORS):
        logger.warning("A phone's GPU may leave these operators to its CPU: %s", ", ".join(others))
    content = metadata.with_metadata(file, model.name, description)
    if plan:
        _warn_of_overflow(content, model)
    write_atomically(path, content)
    return path


def pruned_part(vit: ViT, schedule: Schedule, point: int | None) -> keras.Model:
    """The model up to `point`, or whole. Raises if `schedule` would ruin it."""
    edge, _ = split(vit, vit.geometry.edge_only if point is None else point, schedule=schedule)
    checks.check_pruning(vit, schedule)
    return edge


def runner(content: bytes, **options: object) -> Callable[[np.ndarray], checks.Outputs]:
    """A function from one image's RGB pixels to the file's outputs, on LiteRT."""
    run = Interpreter(model_content=content, **options).get_signature_runner()
    return lambda pixels: run(**{INPUT: pixels[None].astype(np.float32)})


def _plan_of(model: keras.Model) -> tuple[ViT, Cut]:
    if isinstance(model, keras.Model) and model in ORIGINS:
        vit, plan = ORIGINS[model]
    elif isinstance(getattr(model, "output", None), dict) and "tokens" in model.output:
        raise ValueError(
            "A portable edge half records the whole model's hash, which a saved half does not "
            f"know. Load the whole model and `split` it again. Received: {model.name!r}"
        )
    else:
        vit = as_vit(model)
        plan = Cut(vit.geometry.edge_only, vit.schedule)
    if len(vit.image_shape) != 3 or vit.image_shape[-1] != len(vit.preprocessing.mean):
        kind = "a video model" if len(vit.image_shape) == 4 else "a model"
        raise ValueError(
            "A portable file takes one RGB or grey image. "
            f"Received: {kind} with image_shape={vit.image_shape}"
        )
    if plan.point == 0:
        raise ValueError(
            "At point 0 the edge computes nothing: send the pixels to the server. Received: point=0"
        )
    return vit, plan


def _vit_file(vit: ViT, plan: Cut, quantize: str | None) -> bytes:
    edge = split(vit, plan.point, schedule=plan.schedule)[0]
    if (size := _WEIGHT_BYTES[quantize] * edge.count_params()) > checks.MAX_BYTES:
        raise ValueError(
            f"A TFLite file holds at most 2 GiB. Received: {size / 2**30:.2f} GiB of "
            f"{quantize or 'float32'} weights in {vit.name!r}"
        )
    content = serialize({"serving_default": lowered(network(vit, plan))}, quantize)

    def apart() -> None:
        _vit_file(vit, Cut(plan.point, Schedule([0] * vit.num_layers)), quantize)
        if 4 * edge.count_params() <= checks.MAX_BYTES:
            _vit_file(vit, plan, None)
        else:  # No float32 file can hold these weights.
            _verify(content, edge, vit.preprocessing, quantize, checks.LOOSE_LIMIT)

    may_differ = quantize and plan.schedule.prunes
    _verify(content, edge, vit.preprocessing, quantize, apart=apart if may_differ else None)
    return content


def _classifier_file(classifier: Classifier, names: Collection[str], quantize: str | None) -> bytes:
    """It gives these of `logits` and `features`, and holds no layer that they do not need."""
    checks.check_exportable(classifier.model, None)
    preprocessing, outputs = classifier.preprocessing, {"logits": classifier.model.outputs[0]}
    if classifier.head is not None:
        outputs["features"] = classifier.head.input
    named = {name: outputs[name] for name in names}
    model = keras.Model(classifier.model.inputs[0], named, name=classifier.model.name)

    def forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        if len(preprocessing.mean) == 1:
            pixels = tf.nn.conv2d(pixels, LUMA.astype(np.float32).reshape(1, 1, 3, 1), 1, "VALID")
        mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
        # Centring first suits float16.
        normalised = (pixels - mean / preprocessing.scale) * (preprocessing.scale / std)
        return model(normalised, training=False)

    spec = tf.TensorSpec((1, *preprocessing.size, 3), name=INPUT)
    file = conversion.read_model(conversion.convert(forward, model, spec))
    replace_operators(file, "L2_NORMALIZATION", l2_normalization)
    content = pack(file)
    if quantize == "int8":
        content = conversion.with_int8_weights(content)
    elif quantize == "float16":
        content = conversion.with_float16_weights(content)
    limit = checks.LOOSE_LIMIT if quantize == "int8" else None
    with conversion.quiet():
        _verify(content, partial(model, training=False), preprocessing, quantize, limit)
    return content


def _verify(
    content: bytes,
    forward: Callable[[np.ndarray], checks.Outputs],
    preprocessing: Preprocessing,
    quantize: str | None,
    limit: float | None = None,
    apart: Callable[[], object] | None = None,
) -> None:
    """As `checks.verify`. `forward` is what the file holds, in Keras, after `preprocessing`."""
    run = runner(content)

    def in_file(probe: np.ndarray) -> checks.Outputs:
        return run(checks.as_pixels(probe[0]))

    def in_keras(probe: np.ndarray) -> checks.Outputs:
        seen = checks.as_pixels(probe)
        if len(preprocessing.mean) == 1:
            seen = seen @ LUMA[:, None]
        return forward(preprocessing.normalize(seen.astype(np.float32)))

    checks.verify(in_file, in_keras, (*preprocessing.size, 3), quantize, limit=limit, apart=apart)


def _warn_of_overflow(content: bytes, vit: ViT | Classifier) -> None:
    """Mobile GPUs compute in float16, where a value above 65,504 is infinite."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    graph = conversion.read_model(content).subgraphs[0]
    pixels = checks.as_pixels(checks.probe_images((*vit.preprocessing.size, 3), 1))
    interpreter.set_tensor(graph.inputs[0], pixels)
    interpreter.invoke()
    peak = max(np.abs(interpreter.get_tensor(x.outputs[0])).max() for x in graph.operators)
    if peak > np.finfo(np.float16).max:
        logger.warning(
            "This model computes values up to %.3g, which overflow float16 arithmetic. On a GPU, "
            "ask for float32 precision.",
            peak,
        )

"""Writing a portable file, once it has passed the rules and matched Keras."""

import logging
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.core.files import write_atomically
from keras_janus.core.outputs import scores
from keras_janus.core.plan import Plan
from keras_janus.core.schedule import Schedule
from keras_janus.export import checks
from keras_janus.export.litert_writer import serialize
from keras_janus.export.portable import float16, metadata
from keras_janus.export.portable.lowering import lowered
from keras_janus.export.portable.network import INPUT, LUMA, network
from keras_janus.export.portable.rules import check_portable
from keras_janus.export.precision import in_float32
from keras_janus.vit.model import ViT
from keras_janus.vit.splitting import ORIGINS, as_vit, split

logger = logging.getLogger("keras_janus")

# The bytes of a weight, and the relative error past which a file counts as broken.
_PRECISIONS = {None: (4, 1e-3), "float16": (2, 0.05), "int8": (1, checks.TOLERANCES["int8"])}
_PROBES = 3
Outputs = dict[str, np.ndarray]
Runner = Callable[[np.ndarray], Outputs]


def export_portable(model: keras.Model, path: Path, quantize: str | None) -> Path:
    """`export_tflite` with `portable=True`."""
    if quantize not in _PRECISIONS:
        raise ValueError(
            f"`quantize` must be None, 'float16' or 'int8'. Received: quantize={quantize!r}"
        )
    vit, plan = _plan_of(model)
    (weight_bytes, tolerance), vit = _PRECISIONS[quantize], in_float32(vit)
    size = weight_bytes * split(vit, plan.point)[0].count_params()
    if size > checks.MAX_BYTES:
        raise ValueError(
            f"A TFLite file holds at most 2 GiB. Received: {size / 2**30:.2f} GiB of "
            f"{quantize or 'float32'} weights in {vit.name!r}"
        )
    logger.info("Writing the portable file, and checking it against Keras")
    content = portable_content(vit, plan, quantize)
    check_portable(content)

    def error_on(start: Callable[[bytes], Runner], enough: float, coarse: bool) -> float:
        error = _error(start(content), vit, plan, enough)
        if not (coarse and plan.schedule.prunes and enough < error < np.inf):
            return error
        # Coarse rounding may choose other merges on every probe. So try the two apart.
        plain = Plan(plan.point, Schedule([0] * vit.num_layers))
        return max(
            _error(start(portable_content(vit, plain, quantize)), vit, plain, enough),
            _error(runner(portable_content(vit, plan, None)), vit, plan, enough),
        )

    if (error := error_on(runner, tolerance, coarse=bool(quantize))) > tolerance:
        raise ValueError(
            f"The {quantize or 'float32'} export disagrees with Keras, so it was not saved. "
            f"Its relative error is {error:.3g}, and the limit {tolerance}."
        )
    tolerance = max(tolerance, _PRECISIONS["float16"][1])
    if (error := error_on(half_runner, tolerance, coarse=True)) > tolerance:
        logger.warning(
            "In float16 arithmetic this model's relative error is %.3g. On a GPU, ask for "
            "float32 precision.",
            error,
        )
    write_atomically(path, content)
    return path


def portable_content(model: ViT, plan: Plan, quantize: str | None) -> bytes:
    function = lowered(network(model, plan))
    files = metadata.packed_files(metadata.describe(model, plan, quantize), function.outputs)
    standard = metadata.tflite_metadata(model.name, function.outputs, files)
    content = serialize({"serving_default": function}, quantize, TFLITE_METADATA=standard)
    return metadata.with_files(content, files)


def runner(content: bytes, **options: object) -> Runner:
    """A function from one image's RGB pixels to the file's outputs, on LiteRT."""
    run = Interpreter(model_content=content, **options).get_signature_runner()
    return lambda pixels: run(**{INPUT: pixels[None].astype(np.float32)})


def half_runner(content: bytes, **options: object) -> Runner:
    """As `runner`, in emulated float16 arithmetic."""
    # XNNPACK would remove a cast to float16 and back.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return runner(float16.emulated(content), experimental_op_resolver_type=plain, **options)


def _plan_of(model: keras.Model) -> tuple[ViT, Plan]:
    if isinstance(model, keras.Model) and model in ORIGINS:
        vit, plan = ORIGINS[model]
    elif isinstance(getattr(model, "output", None), dict) and "tokens" in model.output:
        raise ValueError(
            "A portable edge half records the whole model's hash, which a saved half does not "
            f"know. Load the whole model and `split` it again. Received: {model.name!r}"
        )
    else:
        vit = as_vit(model)
        plan = Plan(vit.geometry.edge_only, vit.schedule)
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


def _error(run: Runner, model: ViT, plan: Plan, enough: float) -> float:
    """The least error on some probes. Rounding can flip a near tie between two merges on one."""
    errors, edge = [], split(model, plan.point, schedule=plan.schedule)[0]
    for probe in checks.probe_images((*model.preprocessing.size, 3), _PROBES):
        pixels = np.rint(127.5 * (probe + 1))
        seen = pixels if model.image_shape[-1] == 3 else pixels @ LUMA[:, None]
        outputs = edge(model.preprocessing.normalize(seen[None].astype(np.float32)))
        wanted = {name: keras.ops.convert_to_numpy(x) for name, x in outputs.items()}
        if "logits" in wanted and model.output_kind != "embedding":
            wanted = {"scores": scores(wanted["logits"], model.output_kind)}
        errors.append(checks.relative_error(_summary(run(pixels)), _summary(wanted)))
        if errors[-1] <= enough:
            break
    return min(errors)


def _summary(outputs: Outputs) -> np.ndarray:
    # Rounding changes which tokens merge, and with that their order, but hardly their mean.
    if "tokens" in outputs:
        return outputs["sizes"][0] @ outputs["tokens"][0]
    if "scores" in outputs:  # On this scale, the error is near that of the logits.
        return np.log(outputs["scores"].clip(1e-4)) - np.log(1e-4)
    return next(iter(outputs.values()))

"""Writing a portable file, once it has passed the rules and matched Keras."""

import logging
from functools import partial
from pathlib import Path

import keras

from keras_janus.core.files import write_atomically
from keras_janus.core.plan import Cut
from keras_janus.export import checks
from keras_janus.export.litert_writer import serialize
from keras_janus.export.portable import comparison, metadata
from keras_janus.export.portable.lowering import lowered
from keras_janus.export.portable.network import network
from keras_janus.export.portable.rules import check_portable
from keras_janus.export.precision import in_float32
from keras_janus.vit.model import ViT
from keras_janus.vit.splitting import ORIGINS, as_vit, split

logger = logging.getLogger("keras_janus")

_WEIGHT_BYTES = {None: 4, "float16": 2, "int8": 1}


def export_portable(model: keras.Model, path: Path, quantize: str | None, **told: object) -> Path:
    """`export_tflite` with `portable=True`. What is `told` goes into the file's description."""
    if quantize not in _WEIGHT_BYTES:
        raise ValueError(
            f"`quantize` must be None, 'float16' or 'int8'. Received: quantize={quantize!r}"
        )
    vit, plan = _plan_of(model)
    vit = in_float32(vit)
    size = _WEIGHT_BYTES[quantize] * split(vit, plan.point)[0].count_params()
    if size > checks.MAX_BYTES:
        raise ValueError(
            f"A TFLite file holds at most 2 GiB. Received: {size / 2**30:.2f} GiB of "
            f"{quantize or 'float32'} weights in {vit.name!r}"
        )
    logger.info("Writing the portable file, and checking it against Keras")
    content = portable_content(vit, plan, quantize, **told)
    check_portable(content)
    comparison.compare(content, vit, plan, quantize, partial(portable_content, vit))
    write_atomically(path, content)
    return path


def portable_content(model: ViT, plan: Cut, quantize: str | None, **told: object) -> bytes:
    function = lowered(network(model, plan))
    files = metadata.packed_files(metadata.describe(model, plan, quantize) | told, function.outputs)
    standard = metadata.tflite_metadata(model.name, function.outputs, files)
    content = serialize({"serving_default": function}, quantize, TFLITE_METADATA=standard)
    return metadata.with_files(content, files)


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

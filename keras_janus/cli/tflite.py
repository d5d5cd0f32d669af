"""`keras-janus tflite`."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keras_janus.core.terminal import say

if TYPE_CHECKING:
    from keras_janus.bundle.folder import Bundle

logger = logging.getLogger("keras_janus")


class Weights(StrEnum):
    NONE = "none"
    FLOAT16 = "float16"
    INT8 = "int8"


def tflite(
    model: Annotated[
        str, typer.Argument(help="A bundle, a hub id, a checkpoint folder or a .keras file.")
    ],
    out: Annotated[Path, typer.Option(help="The .tflite file to write.")],
    point: Annotated[
        int | None, typer.Option(help="Write only the blocks up to this one, as an edge half.")
    ] = None,
    cost: Annotated[
        float | None, typer.Option(help="Prune to at most this share of the work.")
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="Prune by the paper's schedule.")] = None,
    quantize: Annotated[
        Weights, typer.Option(help="The weights: int8 suits CPUs, and float16 GPUs.")
    ] = Weights.NONE,
) -> None:
    """Write one plan as a portable TFLite file, for phones and browsers."""
    from keras_janus.bundle.folder import Bundle
    from keras_janus.core.files import check_output_file

    if cost is not None and alpha is not None:
        raise ValueError(f"Give only one of --cost and --alpha. Received: {cost} and {alpha}")
    source = Path(model)
    if Bundle.is_at(source):
        bundle = Bundle.open(source)
        inputs = bundle.paths
        if cost is not None:
            _warn_of_better_level(bundle, cost)
    else:
        inputs = [source, *source.glob("*.json"), *source.glob("*.safetensors")]
    check_output_file("--out", out, inputs)
    from keras_janus.export.bundles import load_model
    from keras_janus.export.portable.writing import export_portable
    from keras_janus.vit.splitting import as_vit, split

    vit = as_vit(load_model(model))
    last = vit.geometry.edge_only
    edge, _ = split(vit, last if point is None else point, alpha, cost=cost)
    precision = None if quantize is Weights.NONE else quantize.value
    size = export_portable(edge, out, precision).stat().st_size
    part = "the whole model" if point in (None, last) else f"blocks 1 to {point}"
    say(f"Wrote {out}: {part}, with {precision or 'float32'} weights, in {size / 1e6:.1f} MB.")


def _warn_of_better_level(bundle: "Bundle", cost: float) -> None:
    from keras_janus.bundle.calibration import read_accuracy
    from keras_janus.core.defaults import level_for_cost

    if variant := level_for_cost(
        read_accuracy(bundle).levels, bundle.manifest.geometry, cost
    ).variant:
        logger.warning(
            "At cost %g the bundle runs %s, and this file only merges tokens, which loses more. "
            "Raise --cost, or give a model that `kj.distill` made",
            cost,
            variant,
        )

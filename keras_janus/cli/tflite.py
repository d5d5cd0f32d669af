"""`keras-janus tflite`."""

import json
import zipfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.core.terminal import say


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
    variant: Annotated[
        str | None,
        typer.Option(help="Write this one of a bundle's networks, by its name in `info`."),
    ] = None,
    quantize: Annotated[
        Weights, typer.Option(help="The weights: int8 suits CPUs, and float16 GPUs.")
    ] = Weights.NONE,
) -> None:
    """Write one plan as a portable TFLite file, for phones and browsers."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.export.bundle_tflite import write_portable

    source = BundleFolder.open(model) if BundleFolder.is_at(model) else model
    precision = None if quantize is Weights.NONE else quantize.value
    size = write_portable(source, out, variant, cost, alpha, point, precision).stat().st_size
    from keras_janus.export.metadata import DESCRIPTION_FILE

    told = json.loads(zipfile.Path(out, DESCRIPTION_FILE).read_bytes())
    part = variant or (
        f"blocks 1 to {point}" if told["point"] <= told["num_layers"] else "the whole model"
    )
    say(f"Wrote {out}: {part}, with {precision or 'float32'} weights, in {size / 1e6:.1f} MB.")

"""`keras-janus export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.common import DeviceOut


class Quantize(StrEnum):
    INT8 = "int8"
    NONE = "none"


def export(
    model: Annotated[str, typer.Argument(help="A hub id, a checkpoint folder or a .keras file.")],
    out: Annotated[Path, typer.Option(help="The bundle folder to write.")],
    quantize: Annotated[Quantize, typer.Option(help="The edge's weights.")] = Quantize.INT8,
    device_out: DeviceOut = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="Makes SigLIP or CLIP a classifier: a file with a prompt on each line."),
    ] = None,
) -> None:
    """Write a bundle that serves every split point and schedule."""
    from keras_janus.bundle.device import check_device_folder, write_device_copy
    from keras_janus.bundle.folder import Bundle, check_destination
    from keras_janus.datasets.prompt_files import read_prompts

    check_destination(out)
    if device_out:
        check_device_folder(out, device_out)
    texts = read_prompts(prompts) if prompts else None
    from keras_janus.export.bundles import export_bundle, load_model

    precision = None if quantize is Quantize.NONE else quantize.value
    bundle = Bundle.open(export_bundle(load_model(model, texts), out, precision))
    size = (out / bundle.manifest.files["edge"].name).stat().st_size
    print(f"Wrote {out}. Its {precision or 'float32'} edge model takes {size / 1e6:.1f} MB.")
    if device_out:
        write_device_copy(bundle, device_out)
        print(f"Wrote {device_out}. There, install it with: pip install -r requirements.txt")

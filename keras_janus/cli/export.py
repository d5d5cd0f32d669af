"""`keras-janus export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.common import DeviceOut, Replace
from keras_janus.core.terminal import say


class Quantize(StrEnum):
    INT8 = "int8"
    NONE = "none"


def export(
    model: Annotated[
        str, typer.Argument(help="A hub id, a checkpoint folder, a .keras file or a bundle.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The bundle folder to write. A bundle's default is itself.")
    ] = None,
    quantize: Annotated[
        Quantize | None, typer.Option(help="The edge's weights. Default: int8, or a bundle's own.")
    ] = None,
    device_out: DeviceOut = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="Makes SigLIP or CLIP a classifier: a file with a prompt on each line."),
    ] = None,
    preprocessing: Annotated[
        str | None,
        typer.Option(help="How a Keras ViT's pixels are scaled: raw, unit, tf or torch."),
    ] = None,
    runtime: Annotated[
        str, typer.Option(help="onnx adds a file for ONNX Runtime to LiteRT's.")
    ] = "litert",
    replace: Replace = False,
) -> None:
    """Write a bundle that serves every split point and schedule, or add to one."""
    from keras_janus.api import Bundle
    from keras_janus.bundle.device import check_device_folder
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.bundle.writing import check_destination
    from keras_janus.runtime.registry import RUNTIMES, check_name, weights_role

    role = RUNTIMES[check_name(runtime)].role
    source = BundleFolder.open(model) if BundleFolder.is_at(model) else None
    if not (out or source):
        raise ValueError(f"--out must name the folder to write, as {model} is not a bundle")
    if source and prompts:
        raise ValueError(f"--prompts needs a SigLIP or CLIP checkpoint. Received: {model}")
    if source and preprocessing:
        raise ValueError(f"A bundle keeps its preprocessing. Received: {preprocessing=}")
    if source and source.has(role) and not (out or quantize or device_out):
        raise ValueError(f"{model} is a bundle already: give --device-out, --out or a new runtime")
    out = out or Path(model)
    check_destination(out)
    if device_out:
        check_device_folder(out, device_out)
    precision = source.manifest.quantize if source else "int8"
    if quantize:
        precision = None if quantize is Quantize.NONE else quantize.value

    if source:
        bundle = Bundle(model).export(out, quantize=precision, runtime=runtime, replace=replace)
    else:
        bundle = Bundle(_convert(model, prompts, preprocessing, out, precision, runtime, replace))
    written = BundleFolder.open(out).manifest
    if not source or source.manifest != written or not out.samefile(model):
        files = written.files
        size = sum(
            (out / files[x].name).stat().st_size for x in files.keys() & {role, weights_role(role)}
        )
        say(f"Wrote {out}. Its {precision or 'float32'} edge model takes {size / 1e6:.1f} MB.")
    if device_out:
        bundle.write_device_copy(device_out)
        say(f"Wrote {device_out}. There, install it with: pip install -r requirements.txt")


def _convert(
    model: str,
    prompts: Path | None,
    preprocessing: str | None,
    out: Path,
    precision: str | None,
    runtime: str,
    replace: bool,
) -> Path:
    from keras_janus.datasets.prompt_files import read_prompts

    texts = read_prompts(prompts) if prompts else None
    from keras_janus.export.bundles import export_bundle, load_model
    from keras_janus.export.stage_files import check_runtime

    check_runtime(runtime)
    return export_bundle(
        load_model(model, texts, preprocessing), out, precision, runtime=runtime, replace=replace
    )

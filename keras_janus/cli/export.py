"""`keras-janus export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.common import DeviceOut
from keras_janus.cli.terminal import say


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
    runtime: Annotated[
        str, typer.Option(help="onnx adds a file for ONNX Runtime to LiteRT's.")
    ] = "litert",
) -> None:
    """Write a bundle that serves every split point and schedule, or add to one."""
    from keras_janus.bundle.device import check_device_folder, write_device_copy
    from keras_janus.bundle.folder import Bundle
    from keras_janus.bundle.writing import check_destination, copy_bundle
    from keras_janus.datasets.prompt_files import read_prompts
    from keras_janus.runtime.registry import RUNTIMES, check_name

    source = Bundle.open(model) if Bundle.is_at(model) else None
    if source and prompts:
        raise ValueError(
            f"--prompts needs a SigLIP or CLIP checkpoint. Received: {model}"
        )
    if (
        source
        and not (out or quantize or device_out)
        and source.has(RUNTIMES[check_name(runtime)].role)
    ):
        raise ValueError(
            f"{model} is a bundle already. Give --device-out, --out, --quantize or a new --runtime."
        )
    if not (out or source):
        raise ValueError(f"--out must name the folder to write, as {model} is not a bundle")
    out, role = out or Path(model), RUNTIMES[check_name(runtime)].role
    check_destination(out)
    if device_out:
        check_device_folder(out, device_out)
    precision = source.manifest.quantize if source else "int8"
    if quantize:
        precision = None if quantize is Quantize.NONE else quantize.value

    if source and precision == source.manifest.quantize:
        bundle = source if out.resolve() == source.folder.resolve() else copy_bundle(source, out)
    else:
        texts = read_prompts(prompts) if prompts else None
        from keras_janus.export.bundles import check_runtime, export_bundle, load_model

        runtime = check_runtime("onnx" if source and source.has("onnx") else runtime)
        bundle = Bundle.open(
            export_bundle(load_model(model, texts), out, precision, runtime=runtime)
        )
    if not bundle.has(role):
        bundle.require("cloud")
        from keras_janus.export.bundles import add_runtime

        bundle = add_runtime(bundle, runtime)
    if bundle is not source:
        size = (out / bundle.manifest.files[role].name).stat().st_size
        say(f"Wrote {out}. Its {precision or 'float32'} edge model takes {size / 1e6:.1f} MB.")
    if device_out:
        write_device_copy(bundle, device_out)
        say(f"Wrote {device_out}. There, install it with: pip install -r requirements.txt")

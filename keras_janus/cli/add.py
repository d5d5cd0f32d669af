"""`keras-janus add`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, updated
from keras_janus.core.terminal import say


def add(
    bundle: BundleArgument,
    model: Annotated[
        str, typer.Argument(help="A hub id, a checkpoint folder, or a .keras or .h5 file.")
    ],
    labels: Annotated[
        Path | None, typer.Option(help="A text file that names its outputs, one a line.")
    ] = None,
    preprocessing: Annotated[
        str | None,
        typer.Option(help="For a Keras model that needs one: raw, unit, tf, torch or caffe."),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(help="Check its answers on this folder or list of images.")
    ] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
) -> None:
    """Add a cheaper network with the same classes, to answer first."""
    with updated(bundle, device_out) as opened:
        level = opened.add(
            model,
            labels=labels,
            preprocessing=preprocessing,
            images=images,
            file_column=file_column,
            label_column=label_column,
        )
    say(f"Added {level['variant']} to {bundle}. It does {level['cost']:.1%} of the model's work.")
    if level["images"]:
        say(
            f"It gives the model's answer for {level['agreement']:.1%} of {level['images']} images."
        )
    say("Next, run `calibrate`, and then `classify` with `--mean-cost`.")

"""`keras-janus finetune`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.core.checks import positive_number, share
from keras_janus.core.files import check_output_file, output_file, staged
from keras_janus.core.terminal import say


def finetune(
    images: Annotated[Path, typer.Option(help="A folder for each class, or a labelled CSV.")],
    out: Annotated[Path, typer.Option(help="The .keras file to write.")],
    model: Annotated[
        str | None,
        typer.Argument(help="A hub id, checkpoint folder or .keras file. Default: SigLIP-B/16."),
    ] = None,
    validation: Annotated[
        Path | None,
        typer.Option(help="Held-out images. Default: the validation split, or a tenth."),
    ] = None,
    cost: Annotated[
        float | None, typer.Option(help="Train pruned, to at most this share of the work.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="The most time to take.")] = 30,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
) -> None:
    """Train a classifier for your own classes. Run it again to resume."""
    started = time.monotonic()
    from keras_janus.training.classes import read_labelled

    positive_number("--minutes", minutes)
    if cost is not None:
        share("--cost", cost)
    check_output_file("--out", out, [Path(x) for x in (model, images, validation) if x])
    if out.suffix != ".keras":
        raise ValueError(f"--out must end in .keras. Received: {out}")
    data = read_labelled(images, validation, file_column=file_column, label_column=label_column)
    with staged(out.parent) as probe:  # Half an hour later is too late to find it unwritable.
        probe.touch()
    from keras_janus.training.finetune import trained_classifier

    with (
        trained_classifier(model, data, cost, minutes, started, say) as classifier,
        output_file(out, ".keras") as scratch,
    ):
        classifier.save(scratch)
    say(f"Wrote {out}. Next: keras-janus export {out} --out bundle")

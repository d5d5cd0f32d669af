"""`keras-janus distill`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, Replace, print_table, task_of, updated
from keras_janus.core.checks import positive_number
from keras_janus.core.terminal import cost_text, say


def distill(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. It needs no labels.")],
    cost: Annotated[
        list[float] | None,
        typer.Option(
            help="A level's share of the work, without --student. Repeatable. "
            "Default: 0.5, 0.35, 0.3, 0.25."
        ),
    ] = None,
    student: Annotated[
        str | None,
        typer.Option(
            help="Train this cheaper network: a hub id, a checkpoint folder or a .keras file."
        ),
    ] = None,
    preprocessing: Annotated[
        str | None,
        typer.Option(help="For a Keras student that needs one: raw, unit, tf, torch or caffe."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to take.")] = 45,
    replace: Replace = False,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
) -> None:
    """Add cheap levels, trained to imitate the model on your images. Run it again to resume."""
    positive_number("--minutes", minutes)
    with updated(bundle, device_out) as opened:
        rows = opened.distill(
            images,
            cost=cost,
            student=student,
            preprocessing=preprocessing,
            minutes=minutes,
            replace=replace,
            file_column=file_column,
            label_column=label_column,
        )
        task, shares = task_of(bundle), ("agreement", "agreement_at_least", "before")
        print(f"On {rows[0]['images']} held-out images:\n")
        print_table(
            ["Model", "Cost", task.heading, "At least", "Before", "Kept"],
            (
                [
                    row["variant"],
                    cost_text(row["cost"]),
                    *(task.figure(row[key]) for key in shares),
                    "yes" if row["kept"] else "no",
                ]
                for row in rows
            ),
        )
        print("\n`Before` is the best that the bundle did at that cost.")
        print("Images that the model itself was trained on inflate these figures.")
        if student is not None and not rows[0]["kept"]:
            raise ValueError(
                "The student hardly agrees with the model, or is no closer to it than what "
                f"{bundle} has at its cost, so it is unchanged. More --minutes go on with this "
                "training. Or try more images, or check --preprocessing and the labels."
            )
        if not any(row["kept"] for row in rows):
            raise ValueError(
                f"No trained level beat what {bundle} has at its cost, so it is unchanged. More "
                "--minutes go on with this training. Or try more images, or a lower cost."
            )
    say(f"Distilled {bundle}.")
    if student is not None:
        say("Next, run `calibrate` on other images, and then `classify` with `--mean-cost`.")

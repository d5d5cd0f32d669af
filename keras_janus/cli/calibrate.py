"""`keras-janus calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, Threads, print_table, task_of, updated
from keras_janus.cli.runtimes import Runtime
from keras_janus.core.terminal import cost_text, say


def calibrate(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. Labels are optional.")],
    max_images: Annotated[int, typer.Option(min=4, help="The most images to use.")] = 400,
    minutes: Annotated[
        float, typer.Option(min=0, help="Measure as many images as fit in this time, 200 at least.")
    ] = 4.5,
    codecs: Annotated[
        str,
        typer.Option(
            help="Codecs matter only with a server. `quick` tries them on 48 images, `all` on "
            "every image, and `none` skips them."
        ),
    ] = "quick",
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
    runtime: Runtime = "auto",
    threads: Threads = None,
) -> None:
    """Measure each level and codec on your images. Run it again to resume."""
    with updated(bundle, device_out) as opened:
        found = opened.calibrate(
            images,
            max_images=max_images,
            minutes=minutes,
            codecs=codecs,
            file_column=file_column,
            label_column=label_column,
            runtime=runtime,
            threads=threads,
        )
    task = task_of(bundle)
    headings = [task.heading, "At least", "Images"]

    def figures(row: dict[str, Any]) -> list[str]:
        shares = row["agreement"], row["agreement_at_least"]
        return [*map(task.figure, shares), str(row["images"] or "-")]

    print("Levels. `At least` holds with 95% confidence.\n")
    print_table(
        ["Model", "Cost", *headings, "Top-1"],
        (
            [x["variant"] or "exported", cost_text(x["cost"]), *figures(x), task.figure(x["top1"])]
            for x in found["levels"]
        ),
    )
    if found["cascades"]:
        print("\nCascades, each the best of many on these images, and so a little overestimated.\n")
        shares = "second_share", "agreement", "top1"
        print_table(
            [
                "--mean-cost",
                "First",
                "Its cost",
                "Second's",
                "Second passes",
                task.heading,
                "Top-1",
            ],
            (
                [
                    f"{x['mean_cost']:g}",
                    x["variant"] or "exported",
                    *(cost_text(x[key]) for key in ("first_cost", "second_cost")),
                    *(task.figure(x[key]) for key in shares),
                ]
                for x in found["cascades"]
            ),
            text=2,
        )
    if found["codecs"]:
        print("\nCodecs, for sending frames to a server.\n")
        print_table(
            ["Codec", "Point", "Bytes a token or image", *headings],
            (
                [x["codec"], str(x["point"]), f"{x['bytes']:.0f}", *figures(x)]
                for x in found["codecs"]
            ),
        )
    print("\nOn images that the model itself was trained on, these figures are overestimates.")
    say(f"Calibrated {bundle}.")

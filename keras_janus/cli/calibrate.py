"""`keras-janus calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, Threads, print_table
from keras_janus.core.progress import track


def calibrate(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. Labels are optional.")],
    max_images: Annotated[int, typer.Option(min=4, help="The most images to use.")] = 400,
    minutes: Annotated[float, typer.Option(min=0, help="About the longest it may take.")] = 16.0,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
    threads: Threads = None,
) -> None:
    """Search pruning schedules and fit the codec. Run it again to resume."""
    from keras_janus.bundle.device import check_device_folder, write_device_copy
    from keras_janus.bundle.folder import Bundle
    from keras_janus.core.schedule import relative_cost, token_counts
    from keras_janus.datasets.image_lists import load_samples
    from keras_janus.measuring.calibrate import calibrate

    opened = Bundle.open(bundle)
    if device_out:
        check_device_folder(bundle, device_out)
    samples = load_samples(
        images,
        opened.manifest,
        max_images,
        track,
        file_column=file_column,
        label_column=label_column,
    )
    done, geometry = (
        calibrate(opened, samples, minutes, threads, track),
        opened.manifest.geometry,
    )
    print(f"Measured on {done.held_out} images held out from the search:\n")
    print_table(
        ["Tokens after each block", "Cost", "Agreement", "Top-1"],
        (
            [
                " ".join(map(str, token_counts(rung.schedule, geometry)[1:])),
                f"{relative_cost(rung.schedule, geometry):.2f}",
                f"{rung.quality.agreement:.1%}",
                "-" if top1 is None else f"{top1:.1%}",
            ]
            for rung, top1 in zip(done.accuracy.ladder, done.top1, strict=True)
        ),
    )
    print()
    print_table(
        ["Codec", "Point", "Bytes a token or image", "Agreement"],
        (
            [
                record.codec,
                str(record.point),
                f"{record.size:.0f}",
                f"{record.quality.agreement:.1%}",
            ]
            for record in done.accuracy.codecs
        ),
    )
    if device_out:
        write_device_copy(done.bundle, device_out)
    print(f"\nCalibrated {bundle}. Restart its server to use the fitted codec.")

"""`keras-janus calibrate`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, Threads, print_table
from keras_janus.cli.runtimes import Runtime
from keras_janus.core.outputs import agreement_name, figure
from keras_janus.core.progress import track
from keras_janus.core.quality import Quality
from keras_janus.core.terminal import say


def calibrate(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. Labels are optional.")],
    max_images: Annotated[int, typer.Option(min=4, help="The most images to use.")] = 400,
    minutes: Annotated[
        float, typer.Option(min=0, help="Measure as many images as fit in this time, 200 at least.")
    ] = 4.5,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
    runtime: Runtime = "auto",
    threads: Threads = None,
) -> None:
    """Measure each level and codec on your images. Run it again to resume."""
    from keras_janus.bundle.calibration import read_accuracy
    from keras_janus.bundle.device import check_device_folder, write_device_copy
    from keras_janus.bundle.folder import Bundle
    from keras_janus.datasets.image_lists import load_samples
    from keras_janus.measuring.calibrate import calibrate, unseen_if_enough

    opened = Bundle.open(bundle)
    if device_out:
        check_device_folder(bundle, device_out)
    load = partial(
        load_samples,
        images,
        opened.manifest,
        track=track,
        file_column=file_column,
        label_column=label_column,
    )
    samples = unseen_if_enough(opened, load, max_images)
    done = calibrate(opened, samples, minutes, threads, track, runtime)
    accuracy, kind = read_accuracy(done), done.manifest.output_kind
    headings = [agreement_name(kind), "At least", "Images"]

    def figures(quality: Quality) -> list[str]:
        shares = quality.agreement, quality.at_least
        return [*(figure(share, kind) for share in shares), str(quality.images or "-")]

    print("Levels. `At least` holds with 95% confidence.\n")
    print_table(
        ["Model", "Cost", *headings, "Top-1"],
        (
            [
                level.variant or "exported",
                f"{level.cost:.2f}",
                *figures(level.quality),
                figure(level.top1, kind),
            ]
            for level in accuracy.levels
        ),
    )
    print()
    print_table(
        ["Codec", "Point", "Bytes a token or image", *headings],
        ([x.codec, str(x.point), f"{x.size:.0f}", *figures(x.quality)] for x in accuracy.codecs),
    )
    if device_out:
        write_device_copy(done, device_out)
    print("\nImages that the model itself was trained on flatter these figures.")
    say(f"Calibrated {bundle}. Restart its server to use the fitted codec.")

"""`keras-janus distill`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn
from keras_janus.cli.common import BundleArgument, DeviceOut, print_table
from keras_janus.core.checks import positive_number
from keras_janus.core.outputs import agreement_name, figure
from keras_janus.core.terminal import say

_DEFAULT_COSTS = (0.3, 0.25)
_DEFAULT_MILDER = (0.5, 0.35)  # The first student, merging less, with no further training.


def distill(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. It needs no labels.")],
    cost: Annotated[
        list[float] | None,
        typer.Option(
            help="A level's share of the work. Repeatable. Default: 0.5, 0.35, 0.3, 0.25."
        ),
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to take.")] = 45,
    file_column: FileColumn = None,
    device_out: DeviceOut = None,
) -> None:
    """Add cheap levels, trained to imitate the model on your images. Run it again to resume."""
    started = time.monotonic()
    from keras_janus.bundle.device import check_device_folder, write_device_copy
    from keras_janus.bundle.folder import Bundle
    from keras_janus.core.config import ViTConfig
    from keras_janus.datasets.data_set import read_data_set
    from keras_janus.training.layout import check_cost

    positive_number("--minutes", minutes)
    opened = Bundle.open(bundle)
    config = ViTConfig(**opened.manifest.architecture)
    costs = [check_cost(config, each) for each in cost or _DEFAULT_COSTS]
    if device_out:
        check_device_folder(bundle, device_out)
    videos = len(config.image_shape) == 4
    data = read_data_set(images, videos=videos, file_column=file_column, label_column="none")
    from keras_janus.training.bundles import distill_bundle

    milder = () if cost else _DEFAULT_MILDER
    done, verdicts = distill_bundle(opened, data, costs, minutes, started, milder)
    kind, rows = done.manifest.output_kind, []
    for verdict in verdicts:
        level = verdict.level
        shares = level.quality.agreement, level.quality.at_least, verdict.rival.agreement
        cells = [str(level.variant), f"{level.cost:.2f}", *(figure(x, kind) for x in shares)]
        rows.append([*cells, "yes" if verdict.kept else "no"])
    print(f"On {verdicts[0].rival.images} held-out images:\n")
    print_table(["Model", "Cost", agreement_name(kind), "At least", "Before", "Kept"], rows)
    print("\n`Before` is the best that the bundle did at that cost.")
    print("Images that the model itself was trained on flatter these figures.")
    if not any(verdict.kept for verdict in verdicts):
        raise ValueError(
            f"No trained level beat what {bundle} has at its cost, so it is unchanged. "
            "Try more minutes, more images or a lower cost."
        )
    if device_out:
        write_device_copy(done, device_out)
    say(f"Distilled {bundle}.")

"""`keras-janus teach`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import AsJson, BundleArgument, DeviceOut, Threads, print_table, updated
from keras_janus.cli.regions import parse_regions
from keras_janus.core.task import SOFTMAX
from keras_janus.core.terminal import say

logger = logging.getLogger("keras_janus")

_MOST_SHOWN = 100


def teach(
    bundle: BundleArgument,
    images: Annotated[
        Path | None, typer.Option(help="A folder for each class, or a labelled CSV.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The class of all of --images, which may be one photo.")
    ] = None,
    region: Annotated[
        str | None, typer.Option(help="Learn only this part of each: L,T,R,B, as for `watch`.")
    ] = None,
    forget: Annotated[
        list[str] | None, typer.Option(help="Delete this label's lessons. May be repeated.")
    ] = None,
    forget_images: Annotated[
        Path | None, typer.Option(help="Delete the lessons of this photo, or of this folder's.")
    ] = None,
    known: Annotated[
        Path | None,
        typer.Option(help="Labelled photos of a classifier's own classes, if it asks for them."),
    ] = None,
    copy_to: Annotated[
        Path | None, typer.Option(help="Write the lessons' pictures here, as class folders.")
    ] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    device_out: DeviceOut = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Add classes and corrections, without TensorFlow. The bundle keeps a copy of each picture."""
    if not (images or known or forget or forget_images or copy_to):
        raise ValueError("Give --images, --forget, --forget-images, --known or --copy-to")
    if (images or known) and (forget or forget_images):
        raise ValueError("--forget goes in a command of its own, without --images or --known")
    if not images and (region or label is not None):
        raise ValueError("--label and --region describe --images, which is missing")
    tell = logger.info if as_json else say
    part = next(iter(parse_regions([region]).values())) if region else None
    with updated(bundle, device_out) as opened:
        if images or known:
            rows = opened.teach(
                images,
                label=label,
                region=part,
                known=known,
                file_column=file_column,
                label_column=label_column,
                threads=threads,
            )
            print(*map(json.dumps, rows), sep="\n") if as_json else _print_classes(rows)
        if copy_to:
            tell(f"Wrote {opened.write_lessons(copy_to)} pictures to {copy_to}.")
        if forget or forget_images:
            count = opened.forget(*forget or (), images=forget_images)
            tell(f"Deleted {count} {'lesson' if count == 1 else 'lessons'}, with any pictures.")


def _print_classes(rows: list[dict[str, Any]]) -> None:
    print("Classes, the weakest first. `Right` is for photos that were left out in turn.\n")
    shown = sorted(rows, key=lambda x: (not x["lessons"], x["recall"] or 0))[:_MOST_SHOWN]
    print_table(
        ["Class", "Taken for", "Lessons", "Photos", "Right"],
        (
            [
                x["label"],
                x["taken_for"] or "",
                *(str(x[key]) for key in ("lessons", "photos")),
                SOFTMAX.figure(x["recall"]),
            ]
            for x in shown
        ),
        text=2,
    )
    if len(rows) > len(shown):
        print(f"And {len(rows) - len(shown)} more, which --json prints.")
    if tried := [x for x in rows if x["recall"] is not None]:
        right = sum(x["recall"] * x["photos"] for x in tried) / sum(x["photos"] for x in tried)
        print(f"\nIn all, {right:.1%} were right. Photos of one session overstate that.")

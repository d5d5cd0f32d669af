"""`keras-janus evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.client_options import KnownShare
from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table, task_of
from keras_janus.cli.runtimes import Providers, Runtime


def evaluate(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. Labels are optional.")],
    cost: Annotated[
        list[float] | None,
        typer.Option(help="Only the level that `classify --cost` takes. May be repeated."),
    ] = None,
    mean_cost: Annotated[
        list[float] | None,
        typer.Option(help="Run the cascade of `classify --mean-cost`. May be repeated."),
    ] = None,
    unknown: Annotated[
        Path | None, typer.Option(help="Photos of no class: report the share that is refused.")
    ] = None,
    known_share: KnownShare = None,
    predictions: Annotated[Path | None, typer.Option(help="Write each answer to this CSV.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page here.")] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    runtime: Runtime = "auto",
    provider: Providers = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure each level's accuracy and time. The bundle is not changed."""
    from keras_janus.api import Bundle
    from keras_janus.evaluation.evaluate import table

    rows = Bundle(bundle).evaluate(
        images,
        cost=cost,
        mean_cost=mean_cost,
        unknown=unknown,
        known_share=known_share,
        predictions=predictions,
        report=report,
        file_column=file_column,
        label_column=label_column,
        runtime=runtime,
        providers=provider or (),
        threads=threads,
    )
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    print(
        "{images} images, {labelled} with labels. Brackets are 95% intervals.\n".format(**rows[0])
    )
    print_table(*table(rows, task_of(bundle)))

"""`keras-janus evaluate`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.files import check_output_file
from keras_janus.core.progress import track

logger = logging.getLogger("keras_janus")


def evaluate(
    bundle: BundleArgument,
    images: Annotated[Path, typer.Option(help="A folder, or a CSV of files. Labels are optional.")],
    cost: Annotated[
        list[float] | None,
        typer.Option(help="Only the level that `classify --cost` takes. May be repeated."),
    ] = None,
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
    from keras_janus.bundle.calibration import read_accuracy
    from keras_janus.bundle.folder import Bundle
    from keras_janus.core.defaults import level_for_cost
    from keras_janus.datasets.image_lists import labelled_entries
    from keras_janus.measuring.evaluate import evaluate
    from keras_janus.measuring.measure import Bench
    from keras_janus.measuring.predictions import write_predictions
    from keras_janus.runtime.profiles import edge_engine

    opened = Bundle.open(bundle)
    manifest, levels = opened.manifest, read_accuracy(opened).levels
    if cost:
        levels = tuple(level_for_cost(levels, manifest.geometry, most) for most in cost)
    if predictions and manifest.output_kind == "embedding":
        raise ValueError(
            f"--predictions needs a classifier, and {bundle} holds an embedding model. "
            "`keras-janus classify --json` prints its vectors."
        )
    if report:  # A device lacks Matplotlib, and should learn so before the work.
        from keras_janus.measuring.report import write_report
    entries, truths = labelled_entries(images, manifest, file_column, label_column)
    inputs = [images, *opened.paths, *(entry.path for entry in entries)]
    for flag, path in (("--predictions", predictions), ("--report", report)):
        if path:
            check_output_file(flag, path, inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
    if predictions and report and predictions.resolve() == report.resolve():
        raise ValueError(f"--predictions and --report need a file each. Received twice: {report}")

    bench = Bench(manifest, edge_engine(opened, runtime, threads, provider or (), rough=True)[0])
    found = evaluate(bench, levels, entries, truths, track)
    if as_json:
        print(*(json.dumps(found.figures(answers)) for answers in found.answers), sep="\n")
    else:
        labelled = found.figures(found.answers[0])["labelled"]
        print(f"{len(found.entries)} images, {labelled} with labels. Brackets are 95% intervals.\n")
        print_table(*found.table())
    if predictions:
        write_predictions(predictions, found)
        logger.info("Wrote %s", predictions)
    if report:
        write_report(report, bundle.resolve().name, found)
        logger.info("Wrote %s", report)

"""`keras-janus simulate`."""

import itertools
import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import DecimalMark, FileColumn, LabelColumn, RateColumn, TimeColumn
from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table
from keras_janus.core.terminal import say

logger = logging.getLogger("keras_janus")


def simulate(
    bundle: BundleArgument,
    trace: Annotated[list[Path], typer.Option(help="A network trace. May be repeated.")],
    deadline_ms: Annotated[list[float], typer.Option(help="A deadline. May be repeated.")],
    images: Annotated[
        Path | None,
        typer.Option(help="A CSV of files and labels, or a folder. Optional with --latency-only."),
    ] = None,
    server_load: Annotated[
        float, typer.Option(help="The share of the server that other work takes.")
    ] = 0.2,
    cloud_speedup: Annotated[
        float, typer.Option(help="The cloud's speed over this machine's.")
    ] = 1,
    edge_slowdown: Annotated[float, typer.Option(help="The edge's time over this machine's.")] = 1,
    frames: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="Frames for each trace and deadline.")
    ] = 800,
    max_images: Annotated[int, typer.Option(min=1, help="The most images to use.")] = 400,
    latency_only: Annotated[
        bool, typer.Option("--latency-only", help="Skip accuracy, as for random weights.")
    ] = False,
    rtt_ms: Annotated[
        float | None, typer.Option(min=0, help="The round trip. Default: the pings, or else 40.")
    ] = None,
    interval_ms: Annotated[
        float | None, typer.Option(help="The step of samples without times. Default: 100.")
    ] = None,
    time_unit: Annotated[str | None, typer.Option(help="us, ms, s or min.")] = None,
    rate_unit: Annotated[str | None, typer.Option(help="Such as Mbit/s, kbps or MB/s.")] = None,
    decimal_mark: DecimalMark = None,
    time_column: TimeColumn = None,
    rate_column: RateColumn = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    mean_cost: Annotated[
        float | None, typer.Option(help="Also compare the cascade of this mean cost.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page here.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Compare scheduling policies on network traces."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.bundle.shot import Shot
    from keras_janus.core.clock import check_deadline
    from keras_janus.core.files import check_output_file, write_atomically
    from keras_janus.datasets.image_lists import Sample, list_images, load_samples
    from keras_janus.runtime.profiler import sample_pixels
    from keras_janus.simulation.comparison import Assumptions, Comparison, policy_table
    from keras_janus.simulation.traces.files import pings_beside, read_trace
    from keras_janus.simulation.traces.tables import Units
    from keras_janus.teaching.heads import Heads

    opened, units = (
        BundleFolder.open(bundle),
        Units(time_unit, rate_unit, interval_ms, decimal_mark),
    )
    assumptions = Assumptions(
        cloud_speedup, edge_slowdown, frames, latency_only, server_load, mean_cost
    )
    for deadline in deadline_ms:
        check_deadline(deadline)
    if images is None and not latency_only:
        raise ValueError("Give --images, or --latency-only to do without accuracy")
    columns = {"file_column": file_column, "label_column": label_column}
    if report:
        videos = opened.manifest.takes_video
        listed = (
            [images, *(x.path for x in list_images(images, videos=videos, **columns))]
            if images
            else []
        )
        pings = filter(None, map(pings_beside, trace))
        check_output_file("--report", report, [*trace, *pings, *listed, *opened.paths])
    sources = []
    for path in trace:
        try:
            sources.append(
                read_trace(path, units, rtt_ms, time_column=time_column, rate_column=rate_column)
            )
        except ValueError as error:
            logger.error("%s", error)
            continue
        logger.info("%s: %s", path, sources[-1].understood)
        for warning in sources[-1].warnings:
            logger.warning("%s: %s", path, warning)
    if not sources:
        raise typer.Exit(1)
    if images:
        samples = load_samples(
            images,
            Heads.read(opened).manifest,
            max_images,
            file_column=file_column,
            label_column=label_column,
        )
    else:
        samples = [
            Sample("noise", Shot(sample_pixels(opened.manifest.image_shape), opened.manifest))
        ]
    if not latency_only and any(sample.label is None for sample in samples):
        logger.info("An image without a label goes by its agreement with the unpruned model")
    comparison = Comparison(opened, samples, assumptions, threads)
    logger.info(
        "Simulated edge plans take %.1f to %.1f ms",
        comparison.fastest_edge_ms,
        comparison.unpruned_edge_ms,
    )
    replays = comparison.replays(sources, deadline_ms)
    for (name, deadline), cell in itertools.groupby(
        replays, lambda r: (r.source.name, r.deadline_ms)
    ):
        if as_json:
            print(
                *(json.dumps(replay.metrics | replay.source.summary) for replay in cell), sep="\n"
            )
        else:
            say()
            say(f"{name} at {deadline:g} ms (simulated)")
            print_table(*policy_table([r.metrics for r in cell]))
    if report:
        from keras_janus.simulation.reports import comparison_page

        write_atomically(report, comparison_page(bundle.resolve().name, comparison, replays))
        logger.info("Wrote %s", report)
    raise typer.Exit(int(len(sources) < len(trace)))

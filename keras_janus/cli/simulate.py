"""`keras-janus simulate`."""

import itertools
import json
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.columns import DecimalMark, FileColumn, LabelColumn, RateColumn, TimeColumn
from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table
from keras_janus.core.terminal import say


def simulate(
    bundle: BundleArgument,
    deadline_ms: Annotated[list[float], typer.Option(help="A deadline. May be repeated.")],
    trace: Annotated[
        list[Path] | None, typer.Option(help="A network trace. May be repeated.")
    ] = None,
    mbps: Annotated[
        list[float] | None,
        typer.Option(help="A constant link's Mbit/s, in place of --trace. May be repeated."),
    ] = None,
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
        float | None, typer.Option(help="The step of samples without times.")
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
    """Compare scheduling policies on network traces, or on a constant link."""
    from keras_janus.api import Bundle
    from keras_janus.evaluation.comparison import policy_table

    rows = Bundle(bundle).simulate(
        deadline_ms=deadline_ms,
        mbps=mbps,
        trace=trace,
        images=images,
        latency_only=latency_only,
        rtt_ms=rtt_ms,
        cloud_speedup=cloud_speedup,
        edge_slowdown=edge_slowdown,
        server_load=server_load,
        frames=frames,
        max_images=max_images,
        mean_cost=mean_cost,
        report=report,
        interval_ms=interval_ms,
        time_unit=time_unit,
        rate_unit=rate_unit,
        decimal_mark=decimal_mark,
        time_column=time_column,
        rate_column=rate_column,
        file_column=file_column,
        label_column=label_column,
        threads=threads,
        skip_unreadable=True,
    )
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        for cell, same in itertools.groupby(rows, lambda row: (row["trace"], row["deadline_ms"])):
            say()
            say("{} at {:g} ms (simulated)".format(*cell))
            print_table(*policy_table(list(same)))
    skipped = set(map(str, trace or ())) - {row["trace"] for row in rows}
    raise typer.Exit(int(bool(skipped)))

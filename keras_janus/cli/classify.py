"""`keras-janus classify`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_janus.cli import client_options as options
from keras_janus.cli.columns import FileColumn, LabelColumn
from keras_janus.cli.common import AsJson, BundleArgument, Threads
from keras_janus.cli.regions import RegionOption, parse_regions
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.terminal import say

if TYPE_CHECKING:
    from keras_janus.edge.files import FileClassifier, Item

logger = logging.getLogger("keras_janus")


def classify(
    bundle: BundleArgument,
    inputs: Annotated[
        list[Path], typer.Argument(help="Images, videos, folders, or lists of files.")
    ],
    server: options.Server = None,
    deadline_ms: options.Deadline = None,
    cost: options.Cost = None,
    mean_cost: options.MeanCost = None,
    offload: options.Offload = "auto",
    min_agreement: options.MinAgreement = None,
    known_share: options.KnownShare = None,
    point: Annotated[
        int | None,
        typer.Option(help="Force the split point. With no server, both halves run here."),
    ] = None,
    alpha: options.Alpha = None,
    policy: options.Policy = "adaptive",
    fallback: options.Fallback = "race",
    allow_images: options.AllowImages = True,
    codec: options.Codec = None,
    ca_file: options.CaFile = None,
    clips: Annotated[int, typer.Option(min=1, help="Clips that a video model averages.")] = 10,
    fps: Annotated[
        float | None,
        typer.Option(min=1e-6, help="Frames a second that an image model takes from a video."),
    ] = None,
    region: RegionOption = None,
    predictions: Annotated[
        Path | None,
        typer.Option(help="Write the answers to this CSV, on all cores. The same command resumes."),
    ] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    runtime: Runtime = "auto",
    providers: Providers = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Classify files or folders. A server's bearer token comes from $KERAS_JANUS_TOKEN."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.core.threads import resolve_threads
    from keras_janus.edge.files import FileClassifier
    from keras_janus.edge.options import Rules

    rules = Rules(
        policy, point, alpha, min_agreement, allow_images, codec, fallback, cost, offload, mean_cost
    )
    regions, columns = parse_regions(region), (file_column, label_column)
    manifest, failed = BundleFolder.open(bundle).manifest, False
    both_halves = server is None and point not in (None, manifest.geometry.edge_only)
    if both_halves:  # The cut is then lossless by default.
        rules = replace(rules, codec=(codec or "float32") if point else "lzw")
    unfit = {"--json": as_json, f"--fps {fps}": fps, f"--point {point} and no server": both_halves}
    if predictions and (flag := next(filter(unfit.get, unfit), None)):
        raise ValueError(
            f"--predictions writes a CSV row for each file and region. Received it with {flag}"
        )
    with options.open_client(
        bundle,
        server,
        rules,
        deadline_ms,
        ca_file,
        1 if predictions else threads,  # Its engine is then the first worker's.
        runtime,
        providers,
        both_halves,
        known_share=known_share,
    ) as client:
        if predictions:
            from keras_janus.evaluation.predictions import label_archive

            crew = client._crew(resolve_threads(threads))
            errors = label_archive(crew, inputs, predictions, regions, columns, clips)
            raise typer.Exit(int(errors > 0))
        files = FileClassifier(client._answer, manifest, regions, clips, fps)
        for item in (item for given in inputs for item in _items(files, given, file_column)):
            failed |= item.result is None
            if as_json:
                print(json.dumps(_record(item)))
            elif item.result is None:
                logger.error("%s", item.error)
            else:
                moment = "" if item.time_s is None else f" at {item.time_s:.2f} s"
                part = f", region {item.result.region}" if regions else ""
                say(f"{item.file}{moment}{part}: {options.summary(item.result)}")
    raise typer.Exit(int(failed))


def _items(files: "FileClassifier", given: Path, file_column: str | None) -> Iterator["Item"]:
    from keras_janus.edge.files import Item
    from keras_janus.media.folders import is_list

    paths = [given]
    try:
        if is_list(given):
            from keras_janus.datasets.list_files import list_entries

            paths = [entry.path for entry in list_entries(given, file_column, "none")]
    except (ValueError, OSError) as error:
        paths = []
        yield Item(given, error=str(error))
    for path in paths:
        yield from files.items(path)


def _record(item: "Item") -> dict[str, Any]:
    if item.result is None:
        return {"file": str(item.file), "error": item.error}
    moment = {} if item.time_s is None else {"time_s": item.time_s}
    part = {"region": item.result.region} if item.result.region else {}
    return {"file": str(item.file), **moment, **part, **options.record(item.result)}

"""`keras-janus classify`, with the client's options and output, which `watch` shares."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.common import (
    AsJson,
    BundlePath,
    CaFile,
    FileColumn,
    LabelColumn,
    Positional,
    Providers,
    Regions,
    Runtime,
    Threads,
    exact_number,
    option,
    parse_regions,
)
from keras_janus.core.terminal import say
from keras_janus.core.threads import resolve_threads
from keras_janus.edge.batch import FileClassifier, Item
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.media.folders import is_list

logger = logging.getLogger("keras_janus")

_SPEED = option(group="Speed and accuracy")
_SERVER = option(group="With a server")


@option(name="*")
@dataclass(frozen=True)
class ClientOptions:
    """The arguments of `Client` that are flags.

    Args:
        cost: Take the best level that does at most this share of the work, 0 to 1.
        mean_cost: Run the best cascade that does at most this share of the work on average.
        deadline_ms: The time allowed a frame.
        min_agreement: The least agreement with the unpruned model, 0 to 1.
        known_share: The share of known photos that are not called unknown. Default: 0.95.
        alpha: Force the paper's pruning level.
        policy: adaptive, or janus for the paper's scheduler.
        server: The URL of `keras-janus serve`. Its bearer token comes from $KERAS_JANUS_TOKEN.
        offload: auto, or unsure: answer first, and send only the close calls.
        point: Force the split point. With no server, `classify` runs both halves here.
        fallback: race or on_failure.
        allow_images: Whether pixels may be sent.
        codec: Force quant, float32 or lzw.
    """

    cost: Annotated[float | None, _SPEED] = None
    mean_cost: Annotated[float | None, _SPEED] = None
    deadline_ms: Annotated[float | None, _SPEED] = None
    min_agreement: Annotated[float | None, _SPEED] = None
    known_share: Annotated[float | None, _SPEED] = None
    alpha: Annotated[float | None, _SPEED] = None
    policy: Annotated[str, _SPEED] = "adaptive"
    server: Annotated[str | None, _SERVER] = None
    offload: Annotated[str, _SERVER] = "auto"
    point: Annotated[int | None, _SERVER, option(converter=exact_number)] = None
    fallback: Annotated[str, _SERVER] = "race"
    allow_images: Annotated[bool, _SERVER, option(negative="--no-images")] = True
    codec: Annotated[str | None, _SERVER] = None
    ca_file: Annotated[CaFile, _SERVER] = None
    runtime: Runtime = "auto"
    providers: Providers = ()
    threads: Threads = None


DEFAULT_CLIENT = ClientOptions()


def classify(
    bundle: BundlePath,
    /,
    *inputs: Annotated[Positional[Path], option(required=True)],
    region: Regions = (),
    predictions: Path | None = None,
    clips: Annotated[int, option(least=1, group="Videos")] = 10,
    fps: Annotated[float | None, option(least=1e-6, group="Videos")] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    options: ClientOptions = DEFAULT_CLIENT,
    as_json: AsJson = False,
) -> int:
    """A file that cannot be read does not stop the others, and makes the exit status 1.

    Args:
        inputs: Images, videos, folders, or lists of files.
        predictions: Write the answers to this CSV, on all cores. The same command resumes.
        clips: Clips that a video model averages.
        fps: Frames a second that an image model takes from a video.
    """
    regions, manifest, point = (
        parse_regions(region),
        BundleFolder.open(bundle).manifest,
        options.point,
    )
    both_halves = options.server is None and point not in (None, manifest.geometry.edge_only)
    if predictions:
        unfit = {
            "--json": as_json,
            f"--fps {fps}": fps,
            f"--point {point} and no server": both_halves,
        }
        if flag := next(filter(unfit.get, unfit), None):
            raise ValueError(
                f"--predictions writes a CSV row for each file and region. Received it with {flag}"
            )
        from keras_janus.evaluation.predictions import label_archive

        # The client's own engine is the first worker's.
        with Client(bundle, **vars(replace(options, threads=1))) as client:
            crew, columns = (
                client._batch(resolve_threads(options.threads)),
                (file_column, label_column),
            )
            return int(label_archive(crew, inputs, predictions, regions, columns, clips) > 0)
    failed = False
    with (
        _both_halves(bundle, options) if both_halves else Client(bundle, **vars(options)) as client
    ):
        files = FileClassifier(client._answer, manifest, regions, clips, fps)
        for given in inputs:
            for item in _items(files, given, file_column):
                failed |= item.result is None
                _print_item(item, as_json)
    return int(failed)


def _both_halves(bundle: Path, options: ClientOptions) -> Client:
    """The bundle's Keras model stands in for the server, and the cut is lossless by default."""
    from keras_janus.cloud.in_process import InProcess

    codec = (options.codec or "float32") if options.point else "lzw"
    return Client(bundle, transport=InProcess, **vars(replace(options, codec=codec)))


def _items(files: FileClassifier, given: Path, file_column: str | None) -> Iterator[Item]:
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


def _print_item(item: Item, as_json: bool) -> None:
    if item.result is None:
        if as_json:
            print(json.dumps({"file": str(item.file), "error": item.error}))
        else:
            logger.error("%s", item.error)
    elif as_json:
        time = {} if item.time_s is None else {"time_s": item.time_s}
        print(json.dumps({"file": str(item.file), **time, **record(item.result)}))
    else:
        moment = "" if item.time_s is None else f" at {item.time_s:.2f} s"
        part = f", region {item.result.region}" if item.result.region else ""
        say(f"{item.file}{moment}{part}: {summary(item.result)}")


def summary(result: Result) -> str:
    route = f"{result.answered_by}, {result.latency_ms:.0f} ms{', late' * result.late}"
    if result.bytes_sent:
        route += f", {result.bytes_sent:,} bytes"
        route += f" at point {result.plan.point}" * (result.plan.codec is not None)
    route += ", unsure" * (result.sure is False)
    if result.embedding is not None:
        return f"a vector of {len(result.embedding)} values, which --json prints ({route})"
    if result.unknown:  # A probability only compares the known classes, so it is left out.
        return f"unknown, nearest {result.label} ({route})"
    return f"{result.label} {result.top(1)[0]['probability']:.1%} ({route})"


def record(result: Result) -> dict[str, Any]:
    """A result as `--json` prints it."""
    return {
        **({"region": result.region} if result.region else {}),
        "label": result.label,
        "index": result.index,
        "top": result.top(),
        **({} if result.embedding is None else {"embedding": result.embedding.tolist()}),
        "point": result.plan.point,
        "alpha": result.plan.alpha,
        "cost": round(result.cost, 4),
        "variant": (result.fallback or result.plan).variant,
        "schedule": result.plan.schedule.get_config(),
        "codec": result.plan.codec,
        "answered_by": result.answered_by,
        "fell_back": result.fallback is not None,
        "expected_agreement": result.expected_agreement,
        "sure": result.sure,
        "unknown": result.unknown,
        "model": result.model,
        "bytes_sent": result.bytes_sent,
        "latency_ms": round(result.latency_ms, 2),
        "late": result.late,
        "stages_ms": {stage: round(ms, 2) for stage, ms in result.stages_ms.items()},
    }

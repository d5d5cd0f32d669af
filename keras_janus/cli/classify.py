"""`keras-janus classify`, with the client's options and output, which `watch` shares."""

import json
import logging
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
from keras_janus.edge.batch import FileClassifier
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.media.folders import find_inputs, is_list
from keras_janus.media.images import ImageError
from keras_janus.media.video import is_video, read_frames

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
    regions, point = parse_regions(region), options.point
    manifest = BundleFolder.open(bundle).manifest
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

        threads = resolve_threads(options.threads)
        # The client's own engine is the first worker's.
        with Client(bundle, **vars(replace(options, threads=1))) as client:
            batch, columns = client._batch(threads), (file_column, label_column)
            return int(label_archive(batch, inputs, predictions, regions, columns, clips) > 0)
    errors = 0
    with (
        _both_halves(bundle, options) if both_halves else Client(bundle, **vars(options)) as client
    ):
        files = FileClassifier(client._answer, manifest, regions, clips)
        for given in inputs:
            try:
                paths = _listed(given, file_column)
            except (ValueError, OSError) as error:
                errors += _print_error(given, error, as_json)
            else:
                errors += sum(_print_answers(files, path, fps, as_json) for path in paths)
    return int(errors > 0)


def _both_halves(bundle: Path, options: ClientOptions) -> Client:
    """The bundle's Keras model stands in for the server, and the cut is lossless by default."""
    from keras_janus.cloud.in_process import InProcess

    codec = (options.codec or "float32") if options.point else "lzw"
    return Client(bundle, transport=InProcess, **vars(replace(options, codec=codec)))


def _listed(given: Path, file_column: str | None) -> list[Path]:
    if not is_list(given):
        return [given]
    from keras_janus.datasets.list_files import list_entries

    return [entry.path for entry in list_entries(given, file_column, "none")]


def _print_answers(files: FileClassifier, given: Path, fps: float | None, as_json: bool) -> int:
    """Works through a folder one file at a time, and counts those that cannot be read."""
    takes_video, errors, path = files.manifest.takes_video, 0, None
    videos = True if takes_video else None if fps else False
    for path in find_inputs(given, videos) if given.is_dir() else [given]:
        try:
            by_frame = not takes_video and is_video(path)
            for seconds, source in read_frames(path, fps) if by_frame else [(None, path)]:
                for result in files.results(source):
                    _print_result(path, seconds, result, as_json)
        except (ImageError, ImportError) as error:
            errors += _print_error(path, error, as_json)
    if path is None:
        wanted = "videos" if takes_video else "images"
        return _print_error(given, f"{given} holds no {wanted}", as_json)
    return errors


def _print_result(path: Path, seconds: float | None, result: Result, as_json: bool) -> None:
    if as_json:
        time = {} if seconds is None else {"time_s": seconds}
        print(json.dumps({"file": str(path), **time, **record(result)}))
    else:
        moment = "" if seconds is None else f" at {seconds:.2f} s"
        part = f", region {result.region}" if result.region else ""
        say(f"{path}{moment}{part}: {summary(result)}")


def _print_error(path: Path, error: Exception | str, as_json: bool) -> int:
    """Returns 1, for the count of errors."""
    if as_json:
        print(json.dumps({"file": str(path), "error": str(error)}))
    else:
        logger.error("%s", error)
    return 1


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

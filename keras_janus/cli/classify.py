"""`keras-janus classify`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_janus.cli.common import AsJson, BundleArgument, Threads

if TYPE_CHECKING:
    from keras_janus.edge.files import Item
    from keras_janus.edge.result import Result


def classify(
    bundle: BundleArgument,
    inputs: Annotated[list[Path], typer.Argument(help="Images, videos or folders.")],
    server: Annotated[str | None, typer.Option(help="The URL of `keras-janus serve`.")] = None,
    deadline_ms: Annotated[float | None, typer.Option(help="The time allowed a frame.")] = None,
    point: Annotated[
        int | None,
        typer.Option(help="Force the split point. With no server, both halves run here."),
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="Force the paper's pruning level.")] = None,
    policy: Annotated[str, typer.Option(help="adaptive or janus.")] = "adaptive",
    fallback: Annotated[str, typer.Option(help="race or on_failure.")] = "race",
    min_agreement: Annotated[
        float | None, typer.Option(help="The least agreement with the unpruned model, 0 to 1.")
    ] = None,
    allow_images: Annotated[
        bool, typer.Option("--allow-images/--no-images", help="Whether pixels may be sent.")
    ] = True,
    codec: Annotated[str | None, typer.Option(help="Force quant, float32 or lzw.")] = None,
    ca_file: Annotated[Path | None, typer.Option(help="The authority of an https server.")] = None,
    clips: Annotated[int, typer.Option(min=1, help="Clips that a video model averages.")] = 10,
    fps: Annotated[
        float | None,
        typer.Option(min=1e-6, help="Frames a second that an image model takes from a video."),
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Classify files or folders. A server's bearer token comes from $KERAS_JANUS_TOKEN."""
    from keras_janus.bundle.folder import Bundle
    from keras_janus.edge.client import Client
    from keras_janus.edge.files import FileClassifier
    from keras_janus.planning.options import Rules

    manifest, failed = Bundle.open(bundle).manifest, False
    with ExitStack() as stack:
        if server is None and point not in (None, manifest.geometry.edge_only):
            from keras_janus.cloud.in_process import InProcessSplit

            rules = Rules(policy, point, alpha, min_agreement, allow_images, codec)
            run = InProcessSplit(bundle, rules, threads, deadline_ms).classify
        else:
            client = Client(
                bundle,
                server,
                deadline_ms=deadline_ms,
                policy=policy,
                point=point,
                alpha=alpha,
                fallback=fallback,
                min_agreement=min_agreement,
                allow_images=allow_images,
                ca_file=ca_file,
                threads=threads,
                codec=codec,
            )
            run = stack.enter_context(client).classify
        for item in FileClassifier(run, manifest, clips, fps).items(inputs):
            failed |= item.result is None
            if as_json:
                print(json.dumps(_record(item)))
            elif item.result is None:
                print(f"Error: {item.error}", file=sys.stderr)
            else:
                moment = "" if item.time_s is None else f" at {item.time_s:.2f} s"
                print(f"{item.file}{moment}: {_summary(item.result)}")
    raise typer.Exit(int(failed))


def _summary(result: "Result") -> str:
    route = f"{result.answered_by}, {result.latency_ms:.0f} ms{', late' * result.late}"
    if result.bytes_sent:
        route += f", {result.bytes_sent:,} bytes at point {result.plan.point}"
    return f"{result.label} {result.top(1)[0]['probability']:.1%} ({route})"


def _record(item: "Item") -> dict[str, Any]:
    result = item.result
    if result is None:
        return {"file": str(item.file), "error": item.error}
    return {
        "file": str(item.file),
        **({} if item.time_s is None else {"time_s": item.time_s}),
        "label": result.label,
        "index": result.index,
        "top": result.top(),
        "point": result.plan.point,
        "alpha": result.plan.alpha,
        "schedule": result.plan.schedule.get_config(),
        "codec": result.plan.codec,
        "answered_by": result.answered_by,
        "fell_back": result.fallback is not None,
        "bytes_sent": result.bytes_sent,
        "latency_ms": round(result.latency_ms, 2),
        "late": result.late,
        "stages_ms": {stage: round(ms, 2) for stage, ms in result.stages_ms.items()},
    }

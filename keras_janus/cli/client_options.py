"""The options of the commands that open a `Client`, and how they show its results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from keras_janus.edge.client import Client
    from keras_janus.edge.options import Rules
    from keras_janus.edge.result import Result

Server = Annotated[str | None, typer.Option(help="The URL of `keras-janus serve`.")]
Deadline = Annotated[float | None, typer.Option(help="The time allowed a frame.")]
Alpha = Annotated[float | None, typer.Option(help="Force the paper's pruning level.")]
Cost = Annotated[
    float | None,
    typer.Option(help="Take the best level that does at most this share of the work, 0 to 1."),
]
MeanCost = Annotated[
    float | None,
    typer.Option(help="Run the best cascade that does at most this share of the work on average."),
]
Policy = Annotated[str, typer.Option(help="adaptive or janus.")]
Offload = Annotated[
    str, typer.Option(help="auto, or unsure: answer first, and send only the close calls.")
]
Fallback = Annotated[str, typer.Option(help="race or on_failure.")]
MinAgreement = Annotated[
    float | None, typer.Option(help="The least agreement with the unpruned model, 0 to 1.")
]
AllowImages = Annotated[
    bool, typer.Option("--allow-images/--no-images", help="Whether pixels may be sent.")
]
Codec = Annotated[str | None, typer.Option(help="Force quant, float32 or lzw.")]
KnownShare = Annotated[
    float | None,
    typer.Option(help="The share of known photos that are not called unknown. Default: 0.95."),
]
CaFile = Annotated[Path | None, typer.Option(help="The authority of an https server.")]


def open_client(
    bundle: Path,
    server: str | None,
    rules: "Rules",
    deadline_ms: float | None,
    ca_file: Path | None,
    threads: int | None,
    runtime: str,
    providers: list[str] | None,
    in_process: bool = False,
    **options: Any,
) -> "Client":
    """With `in_process`, the bundle's Keras model stands in for the server."""
    from keras_janus.cloud.in_process import InProcessClient
    from keras_janus.edge.client import Client

    return (InProcessClient if in_process else Client)(
        bundle,
        server,
        deadline_ms=deadline_ms,
        ca_file=ca_file,
        threads=threads,
        runtime=runtime,
        providers=providers or (),
        **vars(rules),
        **options,
    )


def summary(result: "Result") -> str:
    route = f"{result.answered_by}, {result.latency_ms:.0f} ms{', late' * result.late}"
    if result.bytes_sent:
        route += f", {result.bytes_sent:,} bytes"
        route += f" at point {result.plan.point}" * (result.plan.codec is not None)
    route += ", unsure" * (result.sure is False)
    if result.embedding is not None:
        return f"a vector of {len(result.embedding)} values, which --json prints ({route})"
    likeliest = f"{result.label} {result.top(1)[0]['probability']:.1%}"
    return f"unknown, nearest {likeliest} ({route})" if result.unknown else f"{likeliest} ({route})"


def record(result: "Result") -> dict[str, Any]:
    """A result as `--json` prints it."""
    return {
        "label": result.label,
        "index": result.index,
        "top": result.top(),
        **({} if result.embedding is None else {"embedding": result.embedding.tolist()}),
        "point": result.plan.point,
        "alpha": result.plan.alpha,
        "cost": round((result.fallback or result.plan).cost, 4),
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

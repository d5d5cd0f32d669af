"""`keras-janus watch`."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from keras_janus.cli import client_options as options
from keras_janus.cli.common import AsJson, BundleArgument, Threads
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.terminal import printable, say

if TYPE_CHECKING:
    from keras_janus.edge.result import Result

logger = logging.getLogger("keras_janus")

_SOURCE = "A video, a camera's number or device, an RTSP or HTTP URL, or - for standard input."


def watch(
    bundle: BundleArgument,
    source: Annotated[str, typer.Argument(help=_SOURCE)],
    fps: Annotated[float | None, typer.Option(help="The most frames to take a second.")] = None,
    skip_unchanged: Annotated[
        bool, typer.Option("--skip-unchanged", help="Reuse the last answer while nothing moves.")
    ] = False,
    smooth_seconds: Annotated[
        float, typer.Option(help="Average the scores over about this long.")
    ] = 0,
    changes: Annotated[
        bool, typer.Option("--changes", help="Print only when the label changes.")
    ] = False,
    live: Annotated[
        bool | None,
        typer.Option(
            "--live/--no-live",
            help="Take only the newest frame. Default: unless it is a recording.",
        ),
    ] = None,
    server: options.Server = None,
    deadline_ms: options.Deadline = None,
    cost: options.Cost = None,
    mean_cost: options.MeanCost = None,
    offload: options.Offload = "auto",
    min_agreement: options.MinAgreement = None,
    known_share: options.KnownShare = None,
    point: Annotated[int | None, typer.Option(help="Force the split point.")] = None,
    alpha: options.Alpha = None,
    policy: options.Policy = "adaptive",
    fallback: options.Fallback = "race",
    allow_images: options.AllowImages = True,
    codec: options.Codec = None,
    ca_file: options.CaFile = None,
    runtime: Runtime = "auto",
    providers: Providers = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Follow a camera or a video. A server's bearer token comes from $KERAS_JANUS_TOKEN."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.planning.options import Rules

    rules = Rules(
        policy, point, alpha, min_agreement, allow_images, codec, fallback, cost, offload, mean_cost
    )
    if changes and BundleFolder.open(bundle).manifest.taught_kind == "embedding":
        raise ValueError(f"{bundle} holds an embedding model, which has no label for --changes")
    with options.open_client(
        bundle,
        server,
        rules,
        deadline_ms,
        ca_file,
        threads,
        runtime,
        providers,
        known_share=known_share,
        allow_other_model=True,
    ) as client:
        results = client.stream(
            source, fps=fps, skip_unchanged=skip_unchanged, smooth_seconds=smooth_seconds, live=live
        )
        shown = None
        with _totals() as totals, closing(results), _printer(as_json, changes) as show:
            for result in results:
                totals.update(
                    frames=1, reused=result.reused, dropped=result.dropped, sent=result.bytes_sent
                )
                if not changes or _answer(result) != shown:
                    shown = _answer(result)
                    show(result)


def _answer(result: "Result") -> tuple[int | None, list[bool]]:
    """A sigmoid model's answer also changes when an output crosses one half."""
    sides = (result.logits > 0).tolist() if result.output_kind == "sigmoid" else []
    return -1 if result.unknown else result.index, sides


@contextmanager
def _totals() -> Iterator[Counter[str]]:
    totals: Counter[str] = Counter()
    try:
        yield totals
    finally:
        if totals:
            line = (
                "{frames:,} answered, {reused:,} reused, {dropped:,} dropped, {sent:,} bytes sent"
            )
            logger.info("Frames: %s", line.format_map(totals))


@contextmanager
def _printer(as_json: bool, changes: bool) -> Iterator[Callable[["Result"], None]]:
    """On a terminal, one line is drawn again and again, unless each is worth keeping."""
    if as_json:
        yield lambda result: print(json.dumps(_record(result)))
    elif changes or not sys.stdout.isatty():
        yield lambda result: say(_line(result))
    else:
        from rich.live import Live
        from rich.text import Text

        with Live(redirect_stderr=sys.stderr.isatty()) as screen:
            yield lambda result: screen.update(Text(printable(_line(result))))


def _line(result: "Result") -> str:
    notes = ", reused" * result.reused + f", {result.dropped} dropped" * bool(result.dropped)
    return f"{result.seconds:.2f} s: {options.summary(result)}{notes}"


def _record(result: "Result") -> dict[str, object]:
    return {
        "seconds": round(result.seconds or 0, 4),
        **options.record(result),
        "reused": result.reused,
        "dropped": result.dropped,
        "age_ms": result.age_ms and round(result.age_ms, 2),
    }

"""`keras-janus classify`."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_janus.cli import client_options as options
from keras_janus.cli.common import AsJson, BundleArgument, Threads
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.terminal import say

if TYPE_CHECKING:
    from keras_janus.edge.files import Item

logger = logging.getLogger("keras_janus")


def classify(
    bundle: BundleArgument,
    inputs: Annotated[list[Path], typer.Argument(help="Images, videos or folders.")],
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
    runtime: Runtime = "auto",
    providers: Providers = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Classify files or folders. A server's bearer token comes from $KERAS_JANUS_TOKEN."""
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.edge.files import FileClassifier
    from keras_janus.planning.options import Rules

    rules = Rules(
        policy, point, alpha, min_agreement, allow_images, codec, fallback, cost, offload, mean_cost
    )
    manifest, failed = BundleFolder.open(bundle).manifest, False
    both_halves = server is None and point not in (None, manifest.geometry.edge_only)
    if both_halves:  # The cut is then lossless by default.
        rules = replace(rules, codec=(codec or "float32") if point else "lzw")
    with options.open_client(
        bundle,
        server,
        rules,
        deadline_ms,
        ca_file,
        threads,
        runtime,
        providers,
        both_halves,
        known_share=known_share,
    ) as client:
        for item in FileClassifier(client.classify, manifest, clips, fps).items(inputs):
            failed |= item.result is None
            if as_json:
                print(json.dumps(_record(item)))
            elif item.result is None:
                logger.error("%s", item.error)
            else:
                moment = "" if item.time_s is None else f" at {item.time_s:.2f} s"
                say(f"{item.file}{moment}: {options.summary(item.result)}")
    raise typer.Exit(int(failed))


def _record(item: "Item") -> dict[str, Any]:
    if item.result is None:
        return {"file": str(item.file), "error": item.error}
    moment = {} if item.time_s is None else {"time_s": item.time_s}
    return {"file": str(item.file), **moment, **options.record(item.result)}

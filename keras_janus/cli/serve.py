"""`keras-janus serve`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.runtimes import Providers

_RAY = "Ray Serve"


def serve(
    bundles: Annotated[
        list[Path],
        typer.Argument(
            metavar="BUNDLE",
            help="Folders written by `export`. A device reaches its own; the first is the default.",
        ),
    ],
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs $KERAS_JANUS_TOKEN or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str, typer.Option(help="The model's name in the routes.")] = "vit",
    engine: Annotated[
        str,
        typer.Option(
            help="keras (float32), litert or onnx (the edge's files), or auto: the fastest."
        ),
    ] = "auto",
    max_queue: Annotated[int, typer.Option(min=1, help="Frames held before a 503.")] = 32,
    max_batch: Annotated[int, typer.Option(min=1, help="Frames that Keras runs at once.")] = 8,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Serve other machines without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its PEM private key.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The engine's threads. Default: one a core.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Frames computed side by side. Default: 2 on keras, else 1."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let pages from this origin call the server. Repeatable."),
    ] = None,
    provider: Providers = None,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, help="Run this many copies on Ray Serve.", rich_help_panel=_RAY),
    ] = None,
    max_replicas: Annotated[
        int | None,
        typer.Option(min=1, help="Add copies under load, up to this.", rich_help_panel=_RAY),
    ] = None,
    replica_gpus: Annotated[
        float | None, typer.Option(min=0, help="GPUs for each copy.", rich_help_panel=_RAY)
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="Join this cluster. Default: start one here.", rich_help_panel=_RAY),
    ] = None,
) -> None:
    """Run the cloud half, speaking the Open Inference Protocol. SIGHUP reloads the bundles."""
    from keras_janus.cloud import ray_launch, server
    from keras_janus.cloud.settings import Fleet, Settings

    settings = Settings(
        host,
        port,
        name,
        engine,
        threads,
        max_queue,
        max_batch,
        no_auth,
        tls_cert,
        tls_key,
        workers,
        cors_origin or (),
        provider or (),
    )
    if (replicas, max_replicas, replica_gpus, ray_address) == (None,) * 4:
        server.serve(bundles, settings)
    else:
        fleet = Fleet(replicas or 1, max_replicas, replica_gpus or 0)
        ray_launch.serve(bundles, settings, fleet, ray_address)

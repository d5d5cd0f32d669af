"""`keras-janus serve`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_janus.cli.common import BundleArgument, Threads


def serve(
    bundle: BundleArgument,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs $KERAS_JANUS_TOKEN or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str, typer.Option(help="The model's name in the routes.")] = "vit",
    engine: Annotated[
        str, typer.Option(help="keras (float32), litert (the edge's file), or auto: the faster.")
    ] = "auto",
    max_queue: Annotated[int, typer.Option(min=1, help="Requests held before a 503.")] = 32,
    max_batch: Annotated[int, typer.Option(min=1, help="Frames that Keras runs at once.")] = 8,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Serve other machines without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its PEM private key.")] = None,
    threads: Threads = None,
) -> None:
    """Run the cloud half, speaking the Open Inference Protocol."""
    from keras_janus.cloud import server

    settings = server.Settings(
        host, port, name, engine, threads, max_queue, max_batch, no_auth, tls_cert, tls_key
    )
    server.serve(bundle, settings)

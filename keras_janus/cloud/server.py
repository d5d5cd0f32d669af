"""Running the application on uvicorn."""

import ipaddress
import logging
import os
import signal
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from keras_janus.bundle.folder import Bundle
from keras_janus.cloud.app import check_model_name, create_app
from keras_janus.cloud.engines import open_engine
from keras_janus.cloud.service import Service
from keras_janus.wire.protocol import TOKEN_VARIABLE

logger = logging.getLogger("keras_janus")

DRAIN_SECONDS = 30
_IDLE_CONNECTION_SECONDS = 75


@dataclass(frozen=True)
class Settings:
    """The flags of `keras-janus serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    name: str = "vit"
    engine: str = "auto"
    threads: int | None = None
    max_queue: int = 32
    max_batch: int = 8
    no_auth: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None


def required_token(host: str, no_auth: bool) -> str | None:
    """The environment's bearer token. Raises if `host` would be open to others without one."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        private = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        private = False
    if not (token or private or no_auth):
        raise ValueError(
            f"Other machines can reach {host!r}. Set {TOKEN_VARIABLE} to a bearer token, "
            "or pass --no-auth to serve anyone."
        )
    return token


def open_service(bundle: Bundle, settings: Settings) -> Service:
    engine = open_engine(bundle, settings.engine, settings.threads)
    return Service(bundle, engine, settings.max_queue, settings.max_batch)


def serve(folder: Path, settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests in hand."""
    token = required_token(settings.host, settings.no_auth)
    check_model_name(settings.name)
    _check_tls(settings)
    bundle = Bundle.open(folder)
    with _bind(settings.host, settings.port) as listener:
        service = open_service(bundle, settings)
        config = uvicorn.Config(
            create_app(service, settings.name, token),
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        logger.info("Serving %s on the %s engine at %s", settings.name, service.profile.engine, url)
        server.run([listener])
        service.close()


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise ValueError(f"--tls-key needs --tls-cert. Received only {settings.tls_key}")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise ValueError(
            f"Cannot load the certificate {settings.tls_cert} "
            f"with the key {settings.tls_key}: {error}"
        ) from error


def _bind(host: str, port: int) -> socket.socket:
    """Claims the port before the model loads, so that a taken one is reported at once."""
    listener = None
    try:
        lookup = "127.0.0.1" if host == "localhost" else host
        family, kind, protocol, _, address = socket.getaddrinfo(
            lookup, port, type=socket.SOCK_STREAM
        )[0]
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}") from error
    return listener

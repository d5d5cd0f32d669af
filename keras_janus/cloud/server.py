"""Running the application on uvicorn."""

import asyncio
import logging
import signal
import socket
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from keras_janus.bundle.folder import Bundle
from keras_janus.cloud.app import create_app
from keras_janus.cloud.engines import open_engine
from keras_janus.cloud.service import Service
from keras_janus.cloud.settings import Settings, required_token

logger = logging.getLogger("keras_janus")

DRAIN_SECONDS = 30
IDLE_CONNECTION_SECONDS = 75


def open_service(bundle: Bundle, settings: Settings) -> Service:
    engine = open_engine(bundle, settings.engine, settings.threads, settings.workers)
    return Service(bundle, engine, settings.max_queue, settings.max_batch)


def serve(folder: Path, settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests in hand."""
    token = required_token(settings.host, settings.no_auth)
    bundle = Bundle.open(folder)
    with bind(settings.host, settings.port) as listener:
        service = open_service(bundle, settings)
        server = http_server(create_app(service, settings.name, token), settings)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(server.config.backlog)
        url = url_of(settings.host, listener.getsockname()[1], bool(settings.tls_cert))
        logger.info("Serving %s on the %s engine at %s", settings.name, service.profile.engine, url)
        server.run([listener])
        service.close()


def http_server(app: Any, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_WatchedConnection,
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    return uvicorn.Server(config)


def url_of(host: str, port: int, secure: bool) -> str:
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def bind(host: str, port: int) -> socket.socket:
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


class _WatchedConnection(H11Protocol):
    """uvicorn times a connection out only in silence after a reply. One that vanishes before or
    amid a request's headers, as on a mobile link, would keep its descriptor for ever.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        answered = self.cycle is None or self.cycle.response_complete
        self._timer: asyncio.TimerHandle = self.loop.call_later(
            self.timeout_keep_alive, self._check, answered, self.cycle
        )

    def _check(self, answered: bool, cycle: object) -> None:
        if answered and self.cycle is cycle:
            self.transport.abort()
        else:
            self._watch()

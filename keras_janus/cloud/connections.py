"""The listening socket, which bounds the open connections and closes the idle ones.

uvicorn does neither: it times a connection out only in silence after a reply, and never sees one
that stalls in a TLS handshake. So connections are counted here, as they are accepted.
"""

import asyncio
import contextlib
import logging
import math
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("keras_janus")

MAX_CONNECTIONS = 10_000
IDLE_SECONDS = 75
_OTHER_FILES = 128  # Descriptors left for models, logs and profiles.
_CLOSING = 32  # Connections that were shed, and that the event loop has yet to close.
_WARNING_SECONDS = 600


class _Connection(socket.socket):
    on_close: Callable[[], object] | None = None

    def close(self) -> None:
        if self.on_close:
            self.on_close()
            self.on_close = None
        super().close()


class Listener(socket.socket):
    """For asyncio's own event loop, which calls `accept`. All else happens on that loop too."""

    def __init__(self, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        self.limit = _connection_limit()
        self._open: dict[Any, _Connection] = {}
        # When each was last heard from, oldest first. One that waits for an answer is not here.
        self._idle: OrderedDict[_Connection, float] = OrderedDict()
        self._closing: set[_Connection] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._warned = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._open) >= self.limit + _CLOSING:
            raise BlockingIOError  # The loop closes those that were shed, and then asks again.
        accepted, peer = super().accept()
        key = peer[:2], accepted.getsockname()[:2]
        connection = _Connection(self.family, self.type, self.proto, accepted.detach())
        connection.on_close = lambda: self._forget(key, connection)
        self._open[key] = connection
        self._touch(connection)
        if len(self._open) - len(self._closing) > self.limit:
            self._shed(next(iter(self._idle)))
            if time.monotonic() > self._warned + _WARNING_SECONDS:
                self._warned = time.monotonic()
                logger.warning("%d connections are open: closing the longest idle", self.limit)
        if self._timer is None:
            self._sweep()
        return connection, peer

    def watching(self, app: ASGIApp) -> ASGIApp:
        """`app`, telling this listener what each connection is doing."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            connection = self._open.get((scope.get("client"), scope.get("server")))
            if connection is None:
                return await app(scope, receive, send)

            async def hear() -> Message:
                message = await receive()
                if message.get("more_body"):
                    self._touch(connection)
                elif message["type"] == "http.request":
                    self._idle.pop(connection, None)
                return message

            async def tell(message: Message) -> None:
                self._touch(connection)
                await send(message)

            self._touch(connection)
            await app(scope, hear, tell)

        return watched

    def _touch(self, connection: _Connection) -> None:
        if connection.on_close and connection not in self._closing:
            self._idle[connection] = time.monotonic()
            self._idle.move_to_end(connection)

    def _shed(self, connection: _Connection) -> None:
        del self._idle[connection]
        self._closing.add(connection)
        with contextlib.suppress(OSError):  # The loop then reads its end, and closes it.
            connection.shutdown(socket.SHUT_RDWR)

    def _forget(self, key: Any, connection: _Connection) -> None:
        if self._open.get(key) is connection:
            del self._open[key]
        self._idle.pop(connection, None)
        self._closing.discard(connection)

    def _sweep(self) -> None:
        wait: float = IDLE_SECONDS
        while self._idle:
            connection, since = next(iter(self._idle.items()))
            if (left := since + IDLE_SECONDS - time.monotonic()) > 0:
                wait = left
                break
            self._shed(connection)
        self._timer = asyncio.get_running_loop().call_later(wait, self._sweep)


def bind(host: str, port: int) -> Listener:
    """Claims the port before the model loads, so that a taken one is reported at once."""
    listener = None
    try:
        lookup = "127.0.0.1" if host == "localhost" else host
        family, kind, protocol, _, address = socket.getaddrinfo(
            lookup, port, type=socket.SOCK_STREAM
        )[0]
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        listener = Listener(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def _connection_limit() -> int:
    """Raises the process's limit of open files, often 1,024, as far as is needed and allowed."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    needed = MAX_CONNECTIONS + _CLOSING + _OTHER_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (needed if n == resource.RLIM_INFINITY else min(n, needed) for n in limits)
    if soft < hard:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            soft = hard
    return max(soft - _CLOSING - _OTHER_FILES, min(soft // 4, MAX_CONNECTIONS))

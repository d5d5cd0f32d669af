"""Bounds on what clients can hold: connections, request bodies, and memory for decoding."""

import asyncio
import logging
import math
import socket
import sys
import threading
import time
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus.core.errors import OverloadedError, TooLargeError
from keras_janus.core.threads import trim_heap

logger = logging.getLogger("keras_janus")

MAX_CONNECTIONS = 10_000
IDLE_SECONDS = 75
_OTHER_FILES = 128  # Descriptors left for models, logs and profiles.
_CLOSING = 32  # Connections that were shed, and that the event loop has yet to close.
_WARNING_SECONDS = 600
MAX_BODY_BYTES = 32 * 2**20
SILENCE_SECONDS = 10.0
# Bodies share one allowance from their first byte to their answer. Small ones get twice as much,
# so that a few senders of large files cannot shut out the devices.
MAX_HELD_BYTES = 256 * 2**20
SMALL_BODY_BYTES = 2**20
MAX_DECODING_BYTES = 2**30
_WORTH_TRIMMING_BYTES = 2**26


class _Connection(socket.socket):
    on_close: Callable[[], object] | None = None

    def close(self) -> None:
        if self.on_close:
            self.on_close()
            self.on_close = None
        super().close()


class Listener(socket.socket):
    """The listening socket, which bounds the open connections and closes the idle ones.

    uvicorn does neither: it times a connection out only in silence after a reply, and never sees
    one that stalls in a TLS handshake. So connections are counted here, as they are accepted. This
    is for asyncio's own event loop, which calls `accept`. All else happens on that loop too.
    """

    def __init__(self, family: int) -> None:
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        super().__init__(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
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
        with suppress(OSError):  # The loop then reads its end, and closes it.
            connection.shutdown(socket.SHUT_RDWR)

    def _forget(self, key: Any, connection: _Connection) -> None:
        if self._open.get(key) is connection:
            del self._open[key]
        self._idle.pop(connection, None)
        self._closing.discard(connection)

    def _sweep(self) -> None:
        for connection, since in list(self._idle.items()):
            if time.monotonic() > since + IDLE_SECONDS:
                self._shed(connection)
        self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS / 50, self._sweep)


def bind(host: str, port: int) -> Listener:
    """Claims the port before the model loads, so that a taken one is reported at once."""
    lookup = "127.0.0.1" if host == "localhost" else host
    try:
        family, *_, address = socket.getaddrinfo(lookup, port, type=socket.SOCK_STREAM)[0]
        listener = Listener(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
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
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            soft = hard
    return max(soft - _CLOSING - _OTHER_FILES, min(soft // 4, MAX_CONNECTIONS))


class Bodies:
    """Reads one event loop's request bodies, within limits of size, memory and silence."""

    def __init__(self) -> None:
        self._held: Counter[int] = Counter()  # Bytes, by the request's `id`.
        self._total = 0

    async def read(self, request: Request) -> bytes:
        """The body. However this ends, what came counts as held until `release`."""
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise HTTPException(415, f"Send the body uncompressed. Received: {encoding!r}")
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(SILENCE_SECONDS) as silence:
                async for chunk in request.stream():
                    self._held[id(request)] += len(chunk)
                    self._total += len(chunk)
                    body += chunk
                    _check_size(len(body))
                    limit = MAX_HELD_BYTES * (2 if len(body) <= SMALL_BODY_BYTES else 1)
                    if self._total > limit:
                        raise OverloadedError(f"The requests in hand hold over {limit} bytes")
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
            return bytes(body)
        except TimeoutError:
            message = f"The body stalled for {SILENCE_SECONDS:g} s"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        finally:
            body.clear()  # An error's traceback would keep it.

    def release(self, request: Request) -> None:
        self._total -= self._held.pop(id(request), 0)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"The body is past the limit of {MAX_BODY_BYTES} bytes: {size}")


class _DecodingMemory:
    """One allowance for all the files that are being decoded. Threads get their shares in turn."""

    def __init__(self) -> None:
        self._held, self._turn, self._released = 0, threading.Lock(), threading.Condition()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free, and holds them until the block ends."""
        if size > MAX_DECODING_BYTES:
            raise TooLargeError(
                f"Decoding this file would take {size / 2**20:.0f} MiB of memory, past the limit "
                f"of {MAX_DECODING_BYTES / 2**20:.0f} MiB. Send a smaller picture."
            )
        with self._turn, self._released:
            self._released.wait_for(lambda: self._held + size <= MAX_DECODING_BYTES)
            self._held += size
        try:
            yield
        except Exception as error:
            _clear_locals(error)
            raise
        finally:
            if size > _WORTH_TRIMMING_BYTES:
                trim_heap()
            with self._released:
                self._held -= size
                self._released.notify()


decoding_memory = _DecodingMemory()


def _clear_locals(error: BaseException | None) -> None:
    """A traceback would keep a half-decoded picture alive until the collector found it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

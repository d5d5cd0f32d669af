"""HTTP to one server: connections kept alive, and requests that another thread can cancel."""

import http.client
import json
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from keras_janus.core.clock import now_ms
from keras_janus.core.http import tls_context, without_secrets
from keras_janus.runtime.protocol import SERVER_HEADER

T = TypeVar("T")

_MAX_REPLY_BYTES = 2**24
_MAX_CONNECT_MS = 5000.0  # Connecting cannot be cancelled.
# Or bytes that a cancelled frame has left unsent would hold up the next on a thin link.
_NO_LINGER = struct.pack("ii", 1, 0)


class ConfigurationError(ValueError):
    """The client and the server do not belong together. Waiting or retrying cannot help."""


class OtherModelError(OSError):
    """The server does not have this device's model, though it may again."""


class Reply(NamedTuple):
    body: bytes
    headers: http.client.HTTPMessage
    elapsed_ms: float


class Cancellation:
    """Lets another thread abort the requests made with it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock, suppress(OSError):
            self.cancelled = True
            if self._socket:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def watch(self, sock: socket.socket | None) -> None:
        with self._lock:
            self._socket = sock
            if self.cancelled:
                raise ConnectionAbortedError("The request was cancelled")


class Connections:
    """A pool of connections to `url`. Safe across threads."""

    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        self.url = without_secrets(url)  # Only messages use it.
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:  # Its message may quote a part of a password.
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https"):
            raise ValueError(
                f"`server` must look like http://host:port or https://host. Received: {self.url!r}"
            )
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("`token` must be printable ASCII. Received one that is not")
        self._prefix = parts.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls = tls_context(ca_file, also_system=False) if parts.scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        self._under_way: set[Cancellation] = set()
        self._closed = False

    def in_background(self, work: Callable[[], T], cancellation: Cancellation) -> Future[T]:
        """`work` makes requests with `cancellation`, which `close` sets off."""
        # An executor would refuse work once the main thread has returned, and hold up the exit.
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error.with_traceback(None))  # A traceback holds the packet.
            finally:
                self._under_way.discard(cancellation)

        self._under_way.add(cancellation)
        if self._closed:
            cancellation.cancel()
        threading.Thread(target=run, name="keras-janus", daemon=True).start()
        return future

    def request(
        self,
        path: str,
        body: bytes | None,
        headers: dict[str, str],
        timeout_ms: float,
        cancellation: Cancellation,
    ) -> Reply:
        """POSTs `body`, or GETs without one. Raises `OSError` or `ConfigurationError`."""
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection, reused = self._connect(timeout_ms), False
            try:
                connection.sock.settimeout(timeout_ms / 1e3)
                cancellation.watch(connection.sock)
                started_ms = now_ms()
                method = "GET" if body is None else "POST"
                connection.request(method, self._prefix + path, body, self._headers | headers)
                response = connection.getresponse()
                content = response.read(_MAX_REPLY_BYTES)
                elapsed_ms = now_ms() - started_ms
                cancellation.watch(None)
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                # The server may have closed a connection while it lay idle.
                if reused and not cancellation.cancelled and not isinstance(error, TimeoutError):
                    continue
                raise error if isinstance(error, OSError) else OSError(repr(error)) from None
            if self._closed or response.will_close or not response.isclosed():
                connection.close()
            else:
                self._idle.append(connection)
            self._check(response, content)
            return Reply(content, response.headers, elapsed_ms)

    def close(self) -> None:
        self._closed = True
        for cancellation in self._under_way.copy():
            cancellation.cancel()
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _connect(self, timeout_ms: float) -> http.client.HTTPConnection:
        address, timeout = (self._host, self._port), min(timeout_ms, _MAX_CONNECT_MS) / 1e3
        connection = (
            http.client.HTTPSConnection(*address, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(*address, timeout=timeout)
        )
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. "
                "Give its authority as `ca_file`."
            ) from error
        return connection

    def _check(self, response: http.client.HTTPResponse, content: bytes) -> None:
        if (status := response.status) == 200:
            return
        try:
            message = str(json.loads(content)["error"])
        except (ValueError, KeyError, TypeError):
            message = content[:200].decode(errors="replace")
        # A proxy's or a portal's refusal is an outage.
        if status in (401, 403) and SERVER_HEADER in response.headers:
            raise ConfigurationError(f"{self.url} refused this client: {message}")
        if status == 409:
            raise OtherModelError(f"it no longer has this model: {message!r:.300}")
        raise OSError(f"HTTP {status}: {message!r:.300}")

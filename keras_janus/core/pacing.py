"""A socket's timeout starts again at each byte, so a server that drips would never meet it."""

import io
import socket
import time
from http.client import HTTPResponse
from typing import Any
from urllib.request import HTTPHandler, HTTPSHandler, Request

_SLOWEST_BYTES_A_SECOND = 1000


class PacedHandler(HTTPSHandler, HTTPHandler):
    """A reply fails once it lags behind the slowest rate by the request's timeout."""

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        paced: Any = type("Connection", (http_class,), {"response_class": _Response})
        return super().do_open(paced, req, **options)


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Paced(self.fp.detach(), sock.gettimeout()))


class _Paced(io.RawIOBase):
    def __init__(self, raw: Any, timeout: float | None) -> None:
        self._raw, self._timeout, self._lag = raw, timeout, 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        started, count = time.monotonic(), int(self._raw.readinto(buffer))
        self._lag = max(self._lag + time.monotonic() - started - count / _SLOWEST_BYTES_A_SECOND, 0)
        if self._timeout and self._lag > self._timeout:
            raise OSError(f"the server sends under {_SLOWEST_BYTES_A_SECOND:,} bytes a second")
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()

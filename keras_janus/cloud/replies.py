"""What all replies share: our header, those that browsers need, and the form of a refusal."""

from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus import __version__
from keras_janus.core.terminal import printable
from keras_janus.wire.protocol import HEADER_LENGTH, SERVER_HEADER

_CLIENT_LEFT = 499
_MAX_MESSAGE = 1000
_PREFLIGHT_SECONDS = 7200  # The most that Chromium remembers.


def with_headers(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Wraps the whole application, since its own middleware never sees a 500."""
    signature = SERVER_HEADER.encode(), __version__.encode()
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", HEADER_LENGTH],
            expose_headers=[HEADER_LENGTH, SERVER_HEADER, "Retry-After"],
            max_age=_PREFLIGHT_SECONDS,
        )

    async def signed(scope: Scope, receive: Receive, send: Send) -> None:
        async def sign(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], signature]
            await send(message)

        await app(scope, receive, sign)

    return signed


def refusal(request: Request, error: Exception) -> Response:
    """The reply for `error`. Its message may quote the request, and clients print it."""
    code, message, headers = 500, f"The server failed: {type(error).__name__}", None
    if isinstance(error, HTTPException):
        code, message, headers = error.status_code, error.detail, error.headers
        if code in (404, 405):  # The router's own.
            message += f": {request.method} {request.scope['path']!r:.200}"
    elif isinstance(error, ClientDisconnect):
        code, message = _CLIENT_LEFT, "The client left"
    elif isinstance(error, ValueError):
        code, message = getattr(error, "status", 400), str(error)
        headers = {"Retry-After": "1"} if code == 503 else None
    return JSONResponse({"error": printable(message[:_MAX_MESSAGE])}, code, headers)

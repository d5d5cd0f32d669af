"""The HTTP routes, which are the Open Inference Protocol's, ours and metrics, on uvicorn."""

import asyncio
import contextlib
import hmac
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus import __version__
from keras_janus.cloud import limits, outputs
from keras_janus.cloud.catalog import Catalog, Model, check_bundles
from keras_janus.cloud.inputs import frames_of
from keras_janus.cloud.service import Finished, Service
from keras_janus.cloud.settings import DRAIN_SECONDS, Settings, check_machine, required_token
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import UnknownModelError
from keras_janus.core.terminal import printable
from keras_janus.runtime import protocol
from keras_janus.runtime.packet import model_hash_of

logger = logging.getLogger("keras_janus")

_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")
_CLIENT_LEFT = 499
_MAX_MESSAGE = 1000
_PREFLIGHT_SECONDS = 7200  # The most that Chromium remembers.


def serve(folders: Sequence[Path], settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests in hand. SIGHUP reloads."""
    token = required_token(settings.host, settings.no_auth)
    check_machine(threads=settings.threads, workers=settings.workers)
    check_bundles(folders, settings)
    hangups = Hangups()
    with limits.bind(settings.host, settings.port) as listener:
        routes = Routes(folders, settings, token)
        server = http_server(routes.app, listener, settings)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(server.config.backlog)
        url = url_of(settings.host, listener.getsockname()[1], bool(settings.tls_cert))
        engine = routes.catalog.models[0].engines.profile.engine
        logger.info("Serving %s on the %s engine at %s", settings.name, engine, url)
        with hangups.calling(routes.reload):
            server.run([listener])


class Hangups:
    """Keeps each SIGHUP from now on, so that one which comes while a model loads is not fatal."""

    def __init__(self) -> None:
        self._pending: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Safe in a signal handler.
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: self._pending.put(True))

    @contextlib.contextmanager
    def calling(self, reload: Callable[[], Iterable[tuple[int, str]]]) -> Iterator[None]:
        """Within the block, a thread answers each by calling `reload` and logging its lines."""

        def answer() -> None:
            while self._pending.get():
                for level, line in reload():
                    with contextlib.suppress(OSError):  # A terminal that closes sends SIGHUP too.
                        logger.log(level, "%s", printable(line))

        thread = threading.Thread(target=answer, name="reload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._pending.put(False)
            thread.join(DRAIN_SECONDS)


def http_server(app: ASGIApp, listener: limits.Listener, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        listener.watching(app),
        loop="asyncio",  # uvloop would go round the listener's `accept`.
        http="h11",
        ws="none",
        proxy_headers=False,
        log_level="error",  # Anyone could flood the log with its warnings of malformed requests.
        access_log=False,
        server_header=False,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    return uvicorn.Server(config)


def url_of(host: str, port: int, secure: bool) -> str:
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class Routes:
    """Loads the bundles, and answers for them as the ASGI application `app`.

    With `token`, all but the health routes need it as a bearer token.
    """

    def __init__(self, folders: Sequence[Path], settings: Settings, token: str | None) -> None:
        self.catalog = Catalog(folders, settings)
        self.service = Service(settings.max_queue, settings.max_batch)
        self._name, self._token, self._bodies = settings.name, token, limits.Bodies()
        routes: list[Route] = []
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes.append(self._guarded("POST", f"{model}/infer", self._infer))
            routes.append(self._guarded("GET", f"{model}/config", self._model_config))
            routes.append(self._guarded("GET", model, self._model_metadata))
            routes.append(Route(f"{model}/ready", self._health))
        routes.append(self._guarded("POST", protocol.PROBE_ROUTE, self._probe))
        routes.append(self._guarded("GET", protocol.INFO_ROUTE, self._info))
        routes.append(self._guarded("GET", "/v2", self._server_metadata))
        routes.append(self._guarded("GET", "/metrics", self._metrics))
        routes += [Route(f"/v2/health/{kind}", self._health) for kind in ("live", "ready")]
        errors = (HTTPException, ValueError, ClientDisconnect, Exception)
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, self._refuse))
        self.app = _with_headers(app, settings.cors_origin)

    def reload(self) -> list[tuple[int, str]]:
        report = self.catalog.reload()
        failed = any(level > logging.INFO for level, _ in report)
        self.service.metrics.reloads.labels("failed" if failed else "done").inc()
        return report

    def _guarded(self, method: str, path: str, handle: Callable[..., Awaitable[Any]]) -> Route:
        """A route that needs the token. `handle` gives the response, or else its JSON."""

        async def endpoint(request: Request) -> Response:
            if handle == self._infer:  # Refused ones count too.
                self.service.metrics.requests.inc()
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode(), (self._token or "").encode())
            if self._token and not (right and scheme.lower() == "bearer"):
                challenge = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "The bearer token is missing or wrong", challenge)
            try:
                answer = await handle(request)
            finally:
                self._bodies.release(request)
            return answer if isinstance(answer, Response) else JSONResponse(answer)

        return Route(path, endpoint, methods=[method])

    async def _health(self, request: Request) -> Response:
        try:
            self._named(request)
        except UnknownModelError:  # This route needs no token, so it lists nothing.
            raise UnknownModelError(f"No such model: {request.path_params!r:.200}") from None
        return JSONResponse({"live": True, "ready": True})

    async def _server_metadata(self, request: Request) -> dict[str, Any]:
        return {"name": "keras-janus", "version": __version__, "extensions": _EXTENSIONS}

    async def _model_metadata(self, request: Request) -> dict[str, Any]:
        model = self._named(request)
        return outputs.model_metadata(model, len(self.catalog.models), self._queue_ms(model))

    async def _model_config(self, request: Request) -> dict[str, Any]:
        return outputs.model_config(self._named(request))

    async def _info(self, request: Request) -> dict[str, Any]:
        model = self._devices_model(request)
        return outputs.info(model, self._queue_ms(model))

    async def _probe(self, request: Request) -> dict[str, Any]:
        await self._bodies.read(request)
        model = self._devices_model(request)
        return outputs.status(model, self._queue_ms(model))

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.service.metrics), media_type=CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        self._named(request)
        body = await self._bodies.read(request)
        arrived = now_ms()
        call = protocol.read_call(body, request.headers.get(protocol.HEADER_LENGTH))
        del body  # The call has its own copy.
        packet = call.inputs["packet"].flat[0] if "packet" in call.inputs else None
        version, model = self.catalog.choose(
            request.path_params.get("version"),
            request.query_params.get(protocol.MODEL_HASH, call.parameters.model_hash),
            # Where none fits a packet, the first says why as it reads it.
            model_hash_of(packet) if isinstance(packet, bytes) else "",
        )
        frames, slow = frames_of(call, model.manifest)
        offered = outputs.Outputs(model, raw=packet is not None)
        wanted = offered.wanted(call.outputs)
        timeout_ms = (call.parameters.timeout or 0) / 1e3
        work = self.service.finish(model.engines, frames, slow, timeout_ms)
        finished = await _unless_client_leaves(request, work)
        arrays = offered.arrays(wanted, finished)
        told = {
            "server_ms": now_ms() - arrived,
            "compute_ms": max(frame.compute_ms for frame in finished),
            "queue_ms": self._queue_ms(model),
        }
        self.service.metrics.latency.observe(told["server_ms"] / 1e3)
        content, headers = protocol.write_answer(
            call, arrays, model_name=self._name, model_version=version, parameters=told
        )
        return Response(content, headers=headers)

    async def _refuse(self, request: Request, error: Exception) -> Response:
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
        self.service.metrics.errors.labels(code).inc()
        return JSONResponse({"error": printable(message[:_MAX_MESSAGE])}, code, headers)

    def _named(self, request: Request) -> Model:
        """The model that the route's path names."""
        if (name := request.path_params.get("model", self._name)) != self._name:
            raise UnknownModelError(f"The model here is {self._name!r}. Received: {name!r:.200}")
        return self.catalog.choose(request.path_params.get("version"))[1]

    def _devices_model(self, request: Request) -> Model:
        """A device whose model is not here is told of the first, and sees that it differs."""
        return self.catalog.choose(preferred=request.query_params.get(protocol.MODEL_HASH, ""))[1]

    def _queue_ms(self, model: Model) -> float:
        return self.service.queue_ms(model.engines.workers)


async def _unless_client_leaves(
    request: Request, work: Awaitable[list[Finished]]
) -> list[Finished]:
    # The body has been read, so the only message still to come is a disconnect.
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()


def _with_headers(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Adds our header and the browsers'. It wraps all, since middleware never sees a 500."""
    signature = protocol.SERVER_HEADER.encode(), __version__.encode()
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", protocol.HEADER_LENGTH],
            expose_headers=[protocol.HEADER_LENGTH, protocol.SERVER_HEADER, "Retry-After"],
            max_age=_PREFLIGHT_SECONDS,
        )

    async def signed(scope: Scope, receive: Receive, send: Send) -> None:
        async def sign(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], signature]
            await send(message)

        await app(scope, receive, sign)

    return signed


class ServerProcess:
    """`keras-janus serve` with these flags, from when it is ready until the block ends.

    It is for the demo, tests and benchmarks.
    """

    def __init__(self, bundle: Path, *flags: str, port: int = 0, **environment: str) -> None:
        command = [sys.executable, "-m", "keras_janus", "serve", str(bundle), "--port", str(port)]
        self.process = subprocess.Popen(
            [*command, *flags], stderr=subprocess.PIPE, text=True, env=os.environ | environment
        )
        assert self.process.stderr is not None
        self.log: deque[str] = deque(maxlen=200)
        for line in self.process.stderr:
            self.log.append(line)
            if match := re.search(r"^Serving .* at (\S+:(\d+))$", line):
                self.url, self.port = match[1], int(match[2])
                break
        else:
            self.process.wait()
            raise OSError(f"The server did not start: {''.join(self.log).strip()}")
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

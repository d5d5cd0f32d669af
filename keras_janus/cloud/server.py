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
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus import __version__
from keras_janus.cloud import limits, outputs
from keras_janus.cloud.catalog import Catalog, Model, check_bundles
from keras_janus.cloud.inputs import frames_of
from keras_janus.cloud.limits import Bodies, DecodingMemory
from keras_janus.cloud.service import Finished, Service
from keras_janus.cloud.settings import DRAIN_SECONDS, Settings, check_machine, required_token
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import MismatchError, UnknownModelError
from keras_janus.core.terminal import printable
from keras_janus.runtime import protocol

logger = logging.getLogger("keras_janus")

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
        catalog = Catalog(folders, settings)
        service = Service(settings.max_queue, settings.max_batch)
        server = http_server(create_app(catalog, service, settings, token), listener, settings)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(server.config.backlog)
        if len(folders) > 1:
            for version, (folder, model) in enumerate(zip(folders, catalog.models, strict=True), 1):
                logger.info("Version %d, from %r, is %s", version, str(folder), str(model))
            del model  # A reload must be able to free it.
        url = url_of(settings.host, listener.getsockname()[1], bool(settings.tls_cert))
        engine = catalog.models[0].profile.engine
        logger.info("Serving %s on the %s engine at %s", settings.name, engine, url)
        with hangups.calling(lambda: reload(catalog, service)):
            server.run([listener])
        service.close()


def reload(catalog: Catalog, service: Service) -> list[tuple[int, str]]:
    report = catalog.reload()
    failed = any(level > logging.INFO for level, _ in report)
    service.metrics.reloads.labels("failed" if failed else "done").inc()
    return report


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


def create_app(
    catalog: Catalog, service: Service, settings: Settings, token: str | None = None
) -> ASGIApp:
    """The ASGI application. With `token`, all but the health routes need it as a bearer token."""
    app, routes = FastAPI(openapi_url=None), _Routes(catalog, service, settings.name, token)
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.add_route(f"{model}/infer", routes.infer, ["POST"])
        app.add_route(f"{model}/ready", routes.health, ["GET"])
        app.add_route(f"{model}/config", routes.model_config, ["GET"])
        app.add_route(model, routes.model_metadata, ["GET"])
    app.add_route(protocol.PROBE_ROUTE, routes.probe, ["POST"])
    app.add_route(protocol.INFO_ROUTE, routes.info, ["GET"])
    app.add_route("/v2", routes.server_metadata, ["GET"])
    app.add_route("/v2/health/live", routes.health, ["GET"])
    app.add_route("/v2/health/ready", routes.health, ["GET"])
    app.add_route("/metrics", routes.prometheus, ["GET"])
    for kind in (HTTPException, ValueError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.refuse)
    return _with_headers(app, settings.cors_origin)


class _Routes:
    def __init__(self, catalog: Catalog, service: Service, name: str, token: str | None) -> None:
        self._catalog, self._service, self._name, self._token = catalog, service, name, token
        self._bearer = HTTPBearer(auto_error=False)
        self._bodies, self._memory = Bodies(), DecodingMemory()

    async def health(self, request: Request) -> Response:
        try:
            self._named(request)
        except UnknownModelError:  # This route needs no token, so it lists nothing.
            raise UnknownModelError(f"No such model: {request.path_params!r:.200}") from None
        return JSONResponse({"live": True, "ready": True})

    async def server_metadata(self, request: Request) -> Response:
        await self._admit(request)
        return JSONResponse(
            {"name": "keras-janus", "version": __version__, "extensions": outputs.EXTENSIONS}
        )

    async def model_metadata(self, request: Request) -> Response:
        await self._admit(request)
        model, versions = self._named(request), len(self._catalog.models)
        queue_ms = self._service.queue_ms(model)
        return JSONResponse(outputs.model_metadata(self._name, model, versions, queue_ms))

    async def model_config(self, request: Request) -> Response:
        await self._admit(request)
        return JSONResponse(outputs.model_config(self._name, self._named(request)))

    async def info(self, request: Request) -> Response:
        await self._admit(request)
        model = self._devices_model(request)
        return JSONResponse(outputs.info(self._name, model, self._service.queue_ms(model)))

    async def probe(self, request: Request) -> Response:
        await self._admit(request)
        with self._bodies.share() as read:
            await read(request)
        model = self._devices_model(request)
        return JSONResponse(outputs.status(self._name, model, self._service.queue_ms(model)))

    async def prometheus(self, request: Request) -> Response:
        await self._admit(request)
        return Response(self._service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> Response:
        self._service.metrics.requests.inc()
        await self._admit(request)
        self._named(request)
        with self._bodies.share() as read:
            body = await read(request)
            arrived = now_ms()
            call = protocol.read_call(body, request.headers.get(protocol.HEADER_LENGTH))
            del body  # The call has its own copy.
            return await self._answer(request, call, arrived)

    async def refuse(self, request: Request, error: Exception) -> Response:
        response = _refusal(request, error)
        self._service.metrics.errors.labels(response.status_code).inc()
        return response

    async def _answer(self, request: Request, call: protocol.Call, arrived: float) -> Response:
        given, first = call.parameters, next(iter(call.inputs.get("packet", np.empty(0)).flat), b"")
        version, model = self._catalog.choose(
            request.path_params.get("version"),
            request.query_params.get(protocol.MODEL_HASH, given.model_hash),
            first if isinstance(first, bytes) else b"",
        )
        frames = frames_of(call, model.manifest, model.packets, self._memory)
        wanted = outputs.wanted_outputs(call, model)
        answers = self._service.submit(model, frames, given.timeout and given.timeout / 1e3)
        finished = await _unless_client_leaves(request, answers)
        arrays = outputs.arrays(call, model, wanted, finished)
        server_ms = now_ms() - arrived
        self._service.metrics.latency.observe(server_ms / 1e3)
        told = {
            "server_ms": server_ms,
            "compute_ms": max(frame.compute_ms for frame in finished),
            "queue_ms": self._service.queue_ms(model),
        }
        content, headers = protocol.write_answer(
            call, arrays, model_name=self._name, model_version=version, parameters=told
        )
        return Response(content, headers=headers)

    async def _admit(self, request: Request) -> None:
        if self._token:
            given = await self._bearer(request)
            if not (
                given and hmac.compare_digest(given.credentials.encode(), self._token.encode())
            ):
                challenge = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "The bearer token is missing or wrong", challenge)

    def _named(self, request: Request) -> Model:
        """The model that the route's path names."""
        if (name := request.path_params.get("model", self._name)) != self._name:
            raise UnknownModelError(f"The model here is {self._name!r}. Received: {name!r:.200}")
        return self._catalog.choose(request.path_params.get("version"))[1]

    def _devices_model(self, request: Request) -> Model:
        """A device whose model is not here is told of the first, and sees that it differs."""
        try:
            return self._catalog.choose(None, request.query_params.get(protocol.MODEL_HASH))[1]
        except MismatchError:
            return self._catalog.models[0]


async def _unless_client_leaves(
    request: Request, answers: Sequence[Future[Finished]]
) -> list[Finished]:
    # The body has been read, so the only message still to come is a disconnect.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    finished: list[Finished] = []
    work = None
    try:
        for answer in answers:
            work = asyncio.wrap_future(answer)
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            finished.append(work.result())
    except ValueError as error:
        if len(answers) > 1:
            error.args = (f"Frame {len(finished)}, counting from 0: {error}",)
        raise
    finally:
        for future in (leaving, work, *answers):
            if future:
                future.cancel()
    return finished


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


def _refusal(request: Request, error: Exception) -> Response:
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

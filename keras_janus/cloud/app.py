"""The HTTP routes: the Open Inference Protocol, our two of discovery and probing, and metrics."""

import asyncio
import hmac
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus import __version__
from keras_janus.cloud import outputs
from keras_janus.cloud.catalog import Catalog, Model
from keras_janus.cloud.inputs import frames_of
from keras_janus.cloud.limits import Bodies, DecodingMemory
from keras_janus.cloud.service import Finished, Service
from keras_janus.cloud.settings import Settings
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import MismatchError, UnknownModelError
from keras_janus.core.terminal import printable
from keras_janus.runtime import protocol

_CLIENT_LEFT = 499
_MAX_MESSAGE = 1000
_PREFLIGHT_SECONDS = 7200  # The most that Chromium remembers.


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

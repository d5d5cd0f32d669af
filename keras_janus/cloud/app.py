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
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from keras_janus import __version__
from keras_janus.cloud import metadata
from keras_janus.cloud.bodies import Bodies
from keras_janus.cloud.catalog import Catalog, Model, UnknownModelError
from keras_janus.cloud.inputs import frames_of
from keras_janus.cloud.memory import DecodingMemory
from keras_janus.cloud.outputs import output, wanted_outputs
from keras_janus.cloud.replies import refusal, with_headers
from keras_janus.cloud.service import Finished, Service
from keras_janus.cloud.settings import Settings
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import MismatchError
from keras_janus.wire import protocol
from keras_janus.wire.inference import Call, read_call, write_answer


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
    return with_headers(app, settings.cors_origin)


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
            {"name": "keras-janus", "version": __version__, "extensions": metadata.EXTENSIONS}
        )

    async def model_metadata(self, request: Request) -> Response:
        await self._admit(request)
        model, versions = self._named(request), len(self._catalog.models)
        queue_ms = self._service.queue_ms(model)
        return JSONResponse(metadata.model_metadata(self._name, model, versions, queue_ms))

    async def model_config(self, request: Request) -> Response:
        await self._admit(request)
        return JSONResponse(metadata.model_config(self._name, self._named(request)))

    async def info(self, request: Request) -> Response:
        await self._admit(request)
        model = self._devices_model(request)
        return JSONResponse(metadata.info(self._name, model, self._service.queue_ms(model)))

    async def probe(self, request: Request) -> Response:
        await self._admit(request)
        with self._bodies.share() as read:
            await read(request)
        model = self._devices_model(request)
        return JSONResponse(metadata.status(self._name, model, self._service.queue_ms(model)))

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
            call = read_call(body, request.headers.get(protocol.HEADER_LENGTH))
            del body  # The call has its own copy.
            return await self._answer(request, call, arrived)

    async def refuse(self, request: Request, error: Exception) -> Response:
        response = refusal(request, error)
        self._service.metrics.errors.labels(response.status_code).inc()
        return response

    async def _answer(self, request: Request, call: Call, arrived: float) -> Response:
        given, first = call.parameters, next(iter(call.inputs.get("packet", np.empty(0)).flat), b"")
        version, model = self._catalog.choose(
            request.path_params.get("version"),
            request.query_params.get(protocol.MODEL_HASH, given.model_hash),
            first if isinstance(first, bytes) else b"",
        )
        manifest = model.manifest
        frames = frames_of(call, manifest, model.packets, self._memory)
        wanted = wanted_outputs(call, model)
        answers = self._service.submit(model, frames, given.timeout and given.timeout / 1e3)
        finished = await _unless_client_leaves(request, answers)
        ends = [frame.outputs for frame in finished]
        outputs = {name: output(name, classes, ends, manifest) for name, classes in wanted.items()}
        server_ms = now_ms() - arrived
        self._service.metrics.latency.observe(server_ms / 1e3)
        told = {
            "server_ms": server_ms,
            "compute_ms": max(frame.compute_ms for frame in finished),
            "queue_ms": self._service.queue_ms(model),
        }
        content, headers = write_answer(
            call, outputs, model_name=self._name, model_version=version, parameters=told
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

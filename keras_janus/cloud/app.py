"""The HTTP routes: the Open Inference Protocol, our two of discovery and probing, and metrics."""

import asyncio
import hashlib
import hmac
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_janus import __version__
from keras_janus.cloud.bodies import Bodies
from keras_janus.cloud.service import Finished, Service
from keras_janus.cloud.settings import check_model_name
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.stopwatch import now_ms
from keras_janus.wire import packet, protocol

_CLIENT_LEFT = 499


def create_app(service: Service, name: str = "vit", token: str | None = None) -> ASGIApp:
    """The ASGI application. With `token`, all but the health routes need it as a bearer token."""
    check_model_name(name)
    app = FastAPI(openapi_url=None)
    manifest, metrics, bodies = service.manifest, service.metrics, Bodies()
    identity = {
        "name": name,
        "model_hash": manifest.model_hash,
        "tables_hash": service.packets.tables_hash,
        "packet_version": packet.VERSION,
        "codecs": list(dict.fromkeys([*IMAGE_CODECS, *TOKEN_CODECS])),
    }
    fingerprint = hashlib.sha256(repr([identity, service.profile.engine]).encode()).hexdigest()[:16]

    def status() -> dict[str, Any]:
        return {"fingerprint": fingerprint, "queue_ms": round(service.queue_ms(), 2)}

    def admit(request: Request, *, public: bool = False) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if token and not public:
            matches = hmac.compare_digest(given.encode(), token.encode())
            if scheme.lower() != "bearer" or not matches:
                challenge = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "The bearer token is missing or wrong", challenge)
        asked = request.path_params
        if asked.get("model", name) != name or asked.get("version", "1") != "1":
            raise HTTPException(404, f"This server has version 1 of {name!r}. Received: {asked}")

    async def refuse(request: Request, error: Exception) -> Response:
        code, message, headers = _describe(error)
        if message in ("Not Found", "Method Not Allowed"):  # The router's own.
            message += f": {request.method} {request.scope['path']!r:.200}"
        metrics.errors.labels(code).inc()
        return JSONResponse({"error": message}, code, headers)

    async def health(request: Request) -> Response:
        admit(request, public=True)
        return JSONResponse({"live": True, "ready": True})

    async def server_metadata(request: Request) -> Response:
        admit(request)
        extensions = ["binary_tensor_data"]
        return JSONResponse(
            {"name": "keras-janus", "version": __version__, "extensions": extensions}
        )

    async def model_metadata(request: Request) -> Response:
        admit(request)
        inputs = [{"name": n, "datatype": "BYTES", "shape": [1]} for n in protocol.INPUTS]
        outputs = [{"name": "logits", "datatype": "FP32", "shape": [1, manifest.num_outputs]}]
        parameters = {**identity, **status(), "profile": service.profile.to_json()}
        described = {"name": name, "versions": ["1"], "platform": "keras_janus"}
        return JSONResponse(
            {**described, "inputs": inputs, "outputs": outputs, "parameters": parameters}
        )

    async def info(request: Request) -> Response:
        admit(request)
        return JSONResponse({**identity, **status(), "profile": service.profile.to_json()})

    async def probe(request: Request) -> Response:
        admit(request)
        await bodies.read(request)
        return JSONResponse(status())

    async def prometheus(request: Request) -> Response:
        admit(request)
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def infer(request: Request) -> Response:
        metrics.requests.inc()
        admit(request)
        body = await bodies.read(request)
        arrived = now_ms()
        message = protocol.read_request(body, request.headers.get(protocol.HEADER_LENGTH))
        finished = await _unless_client_leaves(
            request, asyncio.wrap_future(service.submit(message))
        )
        server_ms = now_ms() - arrived
        metrics.latency.observe(server_ms / 1e3)
        times = {"server_ms": server_ms, "compute_ms": finished.compute_ms}
        times["queue_ms"] = service.queue_ms()
        content, headers = protocol.write_response(message, name, finished.logits, times)
        return Response(content, headers={"Content-Type": "application/octet-stream", **headers})

    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.add_route(f"{model}/infer", infer, ["POST"])
        app.add_route(f"{model}/ready", health, ["GET"])
        app.add_route(model, model_metadata, ["GET"])
    app.add_route(protocol.PROBE_ROUTE, probe, ["POST"])
    app.add_route(protocol.INFO_ROUTE, info, ["GET"])
    app.add_route("/v2", server_metadata, ["GET"])
    app.add_route("/v2/health/live", health, ["GET"])
    app.add_route("/v2/health/ready", health, ["GET"])
    app.add_route("/metrics", prometheus, ["GET"])
    for kind in (HTTPException, ValueError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return _signed(app)


def _signed(app: ASGIApp) -> ASGIApp:
    signature = protocol.SERVER_HEADER.encode(), __version__.encode()

    async def signed(scope: Scope, receive: Receive, send: Send) -> None:
        async def sign(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], signature]
            await send(message)

        await app(scope, receive, sign)

    return signed


def _describe(error: Exception) -> tuple[int, str, Any]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, error.headers
    if isinstance(error, ClientDisconnect):
        return _CLIENT_LEFT, "The client left", None
    if isinstance(error, ValueError):  # A `WireError`, or an image or a clip that cannot be read.
        code = getattr(error, "status", 400)
        return code, str(error), {"Retry-After": "1"} if code == 503 else None
    return 500, f"The server failed: {type(error).__name__}", None


async def _unless_client_leaves(request: Request, work: "asyncio.Future[Finished]") -> Finished:
    # The body has been read, so the only message still to come is a disconnect.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        leaving.cancel()
        work.cancel()

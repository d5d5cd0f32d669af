"""The server as the device sees it: who it is, how far away, and its answers."""

import json
import os
import threading
import uuid
from concurrent.futures import Future
from functools import partial
from typing import Annotated, Any, Protocol
from urllib.parse import quote

import msgspec
import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.geometry import Activations
from keras_janus.core.profile import Profile
from keras_janus.edge.connection import Cancellation, Connections, OtherModelError, Reply
from keras_janus.edge.estimates import PROBE_TIMEOUT_MS, Exchange
from keras_janus.runtime import protocol

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class ServerInfo(msgspec.Struct, frozen=True):
    """What a server says of itself. `codecs` are those that it reads."""

    name: str
    fingerprint: str
    model_hash: str
    profile: Profile
    codecs: tuple[str, ...]
    num_features: Annotated[int, msgspec.Meta(ge=0)]


class _Status(msgspec.Struct):
    fingerprint: str
    queue_ms: _Milliseconds


class _Times(msgspec.Struct):
    server_ms: _Milliseconds
    compute_ms: _Milliseconds
    queue_ms: _Milliseconds


# An empty round trip, a padded one unless the padding was 0, and who answered them.
Measurement = tuple[Exchange, Exchange | None, ServerInfo | None]
Inference = tuple[Activations, Exchange]


class Transport(Protocol):
    """A device's way to its server. A future's `OSError` is a failure that may pass.

    Unless it is `timed`, frames are planned as if they had no deadline.
    """

    url: str
    timed: bool

    def measure(self, padding: int) -> Future[Measurement]: ...
    def send(self, packet: bytes, timeout_ms: float, cancel: Cancellation) -> Future[Inference]: ...
    def close(self) -> None: ...


class Remote:
    """The transport over HTTP. Safe across threads."""

    timed = True

    def __init__(self, connections: Connections, manifest: Manifest) -> None:
        self._connections, self._manifest, self.url = connections, manifest, connections.url
        self._info: ServerInfo | None = None

    def measure(self, padding: int) -> Future[Measurement]:
        def work() -> Measurement:
            ping = self._probe(0, cancel)
            return ping, self._probe(padding, cancel) if padding else None, self._info

        return self._connections.in_background(work, cancel := Cancellation())

    def send(self, packet: bytes, timeout_ms: float, cancel: Cancellation) -> Future[Inference]:
        work = partial(self._infer, packet, timeout_ms, cancel)
        return self._connections.in_background(work, cancel)

    def close(self) -> None:
        self._connections.close()

    def _probe(self, padding: int, cancellation: Cancellation) -> Exchange:
        """Times a round trip with `padding` bytes, and asks who the server is if that changed."""
        info = self._info or self._introduce(cancellation)
        # Random, so that nothing on the way can compress it.
        reply = self._briefly(protocol.PROBE_ROUTE, os.urandom(padding), cancellation)
        try:
            status = msgspec.json.decode(reply.body, type=_Status)
        except ValueError as error:
            raise OSError(f"The reply to a probe is malformed: {error}") from error
        if status.fingerprint != info.fingerprint:
            self._introduce(cancellation)
        return Exchange(padding, reply.elapsed_ms, queue_ms=status.queue_ms)

    def _infer(self, packet: bytes, timeout_ms: float, cancellation: Cancellation) -> Inference:
        info = self._info or self._introduce(cancellation)
        sizes, name = (self._manifest.num_outputs, info.num_features), uuid.uuid4().hex[:16]
        request = protocol.InferRequest("packet", packet, timeout_ms, True, name, sizes[1] > 0)
        body, headers = protocol.write_request(request)
        route = f"/v2/models/{quote(info.name)}/infer"
        # The caller cancels when it has another answer, so this timeout is only a backstop.
        reply = self._connections.request(route, body, headers, timeout_ms + 30_000, cancellation)
        try:
            response = protocol.read_response(
                reply.body, reply.headers[protocol.HEADER_LENGTH], *sizes
            )
            told = msgspec.convert(response.parameters, _Times)
        except ValueError as error:
            raise OSError(f"The server's reply is malformed: {error}") from error
        if response.id != request.id:
            raise OSError(f"The reply is to request {response.id!r:.40}, not {request.id!r}")
        if not all(x is None or np.isfinite(x).all() for x in (response.logits, response.features)):
            raise OSError("The server's reply holds values that are not finite")
        network_ms = max(reply.elapsed_ms - told.server_ms, 0.0)
        outputs = Activations(
            self._manifest.geometry.edge_only, response.logits, features=response.features
        )
        return outputs, Exchange(len(packet), network_ms, **msgspec.structs.asdict(told))

    def _briefly(self, route: str, body: bytes | None, cancellation: Cancellation) -> Reply:
        """A socket's timeout starts again with each byte, so a timer bounds the whole request."""
        timer = threading.Timer(PROBE_TIMEOUT_MS / 1e3, cancellation.cancel)
        timer.daemon = True
        timer.start()
        try:
            path = f"{route}?{protocol.MODEL_HASH}={self._manifest.model_hash}"
            return self._connections.request(path, body, {}, PROBE_TIMEOUT_MS, cancellation)
        except OSError as error:
            if cancellation.cancelled:
                raise TimeoutError(f"no whole reply in {PROBE_TIMEOUT_MS:.0f} ms") from error
            raise
        finally:
            timer.cancel()

    def _introduce(self, cancellation: Cancellation) -> ServerInfo:
        url, reply = self.url, self._briefly(protocol.INFO_ROUTE, None, cancellation)
        try:
            data: dict[str, Any] = json.loads(reply.body)
            Profile.from_json(data["profile"])  # Checks its version.
            info = msgspec.convert(data, ServerInfo)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            # A captive portal answers like this, and may be gone in a minute.
            raise OSError(f"{url} did not answer as a keras-janus server") from error
        if info.model_hash != self._manifest.model_hash:
            raise OtherModelError(
                f"{url} serves another model: its model hash is {info.model_hash[:16]}, and this "
                f"bundle's is {self._manifest.model_hash[:16]}"
            )
        self._info = info
        return info

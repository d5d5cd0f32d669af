"""The server as the device sees it: who it is, how far away, and its answers."""

import json
import os
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.profile import Profile
from keras_janus.edge.connection import Cancellation, ConfigurationError, Connections, ServerError
from keras_janus.planning.controller import PROBE_BYTES, PROBE_TIMEOUT_MS, Exchange
from keras_janus.wire import protocol

_PADDING = os.urandom(PROBE_BYTES)  # Random, so that nothing on the way can compress it.


@dataclass(frozen=True)
class ServerInfo:
    name: str
    fingerprint: str
    tables_hash: str | None
    profile: Profile


class Remote:
    """Blocking calls that raise `OSError` for a failure that may pass."""

    def __init__(self, connections: Connections, manifest: Manifest) -> None:
        self.connections, self._manifest = connections, manifest
        self.info: ServerInfo | None = None

    def probe(self, cancellation: Cancellation) -> tuple[float, Exchange]:
        """Times an empty round trip and a padded one, and refreshes `info` if it is stale."""
        info = self.info or self._introduce(cancellation)
        ping, padded = (
            self.connections.request(protocol.PROBE_ROUTE, body, {}, PROBE_TIMEOUT_MS, cancellation)
            for body in (b"", _PADDING)
        )
        try:
            status = json.loads(padded.body)
            fingerprint, queue_ms = status["fingerprint"], float(status["queue_ms"])
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"The reply to a probe is malformed: {error!r}") from error
        if fingerprint != info.fingerprint:
            self._introduce(cancellation)
        return ping.elapsed_ms, Exchange(PROBE_BYTES, padded.elapsed_ms, queue_ms=queue_ms)

    def infer(
        self, packet: bytes, timeout_ms: float, cancellation: Cancellation
    ) -> tuple[np.ndarray, Exchange, float]:
        """The logits, the round trip, and the server's share of it in milliseconds."""
        info = self.info or self._introduce(cancellation)
        body, headers = protocol.write_request(protocol.InferRequest("packet", packet, timeout_ms))
        route = f"/v2/models/{quote(info.name)}/infer"
        # The caller cancels when it has another answer, so this timeout is only a backstop.
        reply = self.connections.request(route, body, headers, timeout_ms + 30_000, cancellation)
        try:
            logits, told, _ = protocol.read_response(
                reply.body, reply.headers[protocol.HEADER_LENGTH], self._manifest.num_outputs
            )
            server_ms, compute_ms, queue_ms = (
                float(told[key]) for key in ("server_ms", "compute_ms", "queue_ms")
            )
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"The server's reply is malformed: {error!r}") from error
        network_ms = max(reply.elapsed_ms - server_ms, 0.0)
        return logits, Exchange(len(packet), network_ms, compute_ms, queue_ms), server_ms

    def _introduce(self, cancellation: Cancellation) -> ServerInfo:
        url = self.connections.url
        try:
            reply = self.connections.request(
                protocol.INFO_ROUTE, None, {}, PROBE_TIMEOUT_MS, cancellation
            )
            data = json.loads(reply.body)
            profile = Profile.from_json(data["profile"])
            info = ServerInfo(data["name"], data["fingerprint"], data["tables_hash"], profile)
            model_hash = str(data["model_hash"])
        except ConfigurationError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            # A captive portal answers like this, and may be gone in a minute.
            raise ServerError(200, f"{url} did not answer as a keras-janus server") from error
        if model_hash != self._manifest.model_hash:
            raise ConfigurationError(
                f"{url} serves another model: its model hash is {model_hash[:16]}, and this "
                f"bundle's is {self._manifest.model_hash[:16]}"
            )
        self.info = info
        return info

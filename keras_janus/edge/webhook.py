"""Posting events as JSON."""

import json
import os
import re
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from keras_janus import __version__
from keras_janus.core.http import without_secrets
from keras_janus.core.pacing import PacedHandler
from keras_janus.edge.outbox import PATIENCE_SECONDS, Payload, RefusedError
from keras_janus.edge.urls import split_url

TOKEN_VARIABLE = "KERAS_JANUS_WEBHOOK_TOKEN"
# These are about the event. Any other failure may be mended at the receiver, so it is tried again.
_REFUSALS = (400, 409, 413, 422)


class Webhook:
    kind = "webhook"

    def __init__(self, url: str) -> None:
        self._url, self.name = url, without_secrets(url)
        if split_url("--webhook", url, ("http", "https"), TOKEN_VARIABLE).username is not None:
            raise ValueError(
                f"--webhook takes no user, but a bearer token in ${TOKEN_VARIABLE}. "
                f"Received a user before {self.name}"
            )
        self._headers = {
            "Content-Type": "application/json",
            "User-Agent": f"keras-janus/{__version__}",
        }
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            if not re.fullmatch(r"[ -~]+", token):
                raise ValueError(f"${TOKEN_VARIABLE} must be one line of ASCII")
            self._headers["Authorization"] = f"Bearer {token}"
        self._opener = build_opener(PacedHandler, _NoRedirects)

    def open(self) -> None:
        """Each event has a connection of its own."""

    def send(self, payload: Payload) -> None:
        headers = self._headers | {"Idempotency-Key": f"{payload['id']}-{payload['kind']}"}
        request = Request(self._url, json.dumps(payload).encode(), headers)
        try:
            self._opener.open(request, timeout=PATIENCE_SECONDS).close()
        except HTTPError as error:  # The receiver's own words could repeat the token.
            error.close()
            failure = RefusedError if error.code in _REFUSALS else OSError
            raise failure(f"HTTP {error.code}") from None
        except URLError as error:
            raise OSError(str(error.reason)) from None
        except HTTPException:
            raise OSError("it gave no HTTP reply") from None

    def close(self) -> None:
        """Nothing stays open."""


class _NoRedirects(HTTPRedirectHandler):
    """Following one would drop the event's body, and take the token elsewhere."""

    def redirect_request(self, *_: object) -> None:
        return None

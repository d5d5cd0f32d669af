"""Where an update comes from: a folder, or the same files on a static web server."""

import base64
import gzip
import logging
import os
import re
import ssl
import string
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from http.client import HTTPException, responses
from pathlib import Path
from typing import Any, Protocol
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from keras_janus.bundle.folder import MANIFEST
from keras_janus.core.pacing import PacedHandler
from keras_janus.media.streams.addresses import without_secrets

logger = logging.getLogger("keras_janus")

CHUNK_BYTES = 10**6
PASSWORD_VARIABLE = "KERAS_JANUS_UPDATE_PASSWORD"
_SILENCE_SECONDS = 30.0

# A file's size, if that is known beforehand, and its content.
Opened = tuple[int | None, Iterator[bytes]]


class TransferError(OSError):
    """A file did not arrive as it should. Another try may go better."""


class Source(Protocol):
    """`name` is safe to show."""

    name: str

    def open(self, file: str) -> AbstractContextManager[Opened]: ...


def open_source(source: str | os.PathLike[str], ca_file: str | os.PathLike[str] | None) -> Source:
    text = os.fspath(source)
    if not text.strip():
        raise ValueError(f"`source` is a folder or a URL. Received: source={text!r}")
    if re.match(r"\s*(https?:|[a-z][\w+]+:/)", text, re.IGNORECASE):
        return _WebFolder(text.strip(), ca_file)
    return _Folder(Path(text))


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path.parent if path.name == MANIFEST else path
        self.name = str(self._path)
        if not self._path.is_dir():
            shown = self.name if path.exists() else re.sub(r"^[^/]*:.*@", "", self.name)
            raise ValueError(
                "`source` is a bundle's folder, or a URL that starts with https:// or http://. "
                f"Received: source={shown!r}"
            )

    @contextmanager
    def open(self, file: str) -> Iterator[Opened]:
        if not (path := self._path / file).is_file():
            raise TransferError(f"{self.name} has no {file}")
        with path.open("rb") as opened:
            yield path.stat().st_size, iter(partial(opened.read, CHUNK_BYTES), b"")


class _WebFolder:
    """The URL's query goes with each request, and its login with those to its own server."""

    def __init__(self, url: str, ca_file: str | os.PathLike[str] | None) -> None:
        self.name = without_secrets(url).rstrip("/")
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # Its message may hold a part of the password.
            usable = False
        if not usable or "@" in parts.fragment:
            raise ValueError(
                "A URL looks like https://host/folder. In a password, write / as %2F, ? as %3F and "
                f"# as %23. Received: source={self.name!r}"
            )
        self._site = parts.scheme, parts.netloc.rpartition("@")[2]
        path = parts.path.removesuffix(f"/{MANIFEST}").rstrip("/")
        self._path, self._query = (quote(x, string.punctuation) for x in (path, parts.query))
        self._login = None
        if parts.username:
            password = unquote(parts.password or "") or os.environ.get(PASSWORD_VARIABLE, "")
            self._login = base64.b64encode(
                f"{unquote(parts.username)}:{password}".encode()
            ).decode()
        try:
            tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise ValueError(f"`ca_file` is unusable: {error}. Received: {ca_file}") from error
        self._opener = request.build_opener(PacedHandler(context=tls), _Redirects(self._signed))
        if parts.scheme == "http":
            logger.warning(
                "%s is plain http, so anyone on the way can read or replace the model",
                self.name,
            )

    @contextmanager
    def open(self, file: str) -> Iterator[Opened]:
        url = urlunsplit((*self._site, f"{self._path}/{file}", self._query, ""))
        headers = {"Accept-Encoding": "gzip", "User-Agent": "keras-janus"}
        headers |= {"Cache-Control": "no-cache"} if file == MANIFEST else {}
        with self._explaining(file):
            asked = self._signed(request.Request(url, headers=headers))
            response = self._opener.open(asked, timeout=_SILENCE_SECONDS)
        zipped = response.headers.get("Content-Encoding", "").lower() == "gzip"

        def chunks() -> Iterator[bytes]:
            with self._explaining(file):
                body = gzip.GzipFile(fileobj=response) if zipped else response
                yield from iter(partial(body.read, CHUNK_BYTES), b"")
                if response.length:  # What the server had yet to send.
                    raise EOFError

        with response:
            yield None if zipped else response.length, chunks()

    def _signed(self, asked: request.Request) -> request.Request:
        if self._login and (asked.type, asked.host) == self._site:
            asked.add_unredirected_header("Authorization", f"Basic {self._login}")
        return asked

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, HTTPException, zlib.error) as error:
            raise TransferError(f"Cannot fetch {file} from {self.name}: {_cause(error)}") from None


class _Redirects(request.HTTPRedirectHandler):
    def __init__(self, signed: Any) -> None:
        self._signed = signed

    def redirect_request(self, asked: request.Request, *reply: Any) -> Any:
        if (scheme := urlsplit(reply[-1]).scheme) not in ("https", urlsplit(asked.full_url).scheme):
            reply[0].close()
            raise URLError(f"it redirects to {scheme}, which is not secure")
        return self._signed(super().redirect_request(asked, *reply))


def _cause(error: object) -> str:
    """In our own words wherever the library's could hold a URL, and so a secret."""
    if isinstance(error, HTTPError):
        error.close()
        return f"the server answers {error.code} {responses.get(error.code, '')}".strip()
    if isinstance(error, URLError):
        return _cause(error.reason)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}). Give `ca_file`"
    if isinstance(error, TimeoutError):
        return f"the server was silent for {_SILENCE_SECONDS:g} s"
    if isinstance(error, OSError | str):
        return str(error)
    return "the reply is malformed, or was cut short"

"""The HTTP client for other people's servers, and showing a URL without its secrets."""

import base64
import gzip
import io
import ipaddress
import os
import re
import socket
import ssl
import string
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse, IncompleteRead, responses
from itertools import takewhile
from typing import Any
from urllib import request as urllib
from urllib.error import URLError
from urllib.parse import quote, unquote, urljoin, urlsplit

from keras_janus import __version__

_MAX_REDIRECTS, _REDIRECTS = 10, (301, 302, 303, 307, 308)
_SLOWEST_BYTES_A_SECOND = 1000
_SCHEME = re.compile(r"([A-Za-z][\w+]*(:/+|//+))?")  # Also with its colon or a slash left out.
_HOST = re.compile(r"(\[[\w:.%]*\]|[\w.-]*)(:\d*$)?")
_LIKE_A_URL = re.compile(r"[:@?&]|^\s*(https?\b|[\w-]+(\.[\w-]+)+/)", re.IGNORECASE)
# Any other step of a path may be a token.
_COMMON_STEP = re.compile(
    r"((axis|cam|camera|cgi|bin|ch|channels?|feed|h26[45]|hls|image|index|live|main|master|media"
    r"|mjpe?g|playlist|preview|realmonitor|snapshot|stream|streaming|sub|video)[_-]?\d{0,2}){1,3}"
    r"(\.(amp|cgi|flv|jpe?g|m3u8|mjpe?g|mp4|sdp|ts))?|\d{0,3}",
    re.IGNORECASE,
)


def without_secrets(url: str) -> str:
    """The scheme, the host, and as much of the path as is made of common words.

    `url` may be mistyped in any way, and may have any scheme.

    >>> without_secrets("rtsp://admin:p@ss@10.0.0.7:554/live/Zq8xK2?token=abc")
    'rtsp://10.0.0.7:554/live/...'
    """
    scheme = _start(_SCHEME, url := url.strip())
    login, _, place = url.removeprefix(scheme).rpartition("@")
    if re.search("[/?][^#]*$", login):  # The "@" may be inside a token, and not before the host.
        return f"{scheme}..."
    # Cameras also take passwords as `name=value`, in the query or in the path.
    host, *steps = re.split("/[^/]*[=&;]", re.split("[?#]", place)[0])[0].split("/")
    if (valid := _start(_HOST, host)) != host:  # Such as a login without its "@".
        return f"{scheme}{valid}..."
    shown = list(takewhile(_COMMON_STEP.fullmatch, steps))
    return scheme + "/".join([host, *shown, *["..."] * (shown != steps)])


def shown_path(path: str | os.PathLike[str]) -> str:
    """A path that does not exist may be a mistyped URL, which is shown `without_secrets`."""
    text = os.fspath(path)
    return without_secrets(text) if _LIKE_A_URL.search(text) and not os.path.lexists(text) else text


def _start(pattern: re.Pattern[str], text: str) -> str:
    return match[0] if (match := pattern.match(text)) else ""


class HttpError(OSError):
    """Why a request failed, in words that hold no URL and nothing that the server wrote.

    `status` is the server's answer, if it gave one, and `retry_after` the seconds that it asks for.
    """

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status, self.retry_after = status, retry_after


class CertificateError(HttpError):
    """The server's certificate is not trusted."""


class PlainHttpError(HttpError):
    """The request would have left this machine unprotected, and was not made."""


def tls_context(ca_file: str | os.PathLike[str] | None, *, also_system: bool) -> ssl.SSLContext:
    """It trusts `ca_file`. The system's authorities are those of $SSL_CERT_FILE, if that is set."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"`ca_file` is unusable: {error}. Received: {ca_file}") from error
    if ca_file and also_system:
        context.load_default_certs()
    return context


class HttpClient:
    """Each request has a connection of its own, so there is nothing to close but its reply.

    Proxies come from the environment. A login in a URL serves this and all later requests to that
    server, and goes to no other. Cookies are kept.

    Args:
        timeout: The longest silence, in seconds. A reply also fails once it lags by this much
            behind 1,000 bytes a second, since a server that drips would never be silent.
        ca_file: The authorities to trust, in place of the system's unless `also_system`.
        password: For a URL that has a user and no password.
        is_camera: If so, a redirect may lead from https to plain http, and a login is sent only
            when the server asks, so that one that asks for Digest never gets the plain password.
            Some file servers never ask.
        allow_http: Whether plain http may go beyond loopback, also by a redirect or a proxy.
    """

    def __init__(
        self,
        timeout: float,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        also_system: bool = False,
        password: str = "",
        is_camera: bool = False,
        allow_http: bool = True,
    ) -> None:
        self._tls = tls_context(ca_file, also_system=also_system)
        self._timeout, self._password, self._is_camera = timeout, password, is_camera
        self._logins: dict[tuple[str, str], tuple[str, str]] = {}  # By scheme and host.
        # urllib's own redirects read a body of any size, and its logins retry a wrong password.
        self._opener = urllib.OpenerDirector()
        self._opener.addheaders = [("User-agent", f"keras-janus/{__version__}")]
        transport = _Transport(self._tls, allow_http)
        for handler in (urllib.ProxyHandler(), urllib.HTTPCookieProcessor(), transport):
            self._opener.add_handler(handler)

    def get(self, url: str, headers: Mapping[str, str] | None = None) -> "Reply":
        """Follows redirects, with `headers`, so those must hold no secret. Raises unless 2xx."""
        with _explaining(self._timeout):
            for _ in range(_MAX_REDIRECTS + 1):
                url = self._take_login(url)
                response = self._get_with_login(url, dict(headers or {}))
                if response.status not in _REDIRECTS or not response.headers["Location"]:
                    return Reply(_successful(response), self._timeout)
                response.close()
                allowed = "https", "http" if self._is_camera else _site(url)[0]
                url = urljoin(url, response.headers["Location"])
                if (scheme := _site(url)[0]) not in allowed:
                    raise HttpError(f"it redirects to {scheme:.10}, which is not secure")
            raise HttpError(f"it redirects more than {_MAX_REDIRECTS} times")

    def post(self, url: str, body: bytes, headers: dict[str, str]) -> None:
        """Raises unless the status is 2xx. A redirect is not followed: it would drop the body."""
        with _explaining(self._timeout):
            _successful(self._send(url, headers, body)).close()

    def _take_login(self, url: str) -> str:
        """Remembers the URL's login, and returns the rest as it goes on the wire."""
        parts, (scheme, host) = urlsplit(url), _site(url)
        if scheme not in ("http", "https") or not parts.hostname:
            raise HttpError("a URL must start with http:// or https:// and a host")
        if parts.username:
            password = unquote(parts.password or "") or self._password
            self._logins[scheme, host] = unquote(parts.username), password
        path, query = (quote(part, string.punctuation) for part in (parts.path, parts.query))
        return parts._replace(netloc=host, path=path, query=query, fragment="").geturl()

    def _get_with_login(self, url: str, headers: dict[str, str]) -> HTTPResponse:
        scheme, host = _site(url)
        # A login that was given for plain http also serves the same server's https.
        login = self._logins.get((scheme, host)) or self._logins.get(("http", host))
        offered = _basic(*login) if login and not self._is_camera else {}
        response = self._send(url, headers | offered)
        asked = _answer(response, login) if login and response.status == 401 else {}
        if asked and asked != offered:
            response.close()
            return self._send(url, headers | asked)
        return response

    def _send(self, url: str, headers: dict[str, str], body: bytes | None = None) -> HTTPResponse:
        return self._opener.open(urllib.Request(url, body, headers), timeout=self._timeout)


class Reply(io.IOBase):
    """A body to read and then close. It is decompressed, and raises if it is cut short.

    Attributes:
        url: Where it came from, after any redirect. It has no login, but may hold a token.
        size: How many bytes it will give, if that is known beforehand.
        start: The place of its first byte in the whole, if the server has served a `Range`.
    """

    def __init__(self, response: HTTPResponse, timeout: float) -> None:
        self.url, self._response, self._timeout = response.url, response, timeout
        compressed = "gzip" in response.headers.get("Content-Encoding", "").lower()
        self._body = gzip.GzipFile(fileobj=response, mode="rb") if compressed else response
        self.size = None if compressed else response.length
        served = re.match(r"bytes (\d{1,18})-", response.headers.get("Content-Range", ""))
        self.start = int(served[1]) if served and response.status == 206 else 0

    def read1(self, size: int) -> bytes:
        """Up to `size` bytes of what has come. It waits only if nothing has."""
        with _explaining(self._timeout):
            if not (data := self._body.read1(size)) and self._response.length:
                raise IncompleteRead(data)
            return data

    def close(self) -> None:
        self._response.close()


def _successful(response: HTTPResponse) -> HTTPResponse:
    if 200 <= (status := response.status) < 300:
        return response
    response.close()
    phrase = responses.get(status, "")  # The server's own words could repeat a token.
    wait = _seconds_until(response.headers.get("Retry-After", "").strip())
    raise HttpError(f"the server answers {status} {phrase}".strip(), status, wait)


def _seconds_until(when: str) -> float:
    """`when` is a number of seconds, or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(when)
        return max(mktime_tz(date) - time.time() if date else float(int(when)), 0)
    return 0


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _site(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def _basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def _answer(refusal: HTTPResponse, login: tuple[str, str]) -> dict[str, str]:
    """The header that a 401 asks for, or none if it asks for neither Digest nor Basic."""
    challenges = (x.partition(" ") for x in refusal.headers.get_all("WWW-Authenticate", []))
    schemes = {scheme.lower(): fields for scheme, _, fields in challenges}
    if "digest" not in schemes:
        return _basic(*login) if "basic" in schemes else {}
    passwords = urllib.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, refusal.url, *login)
    fields = urllib.parse_keqv_list([x for x in urllib.parse_http_list(schemes["digest"]) if x])
    handler = urllib.HTTPDigestAuthHandler(passwords)
    digest = handler.get_authorization(urllib.Request(refusal.url), fields)
    return {"Authorization": f"Digest {digest}"} if digest else {}


class _Transport(urllib.HTTPHandler, urllib.HTTPSHandler):
    """It comes after the proxy is chosen, so a request's `host` is the proxy's if there is one."""

    def __init__(self, tls: ssl.SSLContext, allow_http: bool) -> None:
        super().__init__(context=tls)
        self._allow_http = allow_http

    def do_open(self, http_class: Any, req: urllib.Request, **options: Any) -> HTTPResponse:
        is_local = _is_loopback(req.full_url) and _is_loopback(f"//{req.host}")
        if _site(req.full_url)[0] == "http" and not (self._allow_http or is_local):
            raise PlainHttpError("anyone on the way of plain http can read and change it")
        proxy = urllib.getproxies().get(_site(req.full_url)[0], "")
        if req.host != urllib.Request(req.full_url).host and proxy.lower().startswith("https:"):
            # urllib would open its tunnel, and send the proxy's password, without TLS.
            raise HttpError("a proxy must be named with http://, and this one has https://")
        paced: Any = type("Connection", (http_class,), {"response_class": _PacedResponse})
        return super().do_open(paced, req, **options)


class _PacedResponse(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_PacedReader(self.fp.detach(), sock.gettimeout()))


class _PacedReader(io.RawIOBase):
    """Fails once the bytes lag by `timeout` behind the slowest rate."""

    def __init__(self, raw: Any, timeout: float | None) -> None:
        self._raw, self._timeout, self._lag = raw, timeout, 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        started = time.monotonic()
        count = int(self._raw.readinto(buffer))
        self._lag = max(self._lag + time.monotonic() - started - count / _SLOWEST_BYTES_A_SECOND, 0)
        if self._timeout and self._lag > self._timeout:
            raise HttpError(f"the server sends under {_SLOWEST_BYTES_A_SECOND:,} bytes a second")
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


@contextmanager
def _explaining(timeout: float) -> Iterator[None]:
    """Raises an `HttpError` in place of the library's errors, which may quote a URL."""
    try:
        yield
    except (OSError, ValueError, EOFError, HTTPException, zlib.error) as error:
        raise _explained(error.reason if isinstance(error, URLError) else error, timeout) from None


def _explained(error: object, timeout: float) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, ssl.SSLCertVerificationError):
        return CertificateError(f"its certificate is not trusted ({error.verify_message})")
    if isinstance(error, TimeoutError):
        return HttpError(f"the server was silent for {timeout:g} s")
    if isinstance(error, OSError) and error.strerror:
        return HttpError(error.strerror)
    if isinstance(error, EOFError):
        return HttpError("its compressed data was cut short, or is half copied there")
    if refused := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return HttpError(f"the proxy answers {refused[1]}")
    return HttpError("the URL or the reply is malformed, or the reply was cut short")

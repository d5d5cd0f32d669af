"""The HTTP client for other people's servers, and showing a URL without its secrets.

Importing this is cheap: urllib3 is loaded at the first request.
"""

import base64
import functools
import io
import ipaddress
import os
import re
import socket
import ssl
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse, responses
from itertools import takewhile
from typing import Any, Self
from urllib import request as urllib_request
from urllib.parse import quote, unquote, urljoin, urlsplit

from keras_janus import __version__

_MAX_REDIRECTS = 10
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

    Proxies come from the environment, as for urllib. A login in a URL serves this and all later
    requests to that server, and goes to no other. Cookies are kept.

    Args:
        timeout: The longest silence, in seconds. A reply also fails once it lags by this much
            behind 1,000 bytes a second, since a server that drips would never be silent.
        ca_file: The authorities to trust, in place of the system's unless `also_system`.
        password: For a URL that has a user and no password.
        wait_for_challenge: Whether a login is sent only when the server asks. A camera that asks
            for Digest then never gets the plain password. Some file servers never ask.
        allow_downgrade: Whether a redirect may lead from https to plain http.
        allow_http: Whether plain http may go beyond loopback, also by a redirect or a proxy.
    """

    def __init__(
        self,
        timeout: float,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        also_system: bool = False,
        password: str = "",
        wait_for_challenge: bool = False,
        allow_downgrade: bool = False,
        allow_http: bool = True,
    ) -> None:
        from http.cookiejar import CookieJar

        self._tls = tls_context(ca_file, also_system=also_system)
        self._timeout, self._password, self._allow_http = timeout, password, allow_http
        self._wait_for_challenge, self._allow_downgrade = wait_for_challenge, allow_downgrade
        self._logins: dict[tuple[str, str], tuple[str, str]] = {}  # By scheme and host.
        self._cookies = CookieJar()

    def get(self, url: str, headers: Mapping[str, str] | None = None) -> "Reply":
        """Follows redirects, with `headers`, so those must hold no secret. Raises unless 2xx."""
        with _explaining(self._timeout):
            for _ in range(_MAX_REDIRECTS + 1):
                url = self._take_login(url)
                response = self._get_with_login(url, dict(headers or {}))
                if not (location := response.get_redirect_location()):
                    return Reply(url, response, self._timeout)
                response.close()
                target = urljoin(url, location)
                allowed = "https", "http" if self._allow_downgrade else _site(url)[0]
                if _site(target)[0] not in allowed:
                    raise HttpError(f"it redirects to {_site(target)[0]:.10}, which is not secure")
                url = target
            raise HttpError(f"it redirects more than {_MAX_REDIRECTS} times")

    def post(self, url: str, body: bytes, headers: dict[str, str]) -> None:
        """Raises unless the status is 2xx. A redirect is not followed: it would drop the body."""
        with _explaining(self._timeout):
            response = self._send(urllib_request.Request(url, body, headers))
            Reply(url, response, self._timeout).close()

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

    def _get_with_login(self, url: str, headers: dict[str, str]) -> Any:
        request = urllib_request.Request(url, None, headers)
        scheme, host = _site(url)
        # A login that was given for plain http also serves the same server's https.
        login = self._logins.get((scheme, host)) or self._logins.get(("http", host))
        if login and not self._wait_for_challenge:
            request.add_header("Authorization", _basic(*login))
        response = self._send(request)
        if login and response.status == 401:
            answer = _answer(response.headers.getlist("WWW-Authenticate"), request, login)
            if answer not in (None, request.get_header("Authorization")):
                response.close()
                again = headers | {"Authorization": str(answer)}
                return self._send(urllib_request.Request(url, None, again))
        return response

    def _send(self, request: urllib_request.Request) -> Any:
        url, proxy = request.full_url, _proxy_for(request.full_url)
        is_local = _is_loopback(url) and _is_loopback(proxy or url)
        if request.type == "http" and not (self._allow_http or is_local):
            raise PlainHttpError("anyone on the way of plain http can read and change it")
        self._cookies.add_cookie_header(request)
        usual = {"User-agent": f"keras-janus/{__version__}", "Connection": "close"}
        response = _pool_manager(proxy, self._tls).urlopen(
            request.get_method(),
            url,
            body=request.data,
            headers=usual | dict(request.header_items()),
            timeout=self._timeout,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        self._cookies.extract_cookies(response, request)
        return response


class Reply:
    """A body to read and then close. It is decompressed, and raises if it is cut short.

    Attributes:
        url: Where it came from, after any redirect. It has no login, but may hold a token.
        size: How many bytes it will give, if that is known beforehand.
        start: The place of its first byte in the whole, if the server has served a `Range`.
    """

    def __init__(self, url: str, response: Any, timeout: float) -> None:
        if not 200 <= (status := response.status) < 300:
            response.close()
            wait = _retry_after(response)
            phrase = responses.get(status, "")  # The server's own words could repeat a token.
            raise HttpError(f"the server answers {status} {phrase}".strip(), status, wait)
        self.url, self._response, self._timeout = url, response, timeout
        compressed = response.headers.get("Content-Encoding", "identity") != "identity"
        self.size: int | None = None if compressed else response.length_remaining
        served = re.match(r"bytes (\d{1,18})-", response.headers.get("Content-Range", ""))
        self.start = int(served[1]) if served and status == 206 else 0

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end."""
        with _explaining(self._timeout):
            return self._response.read(size)

    def read1(self, size: int) -> bytes:
        """Up to `size` bytes of what has come. It waits only if nothing has."""
        with _explaining(self._timeout):
            return self._response.read1(size, decode_content=True)

    def close(self) -> None:
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _retry_after(response: Any) -> float:
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().get_retry_after(response) or 0
    return 0


def _proxy_for(url: str) -> str | None:
    scheme, host = _site(url)
    if (proxy := urllib_request.getproxies().get(scheme)) and not urllib_request.proxy_bypass(host):
        return proxy if "://" in proxy else f"http://{proxy}"
    return None


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _site(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _answer(
    challenges: list[str], request: urllib_request.Request, login: tuple[str, str]
) -> str | None:
    """The `Authorization` that a 401 asks for. urllib3 has no Digest, so urllib computes that."""
    schemes = {x.partition(" ")[0].lower(): x.partition(" ")[2] for x in challenges}
    if "digest" not in schemes:
        return _basic(*login) if "basic" in schemes else None
    passwords = urllib_request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, request.full_url, *login)
    fields = filter(None, urllib_request.parse_http_list(schemes["digest"]))
    digest = urllib_request.HTTPDigestAuthHandler(passwords).get_authorization(
        request, urllib_request.parse_keqv_list(list(fields))
    )
    return f"Digest {digest}" if digest else None


def _pool_manager(proxy: str | None, tls: ssl.SSLContext) -> Any:
    import urllib3

    manager: Any
    if proxy:
        parts, headers = urlsplit(proxy), {}
        if parts.username:
            login = unquote(parts.username), unquote(parts.password or "")
            headers["Proxy-Authorization"] = _basic(*login)
        manager = urllib3.ProxyManager("://".join(_site(proxy)), 1, None, headers, ssl_context=tls)
    else:
        manager = urllib3.PoolManager(1, ssl_context=tls)
    manager.pool_classes_by_scheme = {
        scheme: _paced_pool(pool) for scheme, pool in manager.pool_classes_by_scheme.items()
    }
    return manager


@functools.cache
def _paced_pool(pool: Any) -> type:
    """urllib3's class `pool`, whose replies are read through `_PacedReader`."""
    connection = type("Connection", (pool.ConnectionCls,), {"response_class": _PacedResponse})
    return type("Pool", (pool,), {"ConnectionCls": connection})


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
    """Raises an `HttpError` in place of the libraries' errors, which may quote a URL."""
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (OSError, ValueError, HTTPException, HTTPError) as error:
        raise _explained(error, timeout) from None


def _explained(error: BaseException | None, timeout: float) -> HttpError:
    while error is not None:  # urllib3 wraps the error that says what happened.
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ssl.SSLCertVerificationError):
            return CertificateError(f"its certificate is not trusted ({error.verify_message})")
        if isinstance(error, TimeoutError):
            return HttpError(f"the server was silent for {timeout:g} s")
        if isinstance(error, OSError) and error.strerror:
            return HttpError(error.strerror)
        if refused := re.match(r"Tunnel connection failed: (\d+)", str(error)):
            return HttpError(f"the proxy answers {refused[1]}")
        wrapped = (x for x in error.args if isinstance(x, BaseException))
        error = error.__cause__ or next(wrapped, None)
    return HttpError("the URL or the reply is malformed, or the reply was cut short")

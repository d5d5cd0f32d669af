"""Fetching an HLS stream for FFmpeg, which by itself passes no TLS option on to the segments."""

import base64
import io
import logging
import re
import ssl
import string
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urljoin, urlsplit

from keras_janus.media.video.decoder import VideoError
from keras_janus.media.video.ffmpeg import open_container

logger = logging.getLogger("keras_janus")

_MAX_BYTES = 2**28  # Of what must be held whole: a playlist, or an encrypted segment.
_LINK = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=[:,]URI=")[^"]+', re.MULTILINE)
# A segment's tags, and its link.
_SEGMENT = re.compile(r"((?:^#.*\n\s*)+)(.*\S)?", re.MULTILINE)


class HlsFetcher:
    """FFmpeg would pass over an error, so one is kept in `failure`, and what follows is empty."""

    def __init__(self, name: str, timeout: float) -> None:
        self.failure: str | None = None
        self._name, self._timeout, self._warned = name, timeout, False
        self._tags: dict[str, dict[str, str]] = {}  # By playlist, then by link.
        self._logins = request.HTTPPasswordMgrWithDefaultRealm()
        self._opener = request.OpenerDirector()  # Unlike the default one, it opens no local file.
        for handler in (
            request.ProxyHandler(),
            request.UnknownHandler(),
            request.HTTPHandler(),
            request.HTTPSHandler(context=ssl.create_default_context()),
            request.HTTPBasicAuthHandler(self._logins),
            request.HTTPDigestAuthHandler(self._logins),
            request.HTTPCookieProcessor(),
            request.HTTPRedirectHandler(),
            request.HTTPDefaultErrorHandler(),
            request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def open(self, url: str, flags: int, options: dict[str, str]) -> Any:
        """PyAV's `io_open`. `options` hold a segment's range of bytes, and its key."""
        with self.noting_failure():
            if self.failure is None:
                return self._part(url, options)
        return io.BytesIO()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        import av

        try:
            yield
        except (OSError, HTTPException, ValueError, av.FFmpegError) as error:
            self.failure = self.failure or _cause(error)

    def _part(self, url: str, options: dict[str, str]) -> Any:
        link = url.removeprefix("crypto+")
        tags = "".join(links.get(link, "") for links in self._tags.values())
        if "#EXT-X-GAP" in tags:
            return io.BytesIO()
        try:
            response = self._get(link, options)
        except HTTPError as error:
            if error.code not in (404, 410) or "#EXTINF" not in tags:
                raise
            if not self._warned:  # A live server deletes its old ones.
                logger.warning("Missing segments are skipped in %s", self._name)
            self._warned = True
            return io.BytesIO()
        if url.startswith("crypto+"):
            return io.BytesIO(_decrypted(_whole(response), options))
        start = response.read(7)
        if start != b"#EXTM3U":
            return _Segment(start, response, self)
        # FFmpeg cannot see a redirect, so each link is made absolute.
        text = (start + _whole(response)).decode(errors="replace")
        text = _LINK.sub(lambda found: urljoin(response.url, found[0]), text)
        self._tags[link] = {segment: tags for tags, segment in _SEGMENT.findall(text)}
        return io.BytesIO(text.encode())

    def _get(self, url: str, options: dict[str, str]) -> Any:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if parts.username:
            self._logins.add_password(
                None, host, unquote(parts.username), unquote(parts.password or "")
            )
        url = quote(parts._replace(netloc=host).geturl(), safe=string.punctuation)
        headers = {"User-Agent": "keras-janus"}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        return self._opener.open(request.Request(url, headers=headers), timeout=self._timeout)


class _Segment:
    """A response whose first bytes were already read."""

    def __init__(self, start: bytes, response: Any, fetcher: HlsFetcher) -> None:
        self._start, self._response, self._fetcher = io.BytesIO(start), response, fetcher

    def read(self, size: int) -> bytes:
        with self._fetcher.noting_failure():
            data = self._start.read(size) or self._response.read1(size)
            if not data and self._response.length:
                raise VideoError("a segment is cut short")
            return data
        return b""

    def close(self) -> None:
        self._response.close()


def _whole(response: Any) -> bytes:
    with response:
        data = response.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise VideoError(f"a playlist or an encrypted segment is over {_MAX_BYTES >> 20} MB")
    return data


def _decrypted(data: bytes, options: dict[str, str]) -> bytes:
    """Python has no AES, so FFmpeg undoes it."""
    source = f"crypto:data:video/mp2t;base64,{base64.b64encode(data).decode()}"
    keys = {"key": options["key"], "iv": options["iv"], "protocol_whitelist": "crypto,data"}
    with open_container(source, format="data", container_options=keys) as container:
        return b"".join(bytes(packet) for packet in container.demux() if packet.size)


def _cause(error: Exception) -> str:
    """Never the text of an error that may quote a URL."""
    if isinstance(error, HTTPError):
        return f"the server returned {error.code} for a playlist or a segment"
    reason = getattr(error, "reason", error)
    if isinstance(reason, ssl.SSLCertVerificationError):
        return f"a certificate is not trusted ({reason.verify_message}): see $SSL_CERT_FILE"
    if isinstance(reason, VideoError | TimeoutError):
        return str(reason)
    return getattr(reason, "strerror", None) or "a playlist or a segment cannot be fetched"

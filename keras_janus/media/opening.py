"""Opening a camera, a URL or a pipe as PyAV's container."""

import base64
import io
import logging
import os
import re
import selectors
import ssl
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urljoin
from urllib.request import getproxies

from keras_janus.core.checks import is_integer
from keras_janus.core.http import CertificateError, HttpClient, HttpError, Reply, without_secrets
from keras_janus.media import decoding
from keras_janus.media.decoding import VideoError, import_av, open_container
from keras_janus.media.images import is_open_file, name_of

logger = logging.getLogger("keras_janus")

SCHEMES = ("rtsp", "rtsps", "http", "https")
PASSWORD_VARIABLE = "KERAS_JANUS_CAMERA_PASSWORD"
_POLL_SECONDS = 0.1
# These formats open further URLs, whose certificates FFmpeg would not check.
_PLAYLISTS = {"hls", "dash", "concat", "imf"}
_MAX_BYTES = 2**28  # Of what must be held whole: a playlist, or an encrypted segment.
_LINK = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=[:,]URI=")[^"]+', re.MULTILINE)
# A segment's tags, and its link.
_SEGMENT = re.compile(r"((?:^#.*\n\s*)+)(.*\S)?", re.MULTILINE)


@dataclass(frozen=True)
class Address:
    """Where FFmpeg finds a feed. `name` is safe to show, and `location` may hold a password."""

    kind: Literal["url", "camera", "pipe"]
    name: str
    location: Any = field(repr=False)  # Text, or the caller's open pipe.
    options: dict[str, str]
    format: str | None = None


def binary_file(file: Any) -> Any:
    """The bytes of what the caller has opened, perhaps as text, such as `sys.stdin`."""
    file = file.buffer if isinstance(file, io.TextIOWrapper) else file
    rule = 'A file must be open for reading bytes, as by "rb".'
    if getattr(file, "closed", False):
        raise VideoError(f"{rule} Received: a closed file")
    if isinstance(file, io.TextIOBase):
        raise VideoError(f"{rule} Received: {type(file).__name__}")
    if hasattr(file, "readable") and not file.readable():
        raise VideoError(f"{rule} Received: a file that is open for writing")
    return file


def address_of(source: Any) -> Address | None:
    """None for what is no feed: a file that can seek, its path or its bytes, or frames."""
    stored = getattr(source, "fileobj", source)  # A gzip file claims to seek, even on a pipe.
    if is_open_file(source) and not (hasattr(stored, "seekable") and stored.seekable()):
        return Address("pipe", name_of(source), source, {"protocol_whitelist": "none"})
    if is_integer(source):
        return _camera_address(int(source))
    return _named_address(os.fspath(source)) if isinstance(source, str | os.PathLike) else None


def _named_address(text: str) -> Address | None:
    path = Path(text)
    if text == "-":
        if os.isatty(0):
            raise VideoError("Standard input is a terminal: pipe a video into it")
        return Address("pipe", "standard input", "fd:", {"fd": "0", "protocol_whitelist": "fd"})
    if re.match(r"\s*[A-Za-z][\w+]+://", text):
        return _url_address(text)
    if path.is_fifo():
        return Address("pipe", text, f"file:{text}", {"protocol_whitelist": "file"})
    if path.is_dir():
        raise VideoError(f"{text} is a folder, and a stream is one video or camera")
    if path.exists():
        return _camera_address(text) if path.is_char_device() else None
    if text.isdecimal():
        return _camera_address(int(text))
    # It may be a mistyped URL, with a password.
    mistyped = re.search(r":.*@|[?&].*=|^\s*[\w.+-]{2,}:[/\d]", text)
    name = without_secrets(text) if mistyped else text
    raise VideoError(f"Cannot read {name}: it is no file, and no URL such as rtsp://host/path")


def _url_address(url: str) -> Address:
    scheme, _, rest = url.strip().partition("://")
    scheme, name = scheme.lower(), without_secrets(url)
    if scheme not in SCHEMES:
        raise VideoError(f"A URL must start with one of {', '.join(SCHEMES)}. Received: {name}")
    login, _, host = re.split("[/?#]", rest)[0].rpartition("@")
    if not re.fullmatch(r"(\[[^]]+\]|[^:\s]+)(:\d*)?", host):
        raise VideoError(
            f"Cannot read {name}: its host or port is malformed. "
            f"Give a password as ${PASSWORD_VARIABLE}, or write / as %2F, ? as %3F and # as %23"
        )
    if login and ":" not in login and (password := os.environ.get(PASSWORD_VARIABLE)):
        # FFmpeg keeps 127 characters of an RTSP login, so what can stay plain does.
        escaped = quote(os.fsencode(password), safe="!$&'()*,:;=")
        rest = f"{login}:{escaped}{rest.removeprefix(login)}"
    options = {
        # No playlist or redirect can lead to a local file.
        "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto",
        # Over UDP, each lost packet smears the picture until the next key frame.
        "rtsp_flags": "prefer_tcp",
        "allowed_media_types": "video",
        "tls_verify": "1",
    }
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    if scheme == "https":  # FFmpeg knows only $http_proxy, and would use it for this too.
        proxy = getproxies().get("https", "")
        options["http_proxy"] = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    return Address("url", name, f"{scheme}://{rest}", options)


def _camera_address(camera: int | str) -> Address:
    """A camera by its number, or by its device's path."""
    if sys.platform == "darwin":
        options = {"framerate": "30"}  # FFmpeg's default of 29.97 is refused.
        return Address("camera", f"camera {camera}", f"{camera}:none", options, "avfoundation")
    path = camera if isinstance(camera, str) else f"/dev/video{camera}"
    return Address("camera", f"the camera {path}", path, {}, "v4l2")


@contextmanager
def open_address(address: Address, stop: threading.Event) -> Iterator[Any]:
    """FFmpeg takes a failure of our own readers for an end, so that is raised in its place."""
    failures = _Failures()
    try:
        with _open(address, failures, stop) as container:
            yield container
    except (import_av().FFmpegError, VideoError):
        if not failures.first:
            raise
    if failures.first:
        raise VideoError(failures.first)


def _open(address: Address, failures: "_Failures", stop: threading.Event) -> Any:
    av, location = import_av(), address.location
    options = {**address.options, "analyzeduration": "500000"}
    if not isinstance(location, str):
        return open_container(_Reader(location, failures, stop), container_options=options)
    timeout = None if address.kind == "pipe" else decoding.SILENCE_SECONDS
    if not location.startswith("http"):
        return open_container(
            location, format=address.format, container_options=options, timeout=timeout
        )
    formats = {"format_whitelist": ",".join(av.formats_available - _PLAYLISTS)}
    with suppress(av.ArgumentError):  # How FFmpeg refuses a format that is not listed.
        return open_container(location, container_options=options | formats, timeout=timeout)
    fetcher = _HlsFetcher(address.name, failures, stop)
    playlist = fetcher.open(location, 0, {})
    playlist.name = location  # Where FFmpeg reloads a live one from.
    # FFmpeg can keep a connection open only if it is one of its own.
    options |= {"http_persistent": "0", "http_multiple": "0"}
    return open_container(
        playlist, format="hls", container_options=options, timeout=timeout, io_open=fetcher.open
    )


class _Failures:
    """Keeps the `first` error of the calls that FFmpeg makes, which PyAV would only print."""

    first: str | None = None

    @contextmanager
    def noted(self, context: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A caller's file may raise anything.
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            remedy = ": see $SSL_CERT_FILE" if isinstance(error, CertificateError) else ""
            self.first = self.first or context + cause + remedy


class _Reader:
    """Gives FFmpeg whatever has come from a caller's pipe or a reply. It never closes that.

    A pipe's descriptor will not do: the object may hold bytes in a buffer, or decompress them, and
    the number goes to another file once the object is collected.
    """

    def __init__(self, file: Any, failures: _Failures, stop: threading.Event) -> None:
        self._file, self._failures, self._stop = file, failures, stop
        self._read = getattr(file, "read1", None) or file.read

    def read(self, size: int) -> bytes:
        with self._failures.noted():
            if self._is_ready():
                return self._read(size)
        return b""

    def _is_ready(self) -> bool:
        """A read that waited on a pipe would hold its lock, and so block its owner's `close`."""
        raw = getattr(self._file, "raw", self._file)
        is_fifo = isinstance(raw, io.FileIO) and stat.S_ISFIFO(os.fstat(raw.fileno()).st_mode)
        if not is_fifo or os.name != "posix":
            return True
        while not self._stop.is_set():
            with selectors.DefaultSelector() as selector:
                selector.register(raw, selectors.EVENT_READ)
                if selector.select(_POLL_SECONDS):
                    return True
        return False


class _HlsFetcher:
    """Fetches an HLS stream for FFmpeg, which by itself passes no TLS option on to the segments.

    FFmpeg would skip a segment that fails, so whatever follows a failure is empty.
    """

    def __init__(self, name: str, failures: _Failures, stop: threading.Event) -> None:
        self._name, self._failures, self._stop, self._warned = name, failures, stop, False
        self._tags: dict[str, dict[str, str]] = {}  # By playlist, then by link.
        self._http = HttpClient(decoding.SILENCE_SECONDS, is_camera=True)

    def open(self, url: str, flags: int, options: dict[str, str]) -> Any:
        """PyAV's `io_open`. `options` hold a segment's range of bytes, and its key."""
        with self._failures.noted("a playlist or a segment cannot be fetched: "):
            if not self._failures.first:
                return self._part(url, options)
        return io.BytesIO()

    def _part(self, url: str, options: dict[str, str]) -> Any:
        link = url.removeprefix("crypto+")
        tags = "".join(links.get(link, "") for links in self._tags.values())
        if "#EXT-X-GAP" in tags:
            return io.BytesIO()
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        try:
            response = self._http.get(link, headers)
        except HttpError as error:
            if error.status not in (404, 410) or "#EXTINF" not in tags:
                raise
            if not self._warned:  # A live server deletes its old ones.
                logger.warning("Missing segments are skipped in %s", self._name)
            self._warned = True
            return io.BytesIO()
        if url.startswith("crypto+"):
            return io.BytesIO(_decrypted(_whole(response), options))
        if "#EXTINF" in tags:  # It plays as it comes. The reply closes once FFmpeg lets go of it.
            return _Reader(response, self._failures, self._stop)
        if not (data := _whole(response)).startswith(b"#EXTM3U"):
            return io.BytesIO(data)
        text = data.decode(errors="replace")
        try:  # FFmpeg cannot see a redirect, so each link is made absolute.
            text = _LINK.sub(lambda found: urljoin(response.url, found[0]), text)
        except ValueError:  # Its message may quote a password.
            raise VideoError("a link is malformed") from None
        self._tags[link] = {segment: tags for tags, segment in _SEGMENT.findall(text)}
        return io.BytesIO(text.encode())


def _whole(response: Reply) -> bytes:
    data = bytearray()
    with response:
        while part := response.read1(2**16):
            data += part
            if len(data) > _MAX_BYTES:
                raise VideoError(f"it is over {_MAX_BYTES >> 20} MB")
    return bytes(data)


def _decrypted(data: bytes, options: dict[str, str]) -> bytes:
    """Python has no AES, so FFmpeg undoes it."""
    source = f"crypto:data:video/mp2t;base64,{base64.b64encode(data).decode()}"
    keys = {"key": options["key"], "iv": options["iv"], "protocol_whitelist": "crypto,data"}
    with open_container(source, format="data", container_options=keys) as container:
        return b"".join(bytes(packet) for packet in container.demux() if packet.size)

"""Opening a camera, a URL, a pipe or a caller's open file as PyAV's container."""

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
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urljoin
from urllib.request import getproxies

from keras_janus.core.checks import is_integer
from keras_janus.core.http import CertificateError, HttpClient, HttpError, Reply, without_secrets
from keras_janus.media.decoding import VideoError, import_av, open_container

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
    """Where FFmpeg finds a feed.

    `name` is safe to show. `location` may hold a password. An open `file` has none.
    """

    kind: Literal["url", "camera", "pipe"]
    name: str
    location: str = field(repr=False)
    options: dict[str, str]
    format: str | None = None
    file: Any = None


def address_of(source: Any) -> Address | None:
    """None for what is no feed: a plain file's path, bytes, or frames."""
    # Not all files are `IOBase`, as `tempfile`'s. And `read` is no sign: a camera's gives a frame.
    if isinstance(source, io.IOBase) or hasattr(source, "readinto"):
        return None if isinstance(source, io.BytesIO) else _file_address(source)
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


def _file_address(file: Any) -> Address:
    """A file or a pipe that the caller has opened, perhaps as text, such as `sys.stdin`."""
    file = file.buffer if isinstance(file, io.TextIOWrapper) else file
    rule = 'A file must be open for reading bytes, as by "rb".'
    if getattr(file, "closed", False):
        raise VideoError(f"{rule} Received: a closed file")
    if isinstance(file, io.TextIOBase):
        raise VideoError(f"{rule} Received: {type(file).__name__}")
    if hasattr(file, "readable") and not file.readable():
        raise VideoError(f"{rule} Received: a file that is open for writing")
    name = getattr(file, "name", None)
    if not name or not isinstance(name, str):
        name = f"file descriptor {name}" if isinstance(name, int) else "the open file"
    return Address("pipe", name, "", {"protocol_whitelist": "none"}, file=file)


def can_seek(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def open_address(
    address: Address, timeout: float, stop: threading.Event
) -> AbstractContextManager[Any]:
    """`timeout` is the longest silence, in seconds, of anything but a pipe."""
    av, options = import_av(), {**address.options, "analyzeduration": "500000"}
    if address.file is not None:
        file = _OpenFile(address.file, stop)
        return _open_through(file, file, container_options=options)
    if address.location.startswith("http"):
        formats = {"format_whitelist": ",".join(av.formats_available - _PLAYLISTS)}
        with suppress(av.ArgumentError):  # How FFmpeg refuses a format that is not listed.
            return open_container(
                address.location, container_options=options | formats, timeout=timeout
            )
        fetcher = _HlsFetcher(address.name, timeout)
        playlist = fetcher.open(address.location, 0, {})
        playlist.name = address.location  # Where FFmpeg reloads a live one from.
        return _open_through(
            fetcher,
            playlist,
            format="hls",
            # FFmpeg can keep a connection open only if it is one of its own.
            container_options=options | {"http_persistent": "0", "http_multiple": "0"},
            timeout=timeout,
            io_open=fetcher.open,
        )
    return open_container(
        address.location,
        format=address.format,
        container_options=options,
        timeout=None if address.kind == "pipe" else timeout,
    )


@contextmanager
def _open_through(
    reader: "_OpenFile | _HlsFetcher", source: Any, **arguments: Any
) -> Iterator[Any]:
    """A failure of `reader` looks like an end to FFmpeg, and is raised in place of that."""
    try:
        with open_container(source, **arguments) as container:
            yield container
    except (import_av().FFmpegError, VideoError):
        if reader.failure is None:
            raise
    if reader.failure is not None:
        raise VideoError(reader.failure)


class _OpenFile:
    """Reads a caller's `file`, from its start if it can seek. It is never closed here.

    Its descriptor will not do: the object may hold bytes in a buffer, or decompress them, and the
    number goes to another file once the object is collected.

    PyAV would print an error that is raised in a read, so the first is kept in `failure`.
    """

    def __init__(self, file: Any, stop: threading.Event) -> None:
        if getattr(file, "closed", False):
            raise VideoError("it was closed before the stream was read")
        self.failure: str | None = None
        self._file, self._stop = file, stop
        self._read = getattr(file, "read1", file.read)  # Whatever has come, without waiting.
        self._seekable = can_seek(file)
        self._is_pipe = (
            os.name == "posix"
            and isinstance(getattr(file, "raw", file), io.FileIO)
            and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
        )
        if self._seekable:
            file.seek(0)

    def read(self, size: int) -> bytes:
        try:
            return self._read(size) if not self._is_pipe or self._wait() else b""
        except Exception as error:  # The object is the caller's, and may raise anything.
            self.failure = self.failure or getattr(error, "strerror", None) or str(error)
            return b""

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int) -> int:
        try:
            self._file.seek(offset, whence)
            return self.tell()
        except (OSError, ValueError, EOFError):
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def _wait(self) -> bool:
        """A read that waited would hold the file's lock, and so block its owner's `close`."""
        with selectors.DefaultSelector() as selector:
            while not self._stop.is_set():
                selector.register(self._file, selectors.EVENT_READ)
                if selector.select(_POLL_SECONDS):
                    return True
                selector.unregister(self._file)
        return False


class _HlsFetcher:
    """Fetches an HLS stream for FFmpeg, which by itself passes no TLS option on to the segments.

    FFmpeg would ignore an error, so one is kept in `failure`, and what follows is empty.
    """

    def __init__(self, name: str, timeout: float) -> None:
        self.failure: str | None = None
        self._name, self._warned = name, False
        self._tags: dict[str, dict[str, str]] = {}  # By playlist, then by link.
        self._http = HttpClient(timeout, wait_for_challenge=True, allow_downgrade=True)

    def open(self, url: str, flags: int, options: dict[str, str]) -> Any:
        """PyAV's `io_open`. `options` hold a segment's range of bytes, and its key."""
        with self.noting_failure():
            if self.failure is None:
                return self._part(url, options)
        return io.BytesIO()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, import_av().FFmpegError) as error:
            cause = "a playlist or a segment cannot be fetched"
            if isinstance(error, HttpError | VideoError):  # Any other error may quote a URL.
                cause += f": {error}"
            if isinstance(error, CertificateError):
                cause += ": see $SSL_CERT_FILE"
            self.failure = self.failure or cause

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
        start = response.read(7)
        if start != b"#EXTM3U":
            return _Segment(start, response, self)
        # FFmpeg cannot see a redirect, so each link is made absolute.
        text = (start + _whole(response)).decode(errors="replace")
        text = _LINK.sub(lambda found: urljoin(response.url, found[0]), text)
        self._tags[link] = {segment: tags for tags, segment in _SEGMENT.findall(text)}
        return io.BytesIO(text.encode())


class _Segment:
    """A response whose first bytes were already read."""

    def __init__(self, start: bytes, response: Reply, fetcher: _HlsFetcher) -> None:
        self._start, self._response, self._fetcher = io.BytesIO(start), response, fetcher

    def read(self, size: int) -> bytes:
        with self._fetcher.noting_failure():
            return self._start.read(size) or self._response.read1(size)
        return b""

    def close(self) -> None:
        self._response.close()


def _whole(response: Reply) -> bytes:
    with response:
        data = response.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise VideoError(f"it is over {_MAX_BYTES >> 20} MB")
    return data


def _decrypted(data: bytes, options: dict[str, str]) -> bytes:
    """Python has no AES, so FFmpeg undoes it."""
    source = f"crypto:data:video/mp2t;base64,{base64.b64encode(data).decode()}"
    keys = {"key": options["key"], "iv": options["iv"], "protocol_whitelist": "crypto,data"}
    with open_container(source, format="data", container_options=keys) as container:
        return b"".join(bytes(packet) for packet in container.demux() if packet.size)

"""Where an update comes from: a folder, or the same files on a static web server."""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from keras_janus.bundle.folder import MANIFEST, BundleFolder
from keras_janus.bundle.lessons import CACHE, DATABASE, INDEX, Index
from keras_janus.bundle.manifest import (
    BundleError,
    Manifest,
    StoredFile,
    checksum,
    is_cloud_role,
    is_lessons_role,
)
from keras_janus.core.http import (
    CertificateError,
    HttpClient,
    HttpError,
    PlainHttpError,
    Reply,
    shown_path,
    without_secrets,
)

logger = logging.getLogger("keras_janus")

CHUNK_BYTES = 10**6
PASSWORD_VARIABLE = "KERAS_JANUS_UPDATE_PASSWORD"
_SILENCE_SECONDS = 30.0
_MAX_MANIFEST_BYTES, _MAX_FILES = 16 * 10**6, 5000
_SUFFIXES = (".tflite", ".onnx", ".bin", ".json", ".npy", ".npz")
_NOT_THERE = (401, 403, 404, 410)  # A bucket that cannot be listed denies what it lacks.
_BUSY_TRIES, _LONGEST_WAIT_SECONDS = 3, 300
_REMEDIES = {
    CertificateError: ". Give --ca-file (`ca_file`)",
    PlainHttpError: ". Use https, or give --allow-http (`allow_http=True`)",
}


class Opened(NamedTuple):
    """A file's content from the byte `start`, and the whole file's `size`, if that is known."""

    size: int | None
    chunks: Iterator[bytes]
    start: int = 0


class TransferError(OSError):
    """A file did not arrive as it should. Another try may go better."""


class MissingFileError(TransferError):
    """The source has no such file."""


@dataclass(frozen=True)
class Offer:
    """What a device takes from a source. The files of the `cached` names are in its cache."""

    manifest: Manifest
    released_id: str | None
    published_at: int | None
    cached: frozenset[str] = frozenset()

    @property
    def id(self) -> str:
        """The same for a bundle and for its device copy."""
        return checksum(self.manifest.to_json())

    @property
    def ids(self) -> set[str]:
        """With the one that a device of an earlier release knew it by."""
        return {self.id, self.released_id or self.id}

    def path_of(self, file: StoredFile) -> str:
        return f"{CACHE}/{file.name}" if file.name in self.cached else file.name


class Source(ABC):
    """`name` is safe to show. `folder` is its place, if it is on this machine."""

    name: str
    folder: Path | None = None

    @abstractmethod
    def open(self, file: str, start: int = 0) -> AbstractContextManager[Opened]:
        """From the byte `start` if the source can, and else from the first."""

    def offer(self) -> Offer:
        """Its model with the lessons that hold there, as labels and features. Names are safe."""
        content = self._read(MANIFEST)
        if content.lstrip().startswith(b"<"):
            raise BundleError(f"{self.name} gives a web page in the place of {MANIFEST}")
        stored = BundleFolder.parse(content, Path(), self.name)
        manifest = stored.manifest.only_files(lambda role: not is_cloud_role(role))
        if (index := self._own_lessons()) is None:
            return Offer(self._checked(manifest), stored.released_id, stored.published_at)
        manifest = manifest.only_files(lambda role: not is_lessons_role(role)).plus((), index.files)
        published_at = max(stored.published_at or 0, index.published_at or 0) or None
        cached = frozenset(x.name for x in index.files.values())
        return Offer(self._checked(manifest), None, published_at, cached)

    def _own_lessons(self) -> Index | None:
        """The files that carry the lessons of a folder that has been taught."""
        try:
            return msgspec.json.decode(self._read(f"{CACHE}/{INDEX}"), type=Index)
        except (MissingFileError, msgspec.DecodeError):  # Some servers have a page for any path.
            pass
        try:
            with self.open(DATABASE) as opened:
                if not next(opened.chunks, b"").startswith(b"SQLite"):
                    return None
        except MissingFileError:
            return None
        raise BundleError(
            f"{self.name} has lessons, and lacks the folder {CACHE} that carries them to a device. "
            "Publish its device copy, which has them, and none of their photos"
        )

    def _read(self, file: str) -> bytes:
        with self.open(file) as opened:
            return b"".join(bounded(opened, file, _MAX_MANIFEST_BYTES))

    def _checked(self, manifest: Manifest) -> Manifest:
        if len(manifest.files) > _MAX_FILES:
            raise BundleError(
                f"An update has at most {_MAX_FILES:,} files. Received: {len(manifest.files):,}"
            )
        files = {}
        for role, file in manifest.files.items():
            parts = re.fullmatch(r"(\w[\w.-]{0,200})-([0-9a-f]{12})(\.\w{1,20})", file.name)
            if not parts or (parts[1], parts[2]) != (role, file.sha256[:12]):
                raise BundleError(
                    f"A bundle's files are named after their role and hash, and one of {self.name} "
                    f"is not. Received: role={role!r:.200}, name={file.name!r:.200}"
                )
            if parts[3] in _SUFFIXES:
                files[role] = file
            else:
                logger.warning("%s is of no kind that a device reads, and is left out", file.name)
        if lacking := [str(x) for x in manifest.networks if x.role not in files]:
            raise BundleError(f"{self.name} has no LiteRT file for its network {lacking[0]}")
        return replace(manifest, files=files)


def open_source(
    source: str | os.PathLike[str], ca_file: str | os.PathLike[str] | None, allow_http: bool
) -> Source:
    text = os.fspath(source)
    if not text.strip():
        raise ValueError(f"`source` is a folder or a URL. Received: source={text!r}")
    if re.match(r"\s*(https?:|[a-z][\w+]+:/)", text, re.IGNORECASE):
        return _WebFolder(text.strip(), ca_file, allow_http)
    return _Folder(Path(text))


def bounded(opened: Opened, name: str, limit: int) -> Iterator[bytes]:
    size, chunks, total = opened
    for chunk in chunks:
        if max(total := total + len(chunk), size or 0) > limit:
            raise BundleError(
                f"An update takes at most {limit / 1e6:,g} MB for {name}, which has more"
            )
        yield chunk


class _Folder(Source):
    folder: Path

    def __init__(self, path: Path) -> None:
        self.folder = path.parent if path.name == MANIFEST else path
        self.name = str(self.folder)
        if not self.folder.is_dir():
            raise ValueError(
                "`source` is a bundle's folder, or a URL that starts with https:// or http://. "
                f"Received: source={shown_path(self.folder)!r}"
            )

    @contextmanager
    def open(self, file: str, start: int = 0) -> Iterator[Opened]:
        if not (path := self.folder / file).is_file():
            raise MissingFileError(f"{self.name} has no {file}")
        with path.open("rb") as opened:
            yield Opened(path.stat().st_size, iter(partial(opened.read, CHUNK_BYTES), b""))


class _WebFolder(Source):
    """The URL's query goes with each request, and its login with those to its own server."""

    def __init__(self, url: str, ca_file: str | os.PathLike[str] | None, allow_http: bool) -> None:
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
        self._url = parts._replace(path=parts.path.removesuffix(f"/{MANIFEST}").rstrip("/"))
        password = os.environ.get(PASSWORD_VARIABLE, "")
        self._client = HttpClient(
            _SILENCE_SECONDS, ca_file=ca_file, password=password, allow_http=allow_http
        )

    @contextmanager
    def open(self, file: str, start: int = 0) -> Iterator[Opened]:
        url = self._url._replace(path=f"{self._url.path}/{file}").geturl()
        headers = {"Range": f"bytes={start}-"} if start else {"Accept-Encoding": "gzip"}
        if file.endswith((MANIFEST, INDEX)):  # Any other name changes with its content.
            headers["Cache-Control"] = "no-cache"
        try:
            with self._get(url, headers) as reply:  # `read1` loses nothing that came before a cut.
                size = reply.size and reply.start + reply.size
                yield Opened(size, iter(partial(reply.read1, CHUNK_BYTES), b""), reply.start)
        except HttpError as error:
            kind = MissingFileError if error.status in _NOT_THERE else TransferError
            remedy = _REMEDIES.get(type(error), "")
            if error.retry_after:
                remedy = f". It asks to try again in {error.retry_after:,.0f} s"
            raise kind(f"Cannot fetch {file} from {self.name}: {error}{remedy}") from None

    def _get(self, url: str, headers: dict[str, str], tries: int = _BUSY_TRIES) -> Reply:
        """Waits as long as a busy server asks, within reason."""
        try:
            reply = self._client.get(url, headers)
        except HttpError as error:
            if error.status == 416 and "Range" in headers:  # The file is shorter than our part.
                return self._get(url, {}, tries)
            if not (tries and 0 < error.retry_after <= _LONGEST_WAIT_SECONDS):
                raise
            logger.info("%s is busy, and asks to wait %.0f s", self.name, error.retry_after)
            time.sleep(error.retry_after)
            return self._get(url, headers, tries - 1)
        if reply.start and reply.size is None:  # A part of a file that is stored compressed.
            reply.close()
            return self._client.get(url)
        return reply

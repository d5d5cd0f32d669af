"""Fetching a bundle's files beside a device's own, without making its other writers wait."""

import errno
import hashlib
import logging
import re
import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import filelock

from keras_janus.bundle.folder import MANIFEST, parse_manifest
from keras_janus.bundle.history import listed_names, stored_manifest
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile, is_cloud_role
from keras_janus.bundle.sources import CHUNK_BYTES, Opened, Source, TransferError
from keras_janus.bundle.writing import Writer
from keras_janus.core.files import publish, scratch_name, sha256_of
from keras_janus.core.progress import track

logger = logging.getLogger("keras_janus")

_LOCK = ".keras-janus-update.lock"
_FETCHED = ".keras-janus-fetched"
_MAX_MANIFEST_BYTES, _MAX_FILE_BYTES, _MAX_FILES = 16 * 10**6, 4 * 10**9, 5000
_SUFFIXES = (".tflite", ".onnx", ".bin", ".json", ".npy", ".npz", ".zip")
_CHUNKS_A_LINE = 20


def fetch_manifest(source: Source) -> Manifest:
    """The source's manifest, with only the files that a device takes. Their names are safe."""
    with source.open(MANIFEST) as opened:
        content = b"".join(_bounded(opened, MANIFEST, _MAX_MANIFEST_BYTES))
    if content.lstrip().startswith(b"<"):
        raise BundleError(f"{source.name} gives a web page in the place of {MANIFEST}")
    manifest, files = parse_manifest(content, source.name)[0], {}
    if len(manifest.files) > _MAX_FILES:
        raise BundleError(
            f"An update has at most {_MAX_FILES:,} files. Received: {len(manifest.files):,}"
        )
    for role, file in manifest.files.items():
        if is_cloud_role(role):
            continue
        plain = re.fullmatch(r"([a-z][\w-]{0,150})-([0-9a-f]{12})(\.\w{1,12})", file.name, re.ASCII)
        if not plain or (plain[1], plain[2]) != (role, file.sha256[:12]):
            raise BundleError(
                f"A bundle's files are named after their role and hash, and one of {source.name} "
                f"is not. Received: role={role!r:.200}, name={file.name!r:.200}"
            )
        if plain[3] in _SUFFIXES:
            files[role] = file
        else:
            logger.warning("%s is of no kind that a device reads, and is left out", file.name)
    if lacking := [str(x) for x in manifest.networks if x.role not in files]:
        raise BundleError(f"{source.name} has no LiteRT file for its network {lacking[0]}")
    return replace(manifest, files=files)


@contextmanager
def fetching(source: Source, device: Path) -> Iterator["Fetcher"]:
    """Finished files outlast a failed transfer or a kill, for the next try, and nothing else."""
    device.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(device / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BundleError(f"Another process is updating {device}") from None
    try:
        fetcher, resumable = Fetcher(source, device), False
        try:
            yield fetcher
        except (TransferError, KeyboardInterrupt):
            resumable = True
            raise
        finally:
            if not resumable:
                shutil.rmtree(device / _FETCHED, ignore_errors=True)
    finally:
        lock.release()


class Fetcher:
    """Checked files wait in a folder inside the device's. `files` and `bytes` count the fetched."""

    def __init__(self, source: Source, device: Path) -> None:
        self._source, self._device, self._folder = source, device, device / _FETCHED
        self._waiting: set[str] = set()
        self.files = self.bytes = 0
        if self._folder.is_symlink():
            raise BundleError(f"{self._folder} is a link, and an update writes through none")
        self._folder.mkdir(exist_ok=True)

    def fetch(self, files: Iterable[StoredFile]) -> None:
        """Fetches those that the device lacks, and deletes whatever else has been waiting."""
        lacking = {x.name: x for x in files if not is_intact(self._device, x)}
        ours = listed_names(stored_manifest(self._device))
        for name in lacking.keys() - ours:
            if (self._device / name).exists():
                raise BundleError(
                    f"The update would overwrite {self._device / name}, which the device's "
                    "manifest does not list: move it"
                )
        for path in self._folder.iterdir():
            if path.name not in lacking or not is_intact(self._folder, lacking[path.name]):
                path.unlink()
        self._waiting = set(lacking)
        if missing := [x for x in lacking.values() if not (self._folder / x.name).exists()]:
            logger.info("Files to fetch from %s: %d", self._source.name, len(missing))
        for file in missing:
            self._fetch(file)

    def move_in(self, writer: Writer, files: Iterable[StoredFile]) -> None:
        """Puts `files` in the device's folder, even one that a writer has deleted since `fetch`."""
        for file in files:
            if file.name not in self._waiting:
                if (self._device / file.name).exists():
                    continue
                self._fetch(file)
            writer.take(self._folder / file.name)

    def _fetch(self, file: StoredFile) -> None:
        scratch, digest = self._folder / scratch_name(), hashlib.sha256()
        try:
            with self._source.open(file.name) as opened, scratch.open("wb") as written:
                size, chunks = opened[0], _bounded(opened, file.name, _MAX_FILE_BYTES)
                if (
                    size
                    and (free := shutil.disk_usage(self._folder).free) < size <= _MAX_FILE_BYTES
                ):
                    room = f"{file.name} takes {size / 1e6:.1f} MB, and {free / 1e6:.1f} are free"
                    raise OSError(errno.ENOSPC, room)
                with closing(_shown(chunks, size, file.name)) as shown:
                    for chunk in shown:
                        digest.update(chunk)
                        self.bytes += written.write(chunk)
            if digest.hexdigest() != file.sha256:
                raise TransferError(
                    f"{file.name} from {self._source.name} does not match its hash: it is damaged "
                    "or half copied there, or the server sent something else"
                )
            publish(scratch, self._folder / file.name)
        finally:
            scratch.unlink(missing_ok=True)
        self.files += 1


def is_intact(folder: Path, file: StoredFile) -> bool:
    try:
        return sha256_of(folder / Path(file.name).name) == file.sha256
    except OSError:
        return False


def _bounded(opened: Opened, name: str, limit: int) -> Iterator[bytes]:
    (size, chunks), total = opened, 0
    for chunk in chunks:
        if max(total := total + len(chunk), size or 0) > limit:
            raise BundleError(
                f"An update takes at most {limit / 1e6:,g} MB for {name}, which has more"
            )
        yield chunk


def _shown(chunks: Iterator[bytes], size: int | None, name: str) -> Generator[bytes, None, None]:
    """A chunk is a megabyte."""
    if size and size > CHUNK_BYTES:
        for _ in track(range(size // CHUNK_BYTES), f"{name}, in MB"):
            yield next(chunks, b"")
    for count, chunk in enumerate(chunks, 1):
        if count % _CHUNKS_A_LINE == 0:
            logger.info("%s, in MB: %d", name, count)
        yield chunk

"""Fetching a bundle's files beside a device's own, without making its other writers wait."""

import errno
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from keras_janus.bundle.manifest import BundleError, StoredFile
from keras_janus.bundle.sources import CHUNK_BYTES, Offer, Source, TransferError, bounded
from keras_janus.bundle.writing import Writer, folder_lock, listed_names
from keras_janus.core.files import sha256_of
from keras_janus.core.terminal import track

logger = logging.getLogger("keras_janus")

_LOCK = ".keras-janus-update.lock"
_FETCHED = ".keras-janus-fetched"
_MAX_FILE_BYTES = 4 * 10**9
_MEGABYTES_A_LINE = 20


@contextmanager
def fetching(source: Source, device: Path) -> Iterator["Fetcher"]:
    """What was fetched outlasts a failed transfer or a kill, for the next try, and nothing else."""
    device.mkdir(parents=True, exist_ok=True)
    lock = folder_lock(device / _LOCK)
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
    """Files wait in a folder inside the device's. `files` and `bytes` count the fetched."""

    def __init__(self, source: Source, device: Path) -> None:
        self._source, self._device, self._folder = source, device, device / _FETCHED
        self._waiting: set[str] = set()
        self.files = self.bytes = 0
        if self._folder.is_symlink():
            raise BundleError(f"{self._folder} is a link, and an update writes through none")
        self._folder.mkdir(exist_ok=True)

    def fetch(self, offer: Offer, files: Iterable[StoredFile]) -> None:
        """Fetches those that the device lacks, and deletes whatever else has been waiting."""
        lacking = {x.name: x for x in files if not is_intact(self._device, x)}
        if ours := listed_names(self._device):  # Under a torn manifest, any file may be ours.
            for name in lacking.keys() - ours:
                if (self._device / name).exists():
                    raise BundleError(
                        f"The update would overwrite {self._device / name}, which the device's "
                        "manifest does not list: move it"
                    )
        for path in self._folder.iterdir():
            if path.name not in lacking or path.is_symlink() or path.stat().st_nlink > 1:
                path.unlink()
        self._waiting = set(lacking)
        if missing := [x for x in lacking.values() if not is_intact(self._folder, x)]:
            logger.info("Files to fetch from %s: %d", self._source.name, len(missing))
        for file in missing:
            self._fetch(offer, file)

    def move_in(self, writer: Writer, offer: Offer, files: Iterable[StoredFile]) -> None:
        """Puts `files` in the device's folder, even one that a writer has deleted since `fetch`."""
        for file in files:
            if file.name not in self._waiting:
                if (self._device / file.name).exists():
                    continue
                self._fetch(offer, file)
            writer.take(self._folder / file.name)

    def _fetch(self, offer: Offer, file: StoredFile) -> None:
        """Goes on from any part that an earlier try left. If that spoils it, starts once more."""
        path = self._folder / file.name
        resumed = path.exists() and self._download(offer, file, path.stat().st_size)
        if not resumed and not self._download(offer, file, 0):
            path.unlink()
            raise TransferError(
                f"{file.name} from {self._source.name} does not match its hash: it is damaged "
                "or half copied there, or the server sent something else"
            )
        self.files += 1

    def _download(self, offer: Offer, file: StoredFile, start: int) -> bool:
        """Whether the file is then intact."""
        path = self._folder / file.name
        with self._source.open(offer.path_of(file), start) as opened, path.open("ab") as written:
            written.truncate(min(opened.start, start))
            size, free = (opened.size or 0) - opened.start, shutil.disk_usage(self._folder).free
            if free < size <= _MAX_FILE_BYTES:
                room = f"{file.name} takes {size / 1e6:.1f} MB, and {free / 1e6:.1f} are free"
                raise OSError(errno.ENOSPC, room)
            for chunk in _shown(bounded(opened, file.name, _MAX_FILE_BYTES), size, file.name):
                self.bytes += written.write(chunk)
        return is_intact(self._folder, file)


def is_intact(folder: Path, file: StoredFile) -> bool:
    try:
        return sha256_of(folder / Path(file.name).name) == file.sha256
    except OSError:
        return False


def _shown(chunks: Iterator[bytes], size: int, name: str) -> Iterator[bytes]:
    """A compressed file's size is not known beforehand."""
    bar, total = track(range(size // CHUNK_BYTES), name, "MB"), 0
    for chunk in chunks:
        before, total = total, total + len(chunk)
        for megabytes in range(before // CHUNK_BYTES + 1, total // CHUNK_BYTES + 1):
            if next(bar, None) is None and megabytes % _MEGABYTES_A_LINE == 0:
                logger.info("%s: %d MB", name, megabytes)
        yield chunk

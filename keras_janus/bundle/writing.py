"""Changing a bundle without ever leaving it broken, or touching a file that is not ours.

Files are named after their content, and the manifest is replaced last, in one rename. A writer
records each name before it makes the file, and only recorded files are ever deleted.
"""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from keras_janus.bundle.folder import MANIFEST, BundleFolder, VersionError, checksum
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile
from keras_janus.core.files import publish, scratch_name, sha256_of

logger = logging.getLogger("keras_janus")

_LOCK = ".keras-janus.lock"
_RECORD = ".keras-janus-unfinished"


def check_destination(folder: Path) -> None:
    """Raises if a bundle cannot go in `folder` without harming what is there."""
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"A bundle is a folder, but {folder} is a file")
    if (folder / MANIFEST).exists() and not BundleFolder.is_at(folder):
        raise BundleError(f"{folder} holds a {MANIFEST} that is not a bundle's: choose another")
    try:
        BundleFolder.open(folder)
    except VersionError:  # What it holds cannot be told, so nothing of it may be replaced.
        raise
    except BundleError:
        pass


@contextmanager
def writing(folder: Path) -> Iterator["Writer"]:
    """Waits for other writers. Unless the block commits, the folder is left as it was."""
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        logger.info("Waiting for another process that is writing %s", folder)
        lock.acquire()
    try:
        yield Writer(folder)
    finally:
        try:
            _clear(folder)
        finally:
            lock.release()


@contextmanager
def updating(started_on: BundleFolder) -> Iterator[tuple["Writer", Manifest]]:
    """As `writing`, for the end of a long job. Also gives the manifest as it is by now."""
    with writing(started_on.folder) as writer:
        then, now = started_on.manifest, BundleFolder.open(started_on.folder).manifest
        roles = {network.role for network in then.networks[1:] if network.has_own_weights}
        if not then.same_model(now) or any(then.files.get(x) != now.files.get(x) for x in roles):
            raise BundleError(
                f"{started_on.folder} got another model while this ran, so the results do not hold "
                "for it and were not stored. Run the command again."
            )
        yield writer, now


class Writer:
    """Adds files to a folder. They join the bundle once `commit` lists them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def store(self, role: str, suffix: str, write: Callable[[Path], object]) -> StoredFile:
        """Has `write` fill a scratch file, and gives that its lasting name."""
        scratch = self._record(scratch_name(suffix))
        write(scratch)
        digest = sha256_of(scratch)
        stored = StoredFile(f"{role}-{digest[:12]}{suffix}", digest)
        publish(scratch, self._record(stored.name))
        return stored

    def store_bytes(self, role: str, suffix: str, data: bytes) -> dict[str, StoredFile]:
        return {role: self.store(role, suffix, lambda path: path.write_bytes(data))}

    def copy(self, bundle: BundleFolder, role: str) -> StoredFile:
        source = bundle.file(role)
        return self.store(role, source.suffix, partial(shutil.copyfile, source))

    def write(self, name: str, data: bytes) -> None:
        """Replaces a file that the manifest does not list."""
        scratch = self._record(scratch_name())
        scratch.write_bytes(data)
        publish(scratch, self.folder / name)

    def commit(self, manifest: Manifest, *, moves_clients: bool = False) -> BundleFolder:
        """Makes `manifest` the folder's. The files that only the former one listed then go.

        With `moves_clients`, running clients take it up at their next frame.
        """
        for name in _listed(self.folder):
            self._record(name)
        revision = _former(self.folder).get("revision", 0) + moves_clients
        data = manifest.to_json() | ({"revision": revision} if revision else {})
        text = json.dumps({**data, "checksum": checksum(data)}, indent=1, ensure_ascii=False)
        self.write(MANIFEST, f"{text}\n".encode())
        return BundleFolder(self.folder, manifest, revision)

    def _record(self, name: str) -> Path:
        with (self.folder / _RECORD).open("a", encoding="utf-8") as record:
            record.write(f"{name}\n")
            record.flush()
            os.fsync(record.fileno())
        return self.folder / name


def _former(folder: Path) -> dict[str, Any]:
    """The folder's manifest, of whichever version, if its checksum holds."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        data = json.loads((folder / MANIFEST).read_bytes())
        if data.pop("checksum") == checksum(data):
            return data
    return {}


def _listed(folder: Path) -> set[str]:
    with suppress(KeyError, TypeError, AttributeError):
        return {Path(entry["name"]).name for entry in _former(folder)["files"].values()}
    return set()


def _clear(folder: Path) -> None:
    """Deletes what this writer, or one that was killed, recorded and the bundle does not use."""
    record = folder / _RECORD
    if record.exists():
        # A last line without its end was cut short, and so names no file of ours.
        names = record.read_text("utf-8").split("\n")[:-1]
        for name in {Path(name).name for name in names} - _listed(folder):
            with suppress(OSError):
                (folder / name).unlink()
        record.unlink()

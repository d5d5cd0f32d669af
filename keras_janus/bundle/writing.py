"""Changing a bundle without ever leaving it broken, or touching a file that is not ours.

Files are named after their content, and the manifest is replaced last, in one rename. A writer
records each name before it makes the file, and only recorded files are ever deleted.
"""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import filelock

from keras_janus.bundle.folder import MANIFEST, BundleFolder, VersionError, checksum
from keras_janus.bundle.history import History, listed_names, read_history, stored_manifest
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
    """Adds files to a folder. They join the bundle once `commit` lists them beside `history`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.history = folder, read_history(folder)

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

    def take(self, path: Path) -> None:
        """Moves in a finished file from the same disk, under the name that it has."""
        publish(path, self._record(path.name))

    def commit(
        self, manifest: Manifest, *, moves_clients: bool = False, history: History | None = None
    ) -> BundleFolder:
        """Makes `manifest` the folder's. The files that only the one before it listed then go.

        With `moves_clients`, running clients take it up at their next frame. Unless an update gives
        another `history`, the former model stays, less any lessons that this commit forgets.
        """
        if history is None:
            history = self.history
            if moves_clients and history.former:
                from keras_janus.bundle.former import without_forgotten  # It builds on this file.

                history = replace(history, former=without_forgotten(self, history.former, manifest))
        before = stored_manifest(self.folder)
        self._note(listed_names(before))
        revision = before.get("revision", 0) + moves_clients
        if (
            moves_clients and not before
        ):  # A client may hold any count of the manifest that is lost.
            revision = time.time_ns() // 10**6
        data = manifest.to_json() | history.to_json() | ({"revision": revision} if revision else {})
        text = json.dumps({**data, "checksum": checksum(data)}, indent=1, ensure_ascii=False)
        self.write(MANIFEST, f"{text}\n".encode())
        self.history = history
        return BundleFolder(self.folder, manifest, revision)

    def _record(self, name: str) -> Path:
        self._note([name])
        return self.folder / name

    def _note(self, names: Iterable[str]) -> None:
        with (self.folder / _RECORD).open("a", encoding="utf-8") as record:
            record.write("".join(f"{each}\n" for each in names))
            record.flush()
            os.fsync(record.fileno())


def _clear(folder: Path) -> None:
    """Deletes what this writer, or one that was killed, recorded and the bundle does not use."""
    record = folder / _RECORD
    if record.exists():
        # A last line without its end was cut short, and so names no file of ours.
        names = record.read_text("utf-8").split("\n")[:-1]
        for name in {Path(name).name for name in names} - listed_names(stored_manifest(folder)):
            with suppress(OSError):
                (folder / name).unlink()
        record.unlink()

"""Changing a bundle's model without ever leaving it broken, or touching a file that is not ours.

Files are named after their content, and the manifest is replaced last, in one rename. A writer
records each name before it makes the file, and only recorded files are ever deleted.
"""

import io
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np

from keras_janus.bundle import migrate
from keras_janus.bundle.folder import FORMAT, MANIFEST, BundleFolder, History, VersionError
from keras_janus.bundle.lessons import read_own_lessons, write_own_lessons
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile, checksum
from keras_janus.core.files import publish, scratch_name, sha256_of
from keras_janus.core.network import Network
from keras_janus.core.photo_record import PhotoRecord

logger = logging.getLogger("keras_janus")

_LOCK = ".keras-janus.lock"
_RECORD = ".keras-janus-unfinished"


def check_destination(folder: Path) -> BundleFolder | None:
    """The bundle in `folder`, if any. Raises if writing one there would harm something else."""
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"A bundle is a folder, but {folder} is a file")
    ours = BundleFolder.is_at(folder) or any(folder.glob("edge-*.tflite"))  # It may be torn.
    if (folder / MANIFEST).exists() and not ours:
        raise BundleError(f"{folder} holds a {MANIFEST} that is not a bundle's: choose another")
    try:
        return BundleFolder.open(folder)
    except VersionError:  # What it holds cannot be told, so nothing of it may be replaced.
        raise
    except BundleError:
        return None


@contextmanager
def writing(folder: Path) -> Iterator["Writer"]:
    """Waits for other writers. Unless the block commits, the model is left as it was."""
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written, by this user or at all")
    lock = folder_lock(folder / _LOCK)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        logger.info("Waiting for another process that is writing %s", folder)
        lock.acquire()
    try:
        writer = Writer(folder)
        if migrate.packs(folder):
            _unpack_pictures(writer)
        yield writer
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
    """Adds files to a folder. They join the model once `commit` lists them.

    `held` is the bundle that the folder has, unless it has none or its manifest is damaged.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.held = folder, check_destination(folder)

    @property
    def history(self) -> History:
        return self.held.history if self.held else History()

    def store(self, role: str, suffix: str, write: Callable[[Path], object]) -> StoredFile:
        """Has `write` fill a scratch file, and gives that its lasting name."""
        scratch = self._record(scratch_name(suffix))
        write(scratch)
        stored = named_after_content(role, suffix, sha256_of(scratch))
        publish(scratch, self._record(stored.name))
        return stored

    def store_bytes(self, role: str, suffix: str, data: bytes) -> dict[str, StoredFile]:
        return {role: self.store(role, suffix, lambda path: path.write_bytes(data))}

    def store_photos(self, network: Network, record: PhotoRecord | None) -> dict[str, StoredFile]:
        if record is None:
            return {}
        data = msgspec.json.encode(record, order="deterministic")
        return self.store_bytes(network.photos_role, ".json", data)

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
        self, manifest: Manifest, history: History | None = None, published_at: int | None = None
    ) -> BundleFolder:
        """Makes `manifest` the folder's. The files that only the one before it listed then go.

        A copy gives the `published_at` of its source. Any other model is published now.
        """
        published_at = published_at or self.now()
        history = history or self.history
        self.discard(listed_names(self.folder))
        past = vars(history) | {"former": history.former and history.former.to_json()}
        data = {"format": FORMAT, "version": migrate.VERSION, "published_at": published_at}
        data |= manifest.to_json() | {"history": past}
        text = json.dumps({**data, "checksum": checksum(data)}, indent=1, ensure_ascii=False)
        self.write(MANIFEST, f"{text}\n".encode())
        self.held = BundleFolder(self.folder, manifest, history, published_at=published_at)
        return self.held

    def now(self) -> int:
        """The time of a change. It is after the last one, even if the clock has been set back."""
        last = self.held.changed_at if self.held else None
        return max(time.time_ns(), (last or 0) + 1)

    def upgrade(self) -> None:
        """Stores the manifest in today's format, so that no earlier release misses a lesson."""
        if self.held and self.held.version != migrate.VERSION:
            self.commit(self.held.manifest)

    def recall_forgotten(self, source: BundleFolder, released_id: str | None) -> None:
        """Version 3 forgot by shortening its list, so only the same source shows what went."""
        held = self.held
        if held and released_id and released_id == held.history.source:
            with suppress(BundleError):  # A damaged list shows nothing.
                labels = set(source.published.labels) - set(held.lessons.labels)
                if gone := source.published.without(held.lessons.lessons).lessons:
                    write_own_lessons(self.folder, held.own.forgetting(gone, labels))

    def discard(self, names: Iterable[str]) -> None:
        """These files go when the writer ends, unless the manifest then lists them."""
        with (self.folder / _RECORD).open("a", encoding="utf-8") as record:
            record.write("".join(f"{each}\n" for each in names))
            record.flush()
            os.fsync(record.fileno())

    def _record(self, name: str) -> Path:
        self.discard([name])
        return self.folder / name


def folder_lock(path: Path) -> filelock.BaseFileLock:
    """Any user may take it, or one update as root would stop a service's user from teaching."""
    return filelock.FileLock(path, mode=0o666)


def named_after_content(role: str, suffix: str, sha256: str) -> StoredFile:
    return StoredFile(f"{role}-{sha256[:12]}{suffix}", sha256)


def npz(arrays: Mapping[str, Any]) -> bytes:
    """In memory, since NumPy's own error for a failed write gives no cause."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def listed_names(folder: Path) -> set[str]:
    """The files that the stored manifest lists for its model and its former one, if it is whole."""
    names = set[str]()
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        data = json.loads((folder / MANIFEST).read_bytes())
        if data.pop("checksum") == checksum(data):
            for model in filter(None, (data, data.get("history", {}).get("former"))):
                names |= {Path(entry["name"]).name for entry in model["files"].values()}
    return names


def _unpack_pictures(writer: Writer) -> None:
    """Moves an earlier release's lessons into the database. After a kill, it can run again."""
    folder, held = writer.folder, writer.held
    own = held.own if held else migrate.with_packed_lessons(read_own_lessons(folder), folder, None)
    forgotten = {lesson.picture for lesson in own.forgotten}
    write_own_lessons(folder, own, migrate.packed_pictures(folder), deleted=forgotten)
    writer.upgrade()
    writer.discard(path.name for path in migrate.packs(folder))
    _clear(folder)


def _clear(folder: Path) -> None:
    """Deletes what this writer, or one that was killed, recorded and the bundle does not use."""
    record = folder / _RECORD
    if record.exists():
        # A last line without its end was cut short, and so names no file of ours.
        names = record.read_text("utf-8").split("\n")[:-1]
        for name in {Path(name).name for name in names} - listed_names(folder):
            with suppress(OSError):
                (folder / name).unlink()
        record.unlink()

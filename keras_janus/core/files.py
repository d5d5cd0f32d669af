"""Writing files so that a crash or a full disk never leaves half of one."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def scratch_name(suffix: str = "") -> str:
    return f".partial-{uuid.uuid4().hex}{suffix}"


@contextmanager
def staged(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A scratch path in `folder`, removed on exit unless `publish` has moved it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / scratch_name(suffix)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Moves a finished file into place, once it is safely on disk."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    scratch.replace(path)
    if os.name == "posix":  # Or a power cut could undo this rename, and keep a later deletion.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, data: bytes) -> None:
    """Leaves `path` holding either what it held or all of `data`."""
    with staged(path.parent) as scratch:
        scratch.write_bytes(data)
        publish(scratch, path)


def check_output_file(flag: str, path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises if `path` is a folder, or under any name one of the files that the command reads."""
    if path.is_dir():
        raise ValueError(f"{flag} must name a file. Received the folder {path}")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise ValueError(f"{flag} would overwrite one of the inputs. Received: {path}")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where this machine keeps what can be made again: profiles, and the demo's bundle."""
    return Path(os.environ.get("KERAS_JANUS_CACHE") or platformdirs.user_cache_dir("keras_janus"))

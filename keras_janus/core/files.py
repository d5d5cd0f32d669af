"""Writing files so that a crash or a full disk never leaves half of one."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextmanager
def staged(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A scratch path in `folder`, removed on exit unless `publish` has moved it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Moves a finished file into place, once it is safely on disk."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def write_atomically(path: Path, data: bytes) -> None:
    """Leaves `path` holding either what it held or all of `data`."""
    with staged(path.parent) as scratch:
        scratch.write_bytes(data)
        publish(scratch, path)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where this machine keeps what can be made again: profiles, and the demo's bundle."""
    if chosen := os.environ.get("KERAS_JANUS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keras_janus"

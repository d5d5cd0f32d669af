"""Writing files so that a crash or a full disk never leaves half of one.

`staged` and `publish` are for our own files, which a rename replaces. `output_file` and
`write_atomically` are for a path that a user names, which stays what it was: a link, a pipe, or a
file that only its owner can read.
"""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
        except OSError as error:  # Some network and FUSE file systems cannot sync a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(folder)


@contextmanager
def output_file(path: Path, suffix: str = "") -> Iterator[Path]:
    """A scratch path whose content goes to `path` if the block ends without an error.

    A regular file is replaced in one rename, behind any symlink, and keeps its permissions. A
    rename would destroy a pipe or a device, and part a file from its hard links, so those are
    written into.
    """
    descriptor, target = _descriptor_named(path), Path(os.path.realpath(path))
    if descriptor is None and _can_rename_over(target):
        with staged(target.parent, suffix) as scratch:
            with suppress(FileNotFoundError):
                _create_like(scratch, target)
            yield scratch
            publish(scratch, target)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, scratch_name(suffix)))
        sys.stdout.flush()
        sink = path if descriptor is None else os.dup(descriptor)
        with scratch.open("rb") as source, open(sink, "wb") as file:  # noqa: PTH123
            shutil.copyfileobj(source, file)


def write_atomically(path: Path, data: bytes) -> None:
    """Writes an `output_file`. A regular one holds either what it held or all of `data`."""
    with output_file(path) as scratch:
        scratch.write_bytes(data)


def check_output_file(flag: str, path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises if `path` cannot be written, or is under any name a file that the command reads."""
    if path.is_dir():
        raise ValueError(f"{flag} must name a file. Received the folder {path}")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise ValueError(f"{flag} would overwrite one of the inputs. Received: {path}")
    if path.exists() and _descriptor_named(path) is None and not os.access(path, os.W_OK):
        raise ValueError(f"{flag} must name a file that can be written. Received: {path}")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where this machine keeps what can be made again: profiles, and the demo's bundle."""
    return Path(os.environ.get("KERAS_JANUS_CACHE") or platformdirs.user_cache_dir("keras_janus"))


def _descriptor_named(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout means. Opening it anew would empty a log."""
    while path.exists():
        if path.name.isdigit() and path.parent.resolve() == Path("/dev/fd").resolve():
            # The command line keeps descriptor 2 for native libraries, and silences it.
            return sys.stderr.fileno() if path.name == "2" else int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _can_rename_over(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return path.is_file() and path.stat().st_nlink == 1 and writable


def _create_like(scratch: Path, old: Path) -> None:
    """An empty file, so that private content is never readable by others, even for a moment."""
    status = old.stat()
    scratch.touch(0o600)
    if os.name == "posix":
        with suppress(OSError):  # Only root may give a file away.
            os.chown(scratch, status.st_uid, status.st_gid)
    with suppress(PermissionError):  # A FAT memory card has no permissions.
        shutil.copystat(old, scratch)

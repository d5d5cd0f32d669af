"""Reading a bundle that others may be writing, and noticing when they have."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from keras_janus.bundle.folder import MANIFEST, BundleFolder
from keras_janus.bundle.lessons import DATABASE
from keras_janus.bundle.manifest import BundleError

logger = logging.getLogger("keras_janus")

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 300


def read_consistently(folder: str | os.PathLike[str], read: Callable[[BundleFolder], T]) -> T:
    """What `read` makes of the bundle. It starts again if a writer took a file from under it."""
    while True:
        before = _stamp(Path(folder))
        try:
            return read(BundleFolder.open(folder))
        except (BundleError, FileNotFoundError):
            if _stamp(Path(folder)) == before:
                raise


class FolderWatch:
    """Make one before reading the bundle, so that no change falls between the two."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._seen: object = _stamp(self.folder)
        self._failed_at: float | None = None
        self._retry_at = 0.0

    def on_change(self, load: Callable[[BundleFolder], object]) -> None:
        """Calls `load` if the model or the lessons have changed. Otherwise it costs two `stat`s.

        A failure is logged once and tried again, ever more rarely: `cp -r` may still be at work.
        """
        stamp, started = _stamp(self.folder), time.monotonic()
        changed = stamp != self._seen
        if stamp[0] is None or not (changed or (self._failed_at and started >= self._retry_at)):
            return  # The folder may be removed under a client, which needs it no more.
        self._seen = stamp
        try:
            read_consistently(self.folder, load)
            self._failed_at = None
        except Exception as error:  # Each runtime refuses a file with errors of its own.
            if changed or not self._failed_at:
                self._failed_at = started
                logger.warning("The former model goes on answering. %s", error)
            failing_seconds = (now := time.monotonic()) - self._failed_at
            self._retry_at = now + min(failing_seconds, _LONGEST_WAIT_SECONDS)

    def look_again(self) -> None:
        """For one who has just written: a coarse clock can hide a second change."""
        self._seen = None


def _stamp(folder: Path) -> tuple[object, ...]:
    found: list[object] = []
    for name in (MANIFEST, DATABASE):
        try:
            status = os.stat(os.path.join(folder, name))  # noqa: PTH116, PTH118
            found.append((status.st_ino, status.st_mtime_ns, status.st_size))
        except OSError:
            found.append(None)
    return tuple(found)

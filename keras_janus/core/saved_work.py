"""What long work has done so far, kept on disk so that it takes up where it was stopped."""

import hashlib
import itertools
import json
import logging
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from keras_janus.core.files import cache_folder, publish, staged, write_atomically

logger = logging.getLogger("keras_janus")

Arrays = dict[str, np.ndarray]


class SavedWork:
    """The state of the work that `identity`, any JSON data, describes. Use it in a `with`.

    It lies under `kind` in the cache folder, and belongs to this object until `close`. The same
    work, begun meanwhile, gets a folder of its own. Call `discard` once the result is safe.
    Otherwise the state stays, and the next `SavedWork` of that identity has it.

    >>> with SavedWork("sums", [1, 2]) as work:
    ...     total = work.step("total", sum, [1, 2])
    ...     work.discard()
    """

    def __init__(self, kind: str, identity: Any) -> None:
        name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        self.folder, self._lock = _claim(cache_folder() / kind, name)
        self._steps: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):  # Without them the work starts over.
            self._steps = dict(json.loads((self.folder / "steps.json").read_bytes()))
            logger.info("Resuming after %d finished steps", len(self._steps))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def step(self, name: str, work: Callable[..., Any], *args: Any) -> Any:
        """The JSON data that `work(*args)` gives, computed only if it is not recorded."""
        if name not in self._steps:
            self._steps[name] = work(*args)
            write_atomically(self.folder / "steps.json", json.dumps(self._steps).encode())
        return self._steps[name]

    def load(self, name: str) -> Arrays:
        """The arrays that were saved as `name`, or none."""
        try:
            with (self.folder / f"{name}.npz").open("rb") as file:
                return dict(np.load(file))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}

    def save(self, name: str, arrays: Arrays) -> None:
        with staged(self.folder, ".npz") as scratch:
            np.savez(scratch, **arrays)  # type: ignore[arg-type]
            publish(scratch, self.folder / f"{name}.npz")

    def discard(self) -> None:
        """Deletes the state. After `close` it may be another's, and stays."""
        if self._lock.is_locked:
            shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()


def _claim(parent: Path, name: str) -> tuple[Path, FileLock]:
    """A folder that no running work holds: one with a state, if there is any."""
    # A lock that was deleted with its folder could be held twice.
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    unused = (parent / f"{name}-{number}" for number in itertools.count(1))
    folders = itertools.chain(sorted(parent.glob(f"{name}-*")), unused)
    while True:
        folder = next(folders)
        lock = FileLock(locks / f"{parent.name}-{folder.name}", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return folder, lock

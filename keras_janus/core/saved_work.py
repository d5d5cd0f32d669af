"""What long work has done so far, kept on disk so that it takes up where it was stopped."""

import hashlib
import itertools
import json
import logging
import math
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from keras_janus.core.files import cache_folder, publish, staged, write_atomically
from keras_janus.core.terminal import track

logger = logging.getLogger("keras_janus")

Arrays = dict[str, np.ndarray]

_VERSION = 4  # Part of a run's name, so that another version's state is never read.
_SAVE_SECONDS = 30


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


class Run(SavedWork):
    """Saved training that keeps to its minutes. Use it in a `with`.

    The clock counts from `started`, a `time.monotonic()`, plus what earlier attempts had spent.
    """

    def __init__(self, identity: Any, minutes: float, started: float) -> None:
        super().__init__("training", [_VERSION, identity])
        self.seconds = 60 * minutes
        earlier = float(self.load("clock").get("spent", 0))
        self._started = started - earlier
        if earlier:
            logger.info("Resuming after %.1f minutes, from %s", earlier / 60, self.folder)

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def save(self, name: str, arrays: Arrays) -> None:
        super().save(name, arrays)
        super().save("clock", {"spent": np.array(self.spent)})

    def done(self, stage: str) -> float:
        """The share of `stage` that is done. More minutes than before open it again."""
        saved = self.load(stage)
        return float(saved["done"] * min(saved["of"] / self.seconds, 1)) if saved else 0

    def steps(
        self, stage: str, title: str, until: float, state: Callable[[], Arrays]
    ) -> Iterator[float]:
        """Yields the share of `stage` that is done, until the clock reads `until` seconds.

        It yields at least once in a new stage, and never in a finished one. `state()` is saved now
        and then, and at the end. To end the stage early, call `finish`.
        """
        done = self.done(stage)
        if done >= 1:
            return
        begun, before, saved = self.spent, done, self.spent
        seconds = max(math.ceil(until - begun), 1)
        for second in track(range(seconds), title, "seconds"):
            while done < before + (1 - before) * (second + 1) / seconds:
                yield done
                done = before + (1 - before) * (self.spent - begun) / max(until - begun, 1e-9)
                if self.spent - saved > _SAVE_SECONDS:
                    self._save_stage(stage, state(), min(done, 1))
                    saved = self.spent
        self.finish(stage, state())

    def finish(self, stage: str, arrays: Arrays) -> None:
        self._save_stage(stage, arrays, 1)

    def _save_stage(self, stage: str, arrays: Arrays, done: float) -> None:
        self.save(stage, arrays | {"done": np.array(done), "of": np.array(self.seconds)})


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

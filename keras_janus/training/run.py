"""A run that keeps to its minutes, and takes up where it was stopped."""

import hashlib
import json
import logging
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_janus.core.files import cache_folder, publish, staged
from keras_janus.core.progress import track

logger = logging.getLogger("keras_janus")

Arrays = dict[str, np.ndarray]

_VERSION = 2  # Part of a run's name, so that another version's state is never read.
_SAVE_SECONDS = 30


class Run:
    """The clock and the saved stages of the run that `identity`, any JSON data, describes.

    The clock counts from `started`, a `time.monotonic()`, plus what earlier attempts had spent.
    """

    def __init__(self, identity: Any, minutes: float, started: float) -> None:
        name = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()[:16]
        self.folder, self.seconds = cache_folder() / "training" / name, 60 * minutes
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

    def load(self, stage: str) -> Arrays:
        """What was saved for `stage`, or nothing."""
        try:
            with (self.folder / f"{stage}.npz").open("rb") as file:
                return dict(np.load(file))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}

    def save(self, stage: str, arrays: Arrays) -> None:
        for name, content in ((stage, arrays), ("clock", {"spent": np.array(self.spent)})):
            with staged(self.folder, ".npz") as scratch:
                np.savez(scratch, **content)  # type: ignore[arg-type]
                publish(scratch, self.folder / f"{name}.npz")

    def steps(
        self, stage: str, title: str, until: float, state: Callable[[], Arrays]
    ) -> Iterator[float]:
        """Yields the share of `stage` that is done, until the clock reads `until` seconds.

        It yields at least once in a new stage, and never in a finished one. `state()` is saved now
        and then, and at the end. To end the stage early, call `finish`.
        """
        done = float(self.load(stage).get("done", 0))
        if done >= 1:
            return
        begun, before, saved = self.spent, done, self.spent
        for percent in track(range(100), title):
            while 100 * done < percent + 1:
                yield done
                done = before + (1 - before) * (self.spent - begun) / max(until - begun, 1e-9)
                if self.spent - saved > _SAVE_SECONDS:
                    self.save(stage, state() | {"done": np.array(done)})
                    saved = self.spent
        self.finish(stage, state())

    def finish(self, stage: str, arrays: Arrays) -> None:
        self.save(stage, arrays | {"done": np.array(1.0)})

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

"""A run that keeps to its minutes, and takes up where it was stopped."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_janus.core.progress import track
from keras_janus.core.saved_work import Arrays, SavedWork

logger = logging.getLogger("keras_janus")

_VERSION = 3  # Part of a run's name, so that another version's state is never read.
_SAVE_SECONDS = 30


class Run(SavedWork):
    """Saved work with a clock. Use it in a `with`.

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
        for percent in track(range(100), title):
            while 100 * done < percent + 1:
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

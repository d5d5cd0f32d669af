"""How long work shows where it is, and takes up where it was stopped."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_janus.core.files import write_atomically

logger = logging.getLogger("keras_janus")

_QUIET_SECONDS = 10

# Goes through the items while showing progress under a description.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


def track(items: Sequence[Any], description: str) -> Iterator[Any]:
    """Shows a bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
            yield from progress.track(items, description=description)
        return
    shown = -float("inf")
    for done, item in enumerate(items):
        if time.monotonic() - shown > _QUIET_SECONDS:
            print(f"{description}: {done}/{len(items)}", file=sys.stderr)
            shown = time.monotonic()
        yield item


def untracked(items: Sequence[Any], _description: str) -> Iterable[Any]:
    return items


class Journal:
    """Results of finished steps, kept on disk. They count only for a run with the same `key`."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key = path, key
        self._steps: dict[str, Any] = {}
        try:
            stored = json.loads(path.read_bytes())
            if stored["key"] == key:
                self._steps = dict(stored["steps"])
                logger.info("Resuming after %d finished steps", len(self._steps))
        except (OSError, ValueError, KeyError, TypeError):
            pass  # Without a usable journal the work starts over.

    def step(self, name: str, work: Callable[..., Any], *args: Any) -> Any:
        """The JSON data that `work(*args)` gives, computed only if it is not recorded."""
        if name not in self._steps:
            self._steps[name] = work(*args)
            record = {"key": self._key, "steps": self._steps}
            write_atomically(self._path, json.dumps(record).encode())
        return self._steps[name]

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

"""How long work shows where it is."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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

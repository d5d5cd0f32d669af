"""How long work shows where it is."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 1  # Work that ends sooner shows nothing, so callers need no switch.
_LOG_SECONDS = 10


def track(items: Sequence[T], description: str, unit: str = "photos") -> Iterator[T]:
    """Shows a bar on a terminal, and a line now and then in a log. Unnamed work shows nothing."""
    if not description:
        yield from items
        return
    if sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, description, leave=False, unit=f" {unit}", delay=_QUIET_SECONDS)
        return
    due = time.monotonic() + _QUIET_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > due:
            print(f"{description}: {done}/{len(items)} {unit}", file=sys.stderr)
            due = time.monotonic() + _LOG_SECONDS
        yield item

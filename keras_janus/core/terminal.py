"""What users see in a terminal: their own text, kept inert, and the progress of long work."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeVar

# Control characters, Unicode's line breaks, and the marks that reorder the rest of a line.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    r"""`value` as one line of inert text: a line break shows as `\n`, and an escape as `\x1b`."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def say(line: object = "") -> None:
    """Prints one line, which may hold a label or a file's name."""
    print(printable(line))


def cost_text(cost: float) -> str:
    return f"{cost:.2f}" if cost >= 0.2 else f"{cost:.3f}"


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


def track_batches(count: int, size: int, description: str, unit: str = "photos") -> Iterator[int]:
    """Where each batch of `size` starts. The progress shown counts items, not batches."""
    return islice(track(range(count), description, unit), 0, None, size)

"""Keeps users' text from acting on a terminal."""

import re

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

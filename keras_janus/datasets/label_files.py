"""A text file that names a model's classes, one a line."""

import re
from collections.abc import Sequence
from pathlib import Path

from keras_janus.core.names import plain_name
from keras_janus.datasets.tables import read_text

_NUMBERED = re.compile(r"(\d+)(?:\s*[-:,;=]\s*|[.)]?\s+)(\S.*)")


def read_labels(path: Path, classes: Sequence[str] = ()) -> list[str]:
    """The names in the model's order. They may repeat, as ImageNet's do.

    "1 finger" keeps its number if the lines name more of the known `classes` with theirs.
    """
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except ValueError as error:
        raise ValueError(f"Cannot read labels from {path}: {error}") from error
    lines = [line for line in lines if line and not line.startswith("# ")]
    known = set(map(plain_name, classes))
    return max(without_numbers(lines), lines, key=lambda x: len(known & set(map(plain_name, x))))


def without_numbers(lines: list[str]) -> list[str]:
    """The lines without their numbers, if those count them from 0 or 1."""
    matches = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in matches]
    if numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return [match[2] for match in matches]
    return lines

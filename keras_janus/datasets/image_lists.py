"""The user's images, from a folder or a CSV, with labels if they have them."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.progress import Track, untracked
from keras_janus.datasets.tables import Row, decimal_mark, parse_number, read_text, split_rows
from keras_janus.media.folders import find_inputs
from keras_janus.media.inputs import input_pixels

logger = logging.getLogger("keras_janus")

_FILE_COLUMN = re.compile(r"\b(file|path|image|img|photo|picture|video|clip)(s|name|path)?\b")
_LABEL_COLUMN = re.compile(r"\b(labels?|class|category|target)\b")
_LOOKS_LIKE_FILE = re.compile(r"\S\.[A-Za-z][A-Za-z0-9]{1,3}$")


@dataclass(frozen=True)
class Sample:
    name: str
    pixels: np.ndarray
    label: int | None = None


@dataclass(frozen=True)
class Entry:
    """An image that has not been read yet. `line` is its line in a list, and None in a folder."""

    path: Path
    name: str
    label: str | None = None
    line: int | None = None


def list_images(
    source: Path,
    *,
    videos: bool = False,
    file_column: str | None = None,
    label_column: str | None = None,
) -> list[Entry]:
    """The entries of a folder or a list, in order. No image is decoded."""
    if source.is_dir():
        return [
            Entry(
                p, p.relative_to(source).as_posix(), None if p.parent == source else p.parent.name
            )
            for p in find_inputs(source, videos)
        ]
    text, entries = read_text(source), []
    try:
        rows, files, labels = _find_columns(split_rows(text))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    for row in rows:
        if _names_file(name := _cell(row, files)):
            entries.append(
                Entry(_locate(source.parent, name), name, _cell(row, labels) or None, row.line)
            )
        else:
            logger.warning("%s, line %d names no file, and is skipped", source, row.line)
    return entries


def class_indices(
    entries: Sequence[Entry], labels: Sequence[str] | None, num_outputs: int
) -> list[int | None]:
    """Each entry's class in a model with these labels, or None if it is unlabelled."""
    mark = decimal_mark(entry.label or "" for entry in entries) or "."
    try:
        return [_class_of(e.label or "", mark, e.line, labels or (), num_outputs) for e in entries]
    except ValueError:
        if entries[0].line is not None:
            raise
    logger.warning("The folders are not the model's classes, so the images count as unlabelled")
    return [None] * len(entries)


def load_samples(
    source: Path,
    manifest: Manifest,
    limit: int,
    track: Track = untracked,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
) -> list[Sample]:
    """Up to `limit` images, spread evenly over the list. One that cannot be read is skipped."""
    videos = len(manifest.image_shape) == 4
    listed = list_images(source, videos=videos, file_column=file_column, label_column=label_column)
    entries = list(
        zip(listed, class_indices(listed, manifest.labels, manifest.num_outputs), strict=True)
    )
    if len(entries) > limit:
        entries = [entries[i] for i in np.linspace(0, len(entries) - 1, limit).astype(int)]
    samples = []
    for entry, label in track(entries, "Reading images"):
        try:
            pixels = input_pixels(entry.path, manifest.preprocessing, manifest.image_shape)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
        else:
            samples.append(Sample(entry.path.name, pixels, label))
    if not samples:
        raise ValueError(f"{source} has no readable image")
    return samples


def _find_columns(rows: list[Row]) -> tuple[list[Row], int, int | None]:
    def words(cell: str) -> str:
        return re.sub(r"[\W_]+", " ", cell).lower()

    first = next((i for i, row in enumerate(rows) if any(map(_names_file, row.cells))), None)
    if first is None:
        raise ValueError("no row names an image file")
    # The header may have a row of units or notes under it.
    above = [row.cells for row in reversed(rows[:first])] or [[]]
    header = next((r for r in above if any(_LABEL_COLUMN.search(words(c)) for c in r)), above[0])
    width = len(rows[first].cells)
    files = [i for i, cell in enumerate(rows[first].cells) if _names_file(cell)]
    named = [i for i in files if i < len(header) and _FILE_COLUMN.search(words(header[i]))]
    file_column = (named or files)[0]
    labels = [
        i
        for i, c in enumerate(header)
        if i != file_column and len(header) > 1 and _LABEL_COLUMN.search(words(c))
    ]
    if not labels and width == 2 and len(header) < 2:
        labels = [1 - file_column]
    if not labels and width > 1:
        logger.warning("No column is headed 'label', so the images count as unlabelled")
    body = [row for row in rows[first:] if row.cells != header]
    return body, file_column, labels[0] if labels else None


def _names_file(cell: str) -> bool:
    return bool(_LOOKS_LIKE_FILE.search(cell))


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


def _locate(folder: Path, name: str) -> Path:
    spellings = [name, name.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    return next((folder / s for s in spellings if (folder / s).exists()), folder / name)


def _class_of(
    text: str, mark: str, line: int | None, names: Sequence[str], count: int
) -> int | None:
    if not text:
        return None
    if text in names:
        return names.index(text)
    number = parse_number(text, mark)
    if number is not None and number.is_integer() and 0 <= number < count:
        return int(number)
    # ImageNet's names list synonyms, and any one of them will do if it fits a single class.
    wanted = text.casefold()
    matches = [
        i for i, n in enumerate(names) if wanted in [n.casefold(), *n.casefold().split(", ")]
    ]
    if len(matches) == 1:
        return matches[0]
    raise ValueError(
        f"line {line}: a label must be one class's name, or its number from 0 to "
        f"{count - 1}. Received: {text!r}"
    )

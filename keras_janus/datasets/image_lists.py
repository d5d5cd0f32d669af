"""A data set's photos as a bundle's model takes them: its class numbers, and its pixels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.shot import Shot
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.progress import track
from keras_janus.datasets.data_set import read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.labels import explain, match_labels
from keras_janus.datasets.selection import Purpose, Selection

logger = logging.getLogger("keras_janus")


@dataclass(frozen=True)
class Sample:
    name: str
    shot: Shot
    label: int | None = None


def list_images(
    source: Path,
    *,
    videos: bool = False,
    file_column: str | None = None,
    label_column: str | None = None,
) -> list[Entry]:
    """All the entries of `read_data_set`, whatever their splits."""
    data = read_data_set(source, file_column=file_column, label_column=label_column, videos=videos)
    return list(data.photos)


def class_indices(
    entries: Sequence[Entry], labels: Sequence[str] | None, num_outputs: int
) -> list[int | None]:
    """Each entry's class in a model with these labels, or None if it has none.

    Whether labels are names or numbers is decided for all entries together. A list's label that
    is not one class raises. Folders may be mere albums, so theirs give a warning.
    """
    texts = list(dict.fromkeys(entry.label for entry in entries if entry.label is not None))
    matches = match_labels(texts, labels or (), num_outputs)
    classes: dict[str | None, int] = {
        text: found[0] for text, found in matches.items() if len(found) == 1
    }
    strays = [text for text in matches if text not in classes]
    if strays and entries[0].line is not None:
        line = next(entry.line for entry in entries if entry.label == strays[0])
        raise ValueError(f"line {line}: {explain(strays[0], matches, num_outputs)}")
    if strays:
        # One album may well be called "pizza", so a few matches are taken for chance.
        albums = len(strays) > len(classes)
        logger.warning(
            "%d of %d subfolders are not the model's classes, so %s images count as unlabelled: %s",
            len(strays),
            len(matches),
            "all" if albums else "their",
            ", ".join(map(repr, strays[:5])) + ", ..." * (len(strays) > 5),
        )
        classes = {} if albums else classes
    if classes and entries[0].line is None:
        logger.info(
            "The names of %d subfolders are read as labels; `--label-column none` ignores them",
            len(classes),
        )
    return [classes.get(entry.label) for entry in entries]


def labelled_entries(
    source: Path,
    manifest: Manifest,
    file_column: str | None = None,
    label_column: str | None = None,
    purpose: Purpose = "evaluating",
    record: PhotoRecord | None = None,
) -> tuple[Selection, list[int | None]]:
    """The inputs that suit `purpose` for a bundle's model, and the class of each."""
    label_column = label_column if manifest.task.has_classes else "none"
    data = read_data_set(
        source, videos=manifest.takes_video, file_column=file_column, label_column=label_column
    )
    chosen = data.select(purpose, record)
    try:
        return chosen, class_indices(chosen.photos, manifest.labels, manifest.num_outputs)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def spread_evenly(count: int, limit: int) -> list[int]:
    """Up to `limit` of the numbers under `count`."""
    return [int(place) for place in np.linspace(0, count - 1, min(count, limit))]


def load_samples(
    source: Path,
    manifest: Manifest,
    limit: int,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
) -> list[Sample]:
    """`read_samples` of the photos to evaluate on."""
    chosen, classes = labelled_entries(source, manifest, file_column, label_column)
    return read_samples(chosen.photos, classes, manifest, limit)


def read_samples(
    entries: Sequence[Entry],
    classes: Sequence[int | None],
    manifest: Manifest,
    limit: int,
) -> list[Sample]:
    """Up to `limit` of `entries`, spread evenly. One that cannot be read is skipped."""
    samples = []
    for index in track(spread_evenly(len(entries), limit), "Reading images"):
        path = entries[index].path
        try:
            samples.append(Sample(path.name, Shot(path, manifest).shrunk(), classes[index]))
        except ValueError as error:
            logger.warning("Skipped. %s", error)
    if not samples:
        kind = "video" if manifest.takes_video else "image"
        raise ValueError(f"The folder or list has no readable {kind}")
    return samples

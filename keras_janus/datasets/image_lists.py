"""A data set's photos as a bundle's model takes them: its class numbers, and its pixels."""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.progress import Track, untracked
from keras_janus.core.quality import fingerprint
from keras_janus.datasets.data_set import read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.labels import explain, match_labels
from keras_janus.media.inputs import input_pixels

logger = logging.getLogger("keras_janus")


@dataclass(frozen=True)
class Sample:
    name: str
    pixels: np.ndarray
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
    source: Path, manifest: Manifest, file_column: str | None, label_column: str | None
) -> tuple[list[Entry], list[int | None]]:
    """The inputs that a bundle's model takes, and the class of each."""
    videos = len(manifest.image_shape) == 4
    if manifest.output_kind == "embedding":
        label_column = "none"
    entries = list_images(source, videos=videos, file_column=file_column, label_column=label_column)
    try:
        return entries, class_indices(entries, manifest.labels, manifest.num_outputs)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def spread_evenly(count: int, limit: int) -> list[int]:
    """Up to `limit` of the numbers under `count`."""
    return [int(place) for place in np.linspace(0, count - 1, min(count, limit))]


def load_samples(
    source: Path,
    manifest: Manifest,
    limit: int,
    track: Track = untracked,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    without: Container[int] = (),
) -> list[Sample]:
    """Up to `limit` images, spread evenly over the list. One that cannot be read is skipped.

    Those of them whose fingerprint is in `without` are left out.
    """
    entries, classes = labelled_entries(source, manifest, file_column, label_column)
    samples = read_samples(entries, classes, manifest, limit, track)
    return [sample for sample in samples if fingerprint(sample.pixels) not in without]


def read_samples(
    entries: Sequence[Entry],
    classes: Sequence[int | None],
    manifest: Manifest,
    limit: int,
    track: Track = untracked,
) -> list[Sample]:
    """Up to `limit` of `entries`, spread evenly. `classes` are their `class_indices`."""
    samples = []
    for index in track(spread_evenly(len(entries), limit), "Reading images"):
        path = entries[index].path
        try:
            pixels = input_pixels(path, manifest.preprocessing, manifest.image_shape)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
        else:
            samples.append(Sample(path.name, pixels, classes[index]))
    if not samples:
        kind = "video" if len(manifest.image_shape) == 4 else "image"
        raise ValueError(f"The folder or list has no readable {kind}")
    return samples

"""A data set's classes, checked for training, and its photos with their class numbers."""

import logging
import os
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_janus.core.photo_record import PhotoRecord
from keras_janus.datasets.data_set import DataSet, check_labelled, read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.selection import Selection

logger = logging.getLogger("keras_janus")

_MOST_SHOWN = 12
_MOST_MEASURED = 1000  # A larger validation split would take the time meant for training.


@dataclass(frozen=True)
class Side:
    paths: list[Path]
    targets: np.ndarray


@dataclass(frozen=True)
class Examples:
    """`training` goes through the classes in turns, so that any start of it has them all.

    `distinct` counts the held-out photos without their copies. `identity` changes when a photo or
    its class does, and `summary` is for the user to check.
    """

    labels: list[str]
    training: Side
    held_out: Side
    distinct: int
    record: PhotoRecord | None
    identity: object
    summary: list[str]


def read_labelled(
    images: str | os.PathLike[str],
    validation: str | os.PathLike[str] | None = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
) -> DataSet:
    """A set with two or more classes, whose validation split is `validation` if that is given."""
    data = read_data_set(images, file_column=file_column, label_column=label_column)
    _check(data)
    if len(labels := data.classes) < 2:
        raise ValueError(
            f"{images} must have two or more classes{' in its train split' * bool(data.splits)}. "
            f"Received: {labels}"
        )
    photos = list(data.photos)
    if validation is not None:
        other = read_data_set(validation, file_column=file_column, label_column=label_column)
        photos = [replace(x, split=x.split or "train") for x in photos if x.split != "val"]
        photos += _validation(data, other)
    spellings = {_folded(label): label for label in labels}
    for place, entry in enumerate(photos):
        if entry.label and entry.split in ("val", "test"):
            photos[place] = replace(entry, label=spellings.get(_folded(entry.label), entry.label))
    if strays := sorted({x.label for x in photos if x.label and x.split == "val"} - set(labels)):
        where = validation or f"The validation split of {images}"
        raise ValueError(f"{where} has classes that no training image has: {strays[:5]}")
    if bare := [x.name for x in photos if not x.label and x.split in (None, "train", "val")]:
        logger.warning("Skipped %d images with no label, such as %s", len(bare), bare[0])
    return replace(data, photos=tuple(photos))


def divide(data: DataSet, record: PhotoRecord | None = None) -> Examples:
    """What to train on and to hold out, for a model whose earlier training `record` describes."""
    labels, chosen = data.classes, data.select("training", record)
    several = _several_labels(labels, chosen)
    if several and not chosen.held_out:
        raise ValueError(f"The model gives a photo one class. Received: {several}")
    if not chosen.held_out:
        raise ValueError(
            f"Each of the {len(labels)} classes of {data.source} has one image, or only copies of "
            "one, so none can be held out. A class is the folder that holds its images, or a "
            "list's label"
        )
    if several:
        logger.warning("The model gives a photo one class, but there are %s", several)
    if chosen.copies:
        logger.warning(
            "%d images are copies of others, so the set is smaller than it looks", chosen.copies
        )
    numbers: dict[str | None, int] = {label: number for number, label in enumerate(labels)}
    if len(chosen.held_out) > _MOST_MEASURED:
        logger.info("Measuring on %d of the held-out images", _MOST_MEASURED)
    sides = [
        Side([x.path for x in entries], np.array([numbers[x.label] for x in entries]))
        for entries in (chosen.photos, chosen.held_out[:_MOST_MEASURED])
    ]
    identity = [
        [(chosen.ids[x.path], x.label) for x in s] for s in (chosen.photos, chosen.held_out)
    ]
    return Examples(
        labels, sides[0], sides[1], chosen.distinct, chosen.record, identity, _summary(data, chosen)
    )


def _check(data: DataSet) -> None:
    check_labelled(data)
    # Two spellings are likelier one class than two, and neither is guessed.
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(x.label for x in data.photos if x.split in (None, "train")):
        if label and (other := spellings.setdefault(_folded(label), label)) != label:
            raise ValueError(
                f"{data.source} has both {other!r} and {label!r}: give a class one name"
            )


def _validation(data: DataSet, other: DataSet) -> list[Entry]:
    _check(other)
    split = next((name for name in ("val", "test") if name in other.splits), None)
    held_out = [replace(x, split="val") for x in other.photos if split in (None, x.split)]
    apart = {entry.path.resolve() for entry in held_out}
    training = (x.path for x in data.photos if x.split in (None, "train"))
    if shared := [path for path in training if path.resolve() in apart]:
        raise ValueError(
            f"{other.source} must hold other images than {data.source}. "
            f"Received {len(shared)} in both, such as {shared[0]}"
        )
    return held_out


def _folded(label: str) -> str:
    return label.strip().casefold()


def _several_labels(labels: list[str], chosen: Selection) -> str | None:
    """The signs of photos with more than one label, for a message."""
    given = defaultdict(list)
    for entry in chosen.photos + chosen.held_out:
        given[chosen.ids[entry.path]].append(entry)
    if several := [same for same in given.values() if len({x.label for x in same}) > 1]:
        example = " and ".join(f"{x.name} as {x.label!r}" for x in several[0][:3])
        return f"{len(several)} photos with more than one label, such as {example}"
    parts = {label: re.split(r"\s*[;,|]\s*", label) for label in labels}
    if joined := [x for x in labels if len(parts[x]) > 1 and parts.keys() & parts[x]]:
        return f"classes that look like more than one label, such as {joined[0]!r}"
    return None


def _summary(data: DataSet, chosen: Selection) -> list[str]:
    labels, counts = data.classes, Counter(entry.label for entry in chosen.photos)
    shown = ", ".join(f"{label} {counts[label]}" for label in labels[:_MOST_SHOWN])
    if len(labels) > _MOST_SHOWN:
        sizes, least = [counts[label] for label in labels], min(labels, key=counts.__getitem__)
        shown += f", ... From {min(sizes)} ({least}) to {max(sizes)}, "
        shown += f"median {statistics.median(sizes):g}"
    splits = ", ".join(f"{name} {count}" for name, count in sorted(data.splits.items()))
    copies = f"{chosen.copies} images repeat another, and stay on its side"
    return [
        f"{len(labels)} classes: {len(chosen.photos)} images to train on, "
        f"{len(chosen.held_out)} held out",
        f"To train on: {shown}",
        f"Splits: {splits or 'none, so a tenth of each class is held out'}",
        f"Copies: {copies if chosen.copies else 'none found'}",
    ]

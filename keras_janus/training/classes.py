"""The classes of labelled images, and which images are held out."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from keras_janus.datasets.image_lists import Entry, list_images

logger = logging.getLogger("keras_janus")

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 400
_Example = TypeVar("_Example", tuple[Path, int], tuple[Entry, str])  # An image and its class.


@dataclass(frozen=True)
class Examples:
    paths: list[Path]
    targets: np.ndarray


@dataclass(frozen=True)
class Task:
    """`training` goes through the classes in turns, so that any start of it has them all."""

    labels: list[str]
    training: Examples
    held_out: Examples


def read_task(
    images: Path,
    validation: Path | None = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
) -> Task:
    """Without `validation`, a tenth of each class is held out. No image is decoded."""
    entries = _labelled(images, file_column, label_column)
    _refuse_namesakes(images, entries)
    labels = sorted({str(entry.label) for entry in entries}, key=_in_order)
    if len(labels) < 2:
        raise ValueError(f"{images} must have two or more classes. Received: {labels}")
    targets = {label: index for index, label in enumerate(labels)}
    training = [(entry.path, targets[str(entry.label)]) for entry in entries]
    if validation is not None:
        held_out = _validation(validation, labels, file_column, label_column)
        apart = {path.resolve() for path, _ in held_out}
        if shared := [path for path, _ in training if path.resolve() in apart]:
            raise ValueError(
                f"{validation} must hold other images than {images}. "
                f"Received {len(shared)} in both, such as {shared[0]}"
            )
        return Task(labels, _examples(_in_turns(training)), _examples(held_out))
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(training))
    held_out, training = [], []
    for group in _by_class([(entry.path, targets[str(entry.label)]) for entry in entries]):
        count = min(max(round(share * len(group)), 1), len(group) - 1)
        held_out += group[:count]
        training += group[count:]
    if not held_out:
        raise ValueError(
            f"Each of the {len(labels)} classes of {images} has one image, so none can be held "
            "out. A class is the folder that holds its images, or a list's label"
        )
    return Task(labels, _examples(_in_turns(training)), _examples(held_out))


def held_out_first(entries: Sequence[Entry]) -> list[Entry]:
    """`entries` shuffled, beginning with those that `read_task` holds out of class folders.

    A student is then measured on images that its fine-tuned original did not learn from either.
    """
    examples = [(entry, entry.path.parent.name) for entry in entries]
    return [entry for entry, _ in _in_turns(examples, 0.5)]  # The half rounds as `read_task` does.


def _labelled(source: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    entries = list_images(source, file_column=file_column, label_column=label_column)
    labelled = [entry for entry in entries if entry.label is not None]
    if not labelled:
        raise ValueError(
            f"{source} has no labelled image. Put each class's images in a folder of its name, "
            "or give a list with a column of labels"
        )
    if bare := [entry.name for entry in entries if entry.label is None]:
        logger.warning("Skipped %d images with no label, such as %s", len(bare), bare[0])
    return labelled


def _refuse_namesakes(source: Path, entries: Sequence[Entry]) -> None:
    """Two spellings are likelier one class than two, and neither is guessed."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(str(entry.label) for entry in entries):
        if (other := spellings.setdefault(label.strip().casefold(), label)) != label:
            raise ValueError(f"{source} has both {other!r} and {label!r}: give a class one name")
    folders = {entry.path.parent for entry in entries if entry.line is None}
    if len(folders) > len(spellings):
        names = [folder.name for folder in sorted(folders)]
        twice = next(name for name in names if names.count(name) > 1)
        logger.warning("Folders of the same name, such as %r, count as one class", twice)


def _validation(
    source: Path, labels: list[str], file_column: str | None, label_column: str | None
) -> list[tuple[Path, int]]:
    entries = _labelled(source, file_column, label_column)
    if strays := sorted({str(entry.label) for entry in entries} - set(labels)):
        raise ValueError(f"{source} has classes that no training image has: {strays[:5]}")
    return [(entry.path, labels.index(str(entry.label))) for entry in entries]


def _in_order(label: str) -> tuple[float, str]:
    """Classes called 0, 1, 2, ... keep their numbers."""
    return (int(label) if label.isdecimal() else np.inf), label


def _by_class(examples: Sequence[_Example]) -> list[list[_Example]]:
    """Each class's examples, shuffled."""
    groups = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(examples)):
        groups[examples[index][1]].append(examples[index])
    return list(groups.values())


def _in_turns(examples: Sequence[_Example], offset: float = 0) -> list[_Example]:
    ranked = (
        ((rank + offset) / len(group), example)
        for group in _by_class(examples)
        for rank, example in enumerate(group)
    )
    return [example for _, example in sorted(ranked, key=lambda pair: pair[0])]


def _examples(pairs: Sequence[tuple[Path, int]]) -> Examples:
    return Examples([path for path, _ in pairs], np.array([target for _, target in pairs]))

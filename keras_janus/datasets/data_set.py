"""The user's data set: its photos, their classes and their splits."""

import logging
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from keras_janus.core.photo_record import PhotoRecord
from keras_janus.datasets.entries import Entry, Split
from keras_janus.datasets.folder_layouts import Doubt
from keras_janus.datasets.layouts import from_folder, from_list
from keras_janus.datasets.list_files import ARCHIVES
from keras_janus.datasets.selection import Purpose, Selection, select

logger = logging.getLogger("keras_janus")


@dataclass(frozen=True)
class DataSet:
    """What a folder or a list holds. No photo has been opened.

    `doubts` are what to say before the classes are trained on.
    """

    source: Path
    photos: tuple[Entry, ...]
    doubts: tuple[Doubt, ...] = ()

    @property
    def classes(self) -> list[str]:
        """The labels to train on, sorted. Classes called 0, 1, 2, ... keep their numbers."""
        labels = {x.label for x in self.photos if x.label and x.split in (None, "train")}
        return sorted(labels, key=lambda x: (int(x) if x.isdecimal() else float("inf"), x))

    @property
    def splits(self) -> dict[Split, int]:
        """How many photos each split has. It is empty for a set without splits."""
        return dict(Counter(entry.split for entry in self.photos if entry.split))

    def select(
        self, purpose: Purpose, record: PhotoRecord | None = None, *, least: int = 4
    ) -> Selection:
        """The photos that suit `purpose`, for a model whose earlier training `record` describes.

        It logs which it took, and warns if the model has learned from those to measure on.

        - "training": `photos` is the train split, and `held_out` the validation split, or else a
          tenth of each class. Only labelled photos count, and copies stay on one side.
        - "distilling": the same without labels. It holds out what `record` held out, and then
          photos that it did not train on.
        - "calibrating": `photos` is the validation split, or else the train split, without what
          `record` trained on and its copies. If that leaves under `least`, they stay in.
        - "evaluating": `photos` is the test split, or else the validation split, or else all.

        For the last two, pass `photos` to `class_indices` or `read_samples` in `image_lists`.
        """
        return select(self.source, self.photos, purpose, record, least)


def read_data_set(
    source: str | os.PathLike[str],
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    videos: bool = False,
) -> DataSet:
    """Reads a folder or a list, and raises a `ValueError` if it has no photo.

    A list's columns may be given by heading or by number from 1. In a folder, a number as
    `label_column` is the level of the class folders. `label_column="none"` ignores all labels.
    """
    source, doubts = Path(source), list[Doubt]()
    if source.is_dir():
        entries, doubts = from_folder(source, videos, file_column, label_column)
    else:
        entries = from_list(source, file_column, label_column)
    if not entries:
        packed = [path.name for path in source.glob("*") if path.suffix.lower() in ARCHIVES]
        hint = f". Unpack the archive {min(packed)} first" if packed else ""
        raise ValueError(f"{source} has no readable {'video' if videos else 'image'}{hint}")
    splits = {entry.split for entry in entries} - {None}
    # One split alone is simply the set. Beside others, a photo that has none is in none.
    lone = len(splits) < 2 and all(entry.split for entry in entries)
    rest: Split | None = ("other" if "train" in splits else "train") if splits else None
    photos = []
    for entry in entries:
        label = entry.label and unicodedata.normalize("NFC", entry.label)
        split = None if lone else entry.split or rest
        same = (label, split) == (entry.label, entry.split)
        photos.append(entry if same else replace(entry, label=label, split=split))
    return DataSet(source, tuple(photos), tuple(doubts))


def check_labelled(data: DataSet, hint: str = "") -> None:
    """Raises unless its labels can be learned from. `hint` ends the message if it has none."""
    for doubt in data.doubts:
        if doubt.grave:
            raise ValueError(f"{data.source}: {doubt.message}")
        logger.warning("%s", doubt.message)
    if not any(entry.label for entry in data.photos):
        lists = sorted(x for x in data.source.glob("*") if x.suffix.lower() in (".csv", ".tsv"))
        raise ValueError(
            f"{data.source} has no labelled image. Put each class's images in a folder of its "
            "name, or give a list with a column of labels"
            + (f", such as {lists[-1]}" if lists else "")
            + hint
        )

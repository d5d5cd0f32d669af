"""The user's data set: its photos, their classes and their splits."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

from keras_janus.core.photo_record import PhotoRecord
from keras_janus.datasets.entries import (
    INNERMOST,
    Entry,
    Folder,
    Split,
    folder_classes,
    folder_splits,
    mask_folders,
)
from keras_janus.datasets.list_columns import NoLabelColumnError
from keras_janus.datasets.list_files import ARCHIVES, list_entries
from keras_janus.datasets.selection import Purpose, Selection, select
from keras_janus.datasets.tables import is_none
from keras_janus.media.folders import find_inputs

logger = logging.getLogger("keras_janus")

# The lists that tools leave beside their photos, with their columns where they have no headings.
_LISTS: dict[str, tuple[str | None, str | None]] = {
    "_classes.csv": (None, None),  # Roboflow
    "metadata.csv": (None, None),  # Hugging Face
    "metadata.jsonl": (None, None),
    "info.labels": (None, None),  # Edge Impulse
    "val_annotations.txt": ("1", "2"),  # Tiny ImageNet
}


@dataclass(frozen=True)
class DataSet:
    """What a folder or a list holds. No photo has been opened.

    `ambiguity` says why the folders may mean other classes. That matters only to learning new
    classes: a model that has its own tells by their names.
    """

    source: Path
    photos: tuple[Entry, ...]
    ambiguity: str | None = None

    @property
    def classes(self) -> list[str]:
        """The labels to train on, sorted. Classes called 0, 1, 2, ... keep their numbers."""
        labels = {x.label for x in self.photos if x.label and x.split in (None, "train")}
        return sorted(labels, key=lambda x: (int(x) if x.isdecimal() else float("inf"), x))

    @property
    def splits(self) -> dict[Split, int]:
        """How many photos each split has. It is empty for a set without splits."""
        return dict(Counter(entry.split for entry in self.photos if entry.split))

    def select(self, purpose: Purpose, record: PhotoRecord | None = None) -> Selection:
        """The photos that suit `purpose`, for a model whose earlier training `record` describes.

        It logs which it took, and warns if the model has learned from those to measure on.

        - "training": `photos` is the train split, and `held_out` the validation split, or else a
          tenth of each class. Only labelled photos count, and copies stay on one side.
        - "distilling": the same without labels. It holds out what `record` held out too. If those
          are few, photos that it did not train on fill them up to a tenth.
        - "calibrating": `photos` is the validation split, or else the train split, without what
          `record` trained on and its copies. If that leaves under four, they stay in. A small
          validation split is filled up with photos that the model cannot have learned from.
        - "evaluating": `photos` is the test split, or else the validation split, or else all.

        For the last two, pass `photos` to `class_indices` or `read_samples` in `samples`.
        """
        return select(self.source, self.photos, purpose, record)


def read_data_set(
    source: str | os.PathLike[str],
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    videos: bool = False,
) -> DataSet:
    """Reads a folder or a list, and raises a `ValueError` if it has no photo.

    A list's columns may be given by heading or by number from 1. In a folder, a number as
    `label_column` is the level of the class folders, and "innermost" means those that hold the
    photos. `label_column="none"` ignores all labels.
    """
    source, ambiguity = Path(source), None
    if source.is_dir():
        found = FolderPhotos(source, find_inputs(source, videos), file_column, label_column)
        entries, ambiguity = found.entries(), found.ambiguity
    else:
        entries = _with_folder_splits(list_entries(source, file_column, label_column))
    if not entries:
        packed = [path.name for path in source.glob("*") if path.suffix.lower() in ARCHIVES]
        hint = f". Unpack the archive {min(packed)} first" if packed else ""
        raise ValueError(f"{source} has no readable {'video' if videos else 'image'}{hint}")
    splits = {entry.split for entry in entries} - {None}
    # One split alone is simply the set. Beside others, a photo that has none is in none.
    lone = len(splits) < 2 and all(entry.split for entry in entries)
    rest: Split | None = ("other" if "train" in splits else "train") if splits else None
    photos = (
        replace(
            x, label=x.label and normalize("NFC", x.label), split=None if lone else x.split or rest
        )
        for x in entries
    )
    return DataSet(source, tuple(photos), ambiguity)


def check_labelled(data: DataSet, hint: str = "") -> None:
    """Raises unless its labels can be learned from. `hint` ends the message if it has none."""
    if data.ambiguity:
        raise ValueError(
            f"{data.source}: {data.ambiguity}. `--label-column N` takes the classes from the Nth "
            f"level of folders, and `--label-column {INNERMOST}` from those that hold the photos"
        )
    if not any(entry.label for entry in data.photos):
        lists = sorted(x for x in data.source.glob("*") if x.suffix.lower() in (".csv", ".tsv"))
        raise ValueError(
            f"{data.source} has no labelled image. Put each class's images in a folder of its "
            "name, or give a list with a column of labels"
            + (f", such as {lists[-1]}" if lists else "")
            + hint
        )


class FolderPhotos:
    """The photos at `paths`, under `source`, with their labels and splits. It may be read often.

    Folders' names give those, unless a known list among the folders does. Only the files' names
    are kept, in one text for each folder, so that an archive's fit in memory.
    """

    def __init__(
        self, source: Path, paths: Iterable[Path], file_column: str | None, label_column: str | None
    ) -> None:
        by_folder = itertools.groupby(paths, lambda path: path.parts[len(source.parts) : -1])
        self._names = {folder: "/".join(x.name for x in own) for folder, own in by_folder}
        self._source, self._masks = source, mask_folders(self._names)
        splits = folder_splits(self._names.keys() - self._masks)
        used = [] if is_none(label_column) else [x for x in splits.values() if x[0] != "other"]
        classes, self.ambiguity = folder_classes(used, label_column)
        self._named = {folder: (classes.get(rest), at) for folder, (at, rest) in splits.items()}
        self._listed: dict[Path, list[Entry]] = {}
        for path in known_lists(source, splits):  # The innermost list counts.
            self._listed |= _rows_by_file(path, file_column, label_column)
        self._splits_by_list = self._splits_to_label_by_list() if self._listed else set()
        if self._splits_by_list:
            self.ambiguity = None

    def __iter__(self) -> Iterator[Entry]:
        """One entry for each file, masks included."""
        return (self._with_lists(photo)[0] for photo in self._in_folders(self._names))

    def entries(self) -> list[Entry]:
        """Without masks, and with one for each row that a known list has of a photo."""
        if self._masks:
            example = "/".join(min(self._masks))
            logger.warning("Folders of masks or thumbnails, such as %s, are left out", example)
        folders = (folder for folder in self._names if folder not in self._masks)
        return [entry for photo in self._in_folders(folders) for entry in self._with_lists(photo)]

    def _in_folders(self, folders: Iterable[Folder]) -> Iterator[Entry]:
        for folder in folders:
            label, split = self._named.get(folder, (None, None))
            for file in self._names[folder].split("/"):
                name = "/".join((*folder, file))
                yield Entry(self._source / name, name, label, None, split)

    def _with_lists(self, photo: Entry) -> list[Entry]:
        if not self._listed:
            return [photo]
        by_list = photo.split in self._splits_by_list
        return [
            replace(
                photo, label=row.label if by_list else photo.label, split=photo.split or row.split
            )
            for row in self._listed.get(photo.path) or [Entry(photo.path, photo.name)]
        ]

    def _splits_to_label_by_list(self) -> set[Split | None]:
        """Where a list sorts the photos as their folders do, the folders still name the classes."""
        photos = self._in_folders(self._named)
        rows = [(x, row.label) for x in photos for row in self._listed.get(x.path, ()) if row.label]
        pairs = {(photo.label, label) for photo, label in rows}
        ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
        if None not in ours and 1 < len(ours) == len(theirs) == len(pairs):
            return set()
        return {photo.split for photo, _ in rows}


def known_lists(source: Path, folders: Collection[Folder]) -> Iterator[Path]:
    """Those in and above `folders`, the outermost first."""
    above = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    paths = (source.joinpath(*folder, name) for folder in sorted(above) for name in _LISTS)
    return filter(os.path.isfile, paths)


def _rows_by_file(
    path: Path, file_column: str | None, label_column: str | None
) -> dict[Path, list[Entry]]:
    """What the known list at `path` says of each photo."""
    files, labels = _LISTS[path.name]
    chosen = None if label_column == INNERMOST else label_column
    try:
        rows = list_entries(path, file_column or files, chosen or labels)
    except ValueError as error:
        # Such a list may hold captions, and the folders the classes.
        if isinstance(error.__cause__, NoLabelColumnError):
            return _rows_by_file(path, file_column, "none")
        logger.warning("Skipped. %s", error)
        return {}
    found: dict[Path, list[Entry]] = {}
    for row in rows:
        found.setdefault(row.path, []).append(row)
    return found


def _with_folder_splits(entries: list[Entry]) -> list[Entry]:
    """If a list has no column of splits, the folders in the photos' paths may name them."""
    if any(entry.split for entry in entries):
        return entries
    folders = [entry.path.parts[:-1] for entry in entries]
    levels = [len(set(names)) for names in zip(*set(folders), strict=False)]
    shared = next((depth for depth, count in enumerate(levels) if count > 1), len(levels))
    splits = folder_splits({folder[shared:] for folder in folders})
    found = [splits[folder[shared:]][0] for folder in folders]
    if "train" not in found:
        return entries
    return [replace(x, split=split) for x, split in zip(entries, found, strict=True)]

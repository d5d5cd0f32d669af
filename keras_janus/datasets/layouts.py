"""A folder or a list as entries, each with its label and its split."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from keras_janus.datasets.entries import Entry, Split
from keras_janus.datasets.folder_layouts import (
    Doubt,
    Folder,
    folder_classes,
    folder_splits,
    mask_folders,
)
from keras_janus.datasets.list_files import list_entries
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


def from_list(source: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    """Without a column of splits, the folders in the photos' paths may name them."""
    entries = list_entries(source, file_column, label_column)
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


def from_folder(
    source: Path, videos: bool, file_column: str | None, label_column: str | None
) -> tuple[list[Entry], list[Doubt]]:
    """Folders' names give the splits and the classes, unless a known list among them does."""
    depth = len(source.parts)
    paths = {path: path.parts[depth:-1] for path in find_inputs(source, videos)}
    if masks := mask_folders(set(paths.values())):
        logger.warning(
            "Folders of masks or thumbnails, such as %s, are left out", "/".join(min(masks))
        )
        paths = {path: folder for path, folder in paths.items() if folder not in masks}
    splits = folder_splits(set(paths.values()))
    labels, doubts = folder_labels(splits, label_column)
    entries = []
    for path, folder in paths.items():
        name = "/".join((*folder, path.name))
        entries.append(Entry(path, name, labels[folder], None, splits[folder][0]))
    listed = _listed(source, splits, file_column, label_column)
    if not listed:
        return entries, doubts
    rows = [(entry, row) for entry in entries for row in listed.get(entry.path, [None])]
    # Where a list sorts the photos as their folders do, the folders' names stay the classes.
    pairs = {(entry.label, row.label) for entry, row in rows if row and row.label}
    ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
    by_list = None in ours or len(ours) == 1 or not len(ours) == len(theirs) == len(pairs)
    covered = {entry.split for entry, row in rows if row and row.label and by_list}
    entries = [
        replace(
            entry,
            label=(row.label if row else None) if entry.split in covered else entry.label,
            split=entry.split or (row.split if row else None),
        )
        for entry, row in rows
    ]
    return entries, [] if by_list else doubts


def folder_labels(
    splits: Mapping[Folder, tuple[Split | None, Folder]], label_column: str | None
) -> tuple[dict[Folder, str | None], list[Doubt]]:
    """The class that each folder's name gives, from what `folder_splits` found."""
    level = int(label_column) if label_column and label_column.isdecimal() else None
    used = {rest for split, rest in splits.values() if split != "other"}
    labels, doubts = ({}, []) if is_none(label_column) else folder_classes(sorted(used), level)
    return {folder: labels.get(rest) for folder, (_, rest) in splits.items()}, doubts


def known_lists(source: Path, folders: Collection[Folder]) -> Iterator[Path]:
    """Those in and above `folders`, the outermost first."""
    above = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    paths = (source.joinpath(*folder, name) for folder in sorted(above) for name in _LISTS)
    return filter(os.path.isfile, paths)


def _listed(
    source: Path, folders: Collection[Folder], file_column: str | None, label_column: str | None
) -> dict[Path, list[Entry]]:
    """What the known lists in and above `folders` say of each photo. The innermost one counts."""
    listed: dict[Path, list[Entry]] = {}
    for path in known_lists(source, folders):
        files, labels = _LISTS[path.name]
        try:
            rows = list_entries(path, file_column or files, label_column or labels)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
            continue
        found: dict[Path, list[Entry]] = {}
        for row in rows:
            found.setdefault(row.path, []).append(row)
        listed |= found
    return listed

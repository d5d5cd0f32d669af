"""Every photo of an archive, whatever its split or label, without holding a folder's in memory."""

import logging
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from keras_janus.bundle.manifest import Manifest
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.folder_layouts import Folder, folder_splits, mask_folders
from keras_janus.datasets.image_lists import class_indices
from keras_janus.datasets.labels import match_labels
from keras_janus.datasets.layouts import folder_labels, from_folder, known_lists
from keras_janus.datasets.list_files import list_entries
from keras_janus.datasets.tables import is_none
from keras_janus.media.folders import IMAGE_SUFFIXES, find_inputs, is_list
from keras_janus.media.images import looks_like_image

logger = logging.getLogger("keras_janus")

Columns = tuple[str | None, str | None]  # A list's of files and of labels, as the user names them.
_Classes = Mapping[str, int | None]  # In a list by label, and else by a photo's or folder's name.


class Photo(NamedTuple):
    path: str
    name: str
    truth: int | None


def origin_of(inputs: Sequence[Path]) -> Path | None:
    """The one folder or list, if that is all the inputs."""
    first = inputs[0]
    return first if len(inputs) == 1 and (first.is_dir() or is_list(first, alone=True)) else None


class Listing:
    """The inputs' photos as they are now, kept in the empty file `spool`, to be read many times.

    Those of one folder or list are named as `evaluate` names them, and others by their paths from
    the working folder.
    """

    def __init__(
        self, inputs: Sequence[Path], manifest: Manifest, columns: Columns, spool: IO[bytes]
    ) -> None:
        self._manifest, self._columns, self._spool = manifest, columns, spool
        self._alone, self._count = origin_of(inputs) is not None, 0
        self._classes: list[_Classes] = []
        for given in inputs:
            if given.is_dir():
                self._classes.append(self._add_folder(given))
            elif is_list(given, alone=self._alone):
                self._classes.append(self._add_list(given))
            else:
                self._add(given, given.name)
                self._classes.append({})
        if not self._count:
            raise ValueError(
                f"{inputs[0]} holds no {'videos' if manifest.takes_video else 'images'}"
            )

    def __iter__(self) -> Iterator[Photo]:
        self._spool.seek(0)
        for _ in range(self._count):
            path, name, place, keys = pickle.load(self._spool)
            classes = self._classes[place]
            truth = next((classes[key] for key in keys if key in classes), None)
            yield Photo(path, name if self._alone else os.path.relpath(path), truth)

    def _add(self, path: Path, name: str, *keys: str | None) -> None:
        self._spool.write(pickle.dumps((str(path), name, len(self._classes), keys)))
        self._count += 1

    def _add_list(self, source: Path) -> _Classes:
        entries, manifest = list_entries(source, *self._columns), self._manifest
        for entry in entries:
            self._add(entry.path, entry.name, entry.label)
        texts = list(dict.fromkeys(entry.label for entry in entries if entry.label))
        matches = match_labels(texts, manifest.labels or (), manifest.num_outputs)
        if strays := [text for text, found in matches.items() if len(found) != 1]:
            logger.warning(
                "%d of the %d labels in %s are not one class of the model's, and so give no "
                "`true_index`, such as %.80r",
                *(len(strays), len(matches), source, strays[0]),
            )
        return {text: found[0] for text, found in matches.items() if len(found) == 1}

    def _add_folder(self, source: Path) -> _Classes:
        takes_video, depth = self._manifest.takes_video, len(source.parts)
        folders, videos = set[Folder](), 0
        for path in find_inputs(source, takes_video or None):
            if takes_video or path.suffix.lower() in IMAGE_SUFFIXES or looks_like_image(path):
                folders.add(folder := path.parts[depth:-1])
                name = "/".join((*folder, path.name))
                self._add(path, name, name, "/".join(folder))
            else:
                videos += 1
        if videos:
            logger.warning(
                "Videos in %s get no row: %d. `classify --fps` reads them", source, videos
            )
        return {} if is_none(self._columns[1]) else self._folder_classes(source, folders)

    def _folder_classes(self, source: Path, folders: set[Folder]) -> _Classes:
        manifest, folders = self._manifest, folders - mask_folders(folders)
        if any(known_lists(source, folders)):
            entries = from_folder(source, manifest.takes_video, *self._columns)[0]
        else:
            labels = folder_labels(folder_splits(folders), self._columns[1])[0]
            entries = [Entry(source, "/".join(x), labels[x]) for x in sorted(folders)]
        classes = class_indices(entries, manifest.labels, manifest.num_outputs)
        return {entry.name: index for entry, index in zip(entries, classes, strict=True)}

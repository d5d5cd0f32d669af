"""A data set's photos as a bundle's model takes them: its class numbers, and its pixels."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.task import plain_name
from keras_janus.core.terminal import track
from keras_janus.datasets.data_set import FolderPhotos, read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.list_files import list_entries
from keras_janus.datasets.selection import Purpose, Selection, spread_evenly
from keras_janus.datasets.tables import is_missing, parse_number
from keras_janus.media.folders import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, find_inputs, is_list
from keras_janus.media.images import looks_like_image

logger = logging.getLogger("keras_janus")

Columns = tuple[str | None, str | None]  # A list's of files and of labels, as the user names them.

_WORDNET_ID = re.compile(r"n\d{8}\b")


@dataclass(frozen=True)
class Sample:
    name: str
    shot: DecodedImage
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


def load_samples(
    source: Path, manifest: Manifest, limit: int, columns: Columns = (None, None)
) -> list[Sample]:
    """`read_samples` of the photos to evaluate on."""
    chosen, classes = labelled_entries(source, manifest, *columns)
    return read_samples(chosen.photos, classes, manifest, limit)


def read_samples(
    entries: Sequence[Entry], classes: Sequence[int | None], manifest: Manifest, limit: int
) -> list[Sample]:
    """Up to `limit` of `entries`, spread evenly. One that cannot be read is skipped."""
    samples = []
    for index in track(spread_evenly(len(entries), limit), "Reading images"):
        path = entries[index].path
        try:
            samples.append(Sample(path.name, DecodedImage(path, manifest).shrunk(), classes[index]))
        except ValueError as error:
            logger.warning("Skipped. %s", error)
    if not samples:
        kind = "video" if manifest.takes_video else "image"
        raise ValueError(f"The folder or list has no readable {kind}")
    return samples


class Photo(NamedTuple):
    path: Path
    name: str
    truth: int | None


def origin_of(inputs: Sequence[Path]) -> Path | None:
    """The one folder or list, if that is all the inputs."""
    first = inputs[0]
    return first if len(inputs) == 1 and (first.is_dir() or is_list(first, alone=True)) else None


class Listing:
    """Every photo of the inputs, whatever its split or label, to be read many times.

    Those of one folder or list are named as `evaluate` names them, and others by their paths from
    the working folder.
    """

    def __init__(self, inputs: Sequence[Path], manifest: Manifest, columns: Columns) -> None:
        self._alone = origin_of(inputs) is not None
        self._inputs: list[tuple[Iterable[Entry], dict[str, int]]] = []
        for given in inputs:
            entries: Iterable[Entry] = [Entry(given, given.name)]
            if given.is_dir():
                entries = FolderPhotos(given, _archived(given, manifest.takes_video), *columns)
            elif is_list(given, alone=self._alone):
                entries = list_entries(given, *columns)
            self._inputs.append((entries, _true_classes(given, entries, manifest)))
        if not any(self):
            kind = "videos" if manifest.takes_video else "images"
            raise ValueError(f"{inputs[0]} holds no {kind}")

    def __iter__(self) -> Iterator[Photo]:
        for entries, classes in self._inputs:
            for x in entries:
                name = x.name if self._alone else os.path.relpath(x.path)
                yield Photo(x.path, name, classes.get(x.label or ""))


def _archived(folder: Path, takes_video: bool) -> Iterator[Path]:
    """The files that get a row, which those that cannot be read do too."""
    suffixes, videos = IMAGE_SUFFIXES | UNREADABLE_SUFFIXES, 0
    for path in find_inputs(folder, takes_video or None, unreadable=True):
        if takes_video or path.suffix.lower() in suffixes or looks_like_image(path):
            yield path
        else:
            videos += 1
    if videos:
        logger.warning("Videos in %s get no row: %d. `classify --fps` reads them", folder, videos)


def _true_classes(source: Path, entries: Iterable[Entry], manifest: Manifest) -> dict[str, int]:
    """No answer depends on these, so a label that is no class stops nothing."""
    classes, strays, matches = _matched(entries, manifest.labels, manifest.num_outputs)
    if source.is_dir() and len(strays) > len(classes):  # They are albums.
        classes, strays = {}, strays + list(classes)
    if strays:
        logger.warning(
            "%d of the %d labels in %s are not taken for classes of the model's, and so give no "
            "`true_index`, such as %.80r",
            *(len(strays), len(matches), source, strays[0]),
        )
    return classes


def class_indices(
    entries: Sequence[Entry], labels: Sequence[str] | None, num_outputs: int
) -> list[int | None]:
    """Each entry's class in a model with these labels, or None if it has none.

    Whether labels are names or numbers is decided for all entries together. A list's label that
    is not one class raises. Folders may be mere albums, so theirs give a warning.
    """
    classes, strays, matches = _matched(entries, labels, num_outputs)
    if strays and entries[0].line is not None:
        line = next(entry.line for entry in entries if entry.label == strays[0])
        raise ValueError(f"line {line}: {_explain(strays[0], matches, num_outputs)}")
    if strays:
        found = f"{len(strays)} of {len(matches)} subfolders are not the model's classes"
        names = ", ".join(map(repr, strays[:5])) + ", ..." * (len(strays) > 5)
        if 0 < len(classes) < len(strays):  # One album may well be called "pizza".
            raise ValueError(
                f"{found} ({names}), so {next(iter(classes))!r} may be a label or an album. Give "
                "`--label-column none` to ignore all names, or give only the classes' folders"
            )
        logger.warning("%s, so their images count as unlabelled: %s", found, names)
    if classes and entries[0].line is None:
        logger.info(
            "The names of %d subfolders are read as labels; `--label-column none` ignores them",
            len(classes),
        )
    return [None if entry.label is None else classes.get(entry.label) for entry in entries]


def _matched(
    entries: Iterable[Entry], names: Sequence[str] | None, count: int
) -> tuple[dict[str, int], list[str], dict[str, list[int]]]:
    """The labels that mean just one class, the other labels, and the classes that each may mean."""
    texts = list(dict.fromkeys(entry.label for entry in entries if entry.label is not None))
    matches = match_labels(texts, names or (), count)
    classes = {text: found[0] for text, found in matches.items() if len(found) == 1}
    return classes, [text for text in matches if text not in classes], matches


def match_labels(texts: Sequence[str], names: Sequence[str], count: int) -> dict[str, list[int]]:
    """The classes that each distinct text may mean. A text that says `no label` is left out."""
    numbers = {text: _whole_number(text) for text in texts}
    tables = _name_tables(names)
    by_name = {text: _named(text, tables) for text in texts}
    texts = [text for text in texts if by_name[text] or not is_missing(text)]
    if len(texts) == count and all(_WORDNET_ID.fullmatch(x) and not by_name[x] for x in texts):
        logger.warning("The labels are WordNet ids, and are read in sorted order, as ImageNet's")
        return {text: [index] for index, text in enumerate(sorted(texts))}
    whole = {text: number for text in texts if (number := numbers[text]) is not None}
    from_one = count > 2 and set(whole.values()) == set(range(1, count + 1))
    if from_one and not any(map(by_name.get, whole)):
        logger.warning("The labels run from 1 to %d, and are read as counted from 1", count)
        whole = {text: number - 1 for text, number in whole.items()}
    by_number = {text: [n] if 0 <= n < count else [] for text, n in whole.items()}
    # Where classes are named by numbers, all such labels are names or all are indices.
    unnamed = [text for text in whole if not by_name[text]]
    clashing = [text for text in whole if by_name[text] and by_name[text] != by_number[text]]
    if clashing and all(by_number.values()):
        kind = f"indices, since {unnamed[0]!r} is no name" if unnamed else "names"
        logger.warning("The classes are named by numbers. The labels are read as %s", kind)
        if unnamed:
            by_name |= by_number
    elif clashing:
        by_number = {}
    return {text: by_name[text] or by_number.get(text, []) for text in texts}


def class_order(own: Sequence[str] | None, wanted: Sequence[str] | None, count: int) -> list[int]:
    """For each of the `wanted` classes, its index among a network's `own`, by name if both have
    names. Classes that share a name keep their order.
    """
    if not own or not wanted or list(map(plain_name, own)) == list(map(plain_name, wanted)):
        return list(range(count))
    tables, order = _name_tables(wanted), dict[int, int]()
    for index, name in enumerate(own):
        spellings = name, *name.split(",")
        found = (x for text in spellings for x in _named(text, tables))
        free = [place for place in found if place not in order]
        if not free:
            raise ValueError(
                "The network must have the bundle's classes. `labels` gives it other names, and "
                f"`distill --student` trains it for these. Received: {name[:80]!r} as class {index}"
            )
        order[index if index in free else free[0]] = index
    return [order[place] for place in range(count)]


def _explain(text: str, matches: Mapping[str, list[int]], count: int) -> str:
    """Why `text` gives no single class."""
    if len(matches[text]) > 1:
        return f"{text!r} names more than one class: {matches[text][:10]}. Give its number instead"
    numbers = {_whole_number(other) for other in matches}
    hint = ""
    if _WORDNET_ID.match(text):
        hint = ". WordNet ids need a model whose names hold them, or a list with every class"
    elif _whole_number(text) == count and 0 not in numbers:
        hint = ". If the labels count from 1, take 1 from each"
    elif _whole_number(text) in range(count):
        hint = ". The classes are named by numbers, and the list mixes names with indices"
    return (
        f"a label must be one class's name, or its number from 0 to {count - 1}. "
        f"Received: {text[:80]!r}{hint}"
    )


def _name_tables(names: Sequence[str]) -> list[dict[str, list[int]]]:
    """Classes by exact name, by name however it is spelled, and by any one part of the name."""
    tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
    exact, loose, parts = tables
    for index, name in enumerate(names):
        exact[name].append(index)
        number = _whole_number(name)
        loose[plain_name(name) if number is None else str(number)].append(index)
        # ImageNet's names list synonyms, and may start with a WordNet id.
        for part in {_without_id(name), *map(plain_name, re.split(r",|(?<=^n\d{8})", name))}:
            parts[part].append(index)
    return tables


def _named(text: str, tables: list[dict[str, list[int]]]) -> list[int]:
    exact, loose, parts = tables
    if (number := _whole_number(text)) is not None:
        return exact.get(text) or loose.get(str(number), [])
    spellings = [plain_name(text), *_WORDNET_ID.findall(plain_name(text)), _without_id(text)]
    found = (table.get(spelling) for spelling in spellings if spelling for table in (loose, parts))
    return exact.get(text) or next(filter(None, found), [])


def _without_id(name: str) -> str:
    return re.sub(r"^n\d{8} ", "", plain_name(name))


def _whole_number(text: str) -> int | None:
    """A spreadsheet may have saved 5 as 5.0, or as 5,0."""
    number = parse_number(text, "," if re.fullmatch(r"\d+,00?", text) else ".")
    return int(number) if number is not None and number.is_integer() else None

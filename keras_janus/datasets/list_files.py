"""The entries of a list, which is a table or a JSON file, and finding the files that it names."""

import functools
import json
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from keras_janus.datasets.entries import Entry
from keras_janus.datasets.list_columns import is_file_name, read_columns, read_table
from keras_janus.datasets.tables import Row, Table, read_text, vocabulary

logger = logging.getLogger("keras_janus")

ARCHIVES = vocabulary(".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar .parquet .arrow .tfrecord")
# What R, pandas and spreadsheets write for a missing value. "None" and "-" may be classes.
_NO_LABEL = re.compile(r"|NA|N/A|n/a|#N/A|NaN|nan|<NA>|NULL")
_WITH_DELIMITER = re.compile(r"^(?!#)[^,;|\n]*[,;|].*", re.MULTILINE)

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NOTE = re.compile(r"^ *(#|//|```).*", re.MULTILINE)
_SPACE = re.compile(r"\s*")
_NOT_A_LIST = "it is JSON, but not one object for each photo. Save it as CSV"

_PROBES = 20
_MAX_SUBFOLDERS = 50
_MOST_DROPPED = 12
_FROM_A_ROOT = re.compile(r"[/\\]|[A-Za-z]:[/\\]|\w+://")

# Unlike the methods of `Path`, these do not raise for a name that is too long.
_is_file, _is_folder = os.path.isfile, os.path.isdir


def list_entries(path: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    try:
        return _entries(path, file_column, label_column)
    except ValueError as error:
        raise ValueError(f"Cannot read the list {path}: {error}") from error


def _entries(path: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    if path.suffix.lower() in ARCHIVES and _is_file(path):
        raise ValueError("it is an archive. Unpack it, and give the folder of photos")
    text = _paths_quoted(read_text(path), path.parent)
    if _JSON_START.match(_NOTE.sub("", text[:10_000])):
        table = _json_table(_NOTE.sub("", text))
        if file_column is None and not any(
            is_file_name(x) for row in table.rows for x in row.cells
        ):
            raise ValueError(_NOT_A_LIST)
    else:
        table = read_table(text, (file_column, label_column))
    names, all_labels, splits = read_columns(table, file_column, label_column)
    files = list(map(_Locator(path, list(filter(None, names))).locate, names))
    if not any(map(_is_file, files)):
        raise ValueError(
            f"no row names an image file that exists, such as {names[0][:200]!r}. "
            "Paths are relative to the list"
        )
    entries = []
    rows = zip(table.rows, names, files, all_labels, splits, strict=True)
    for row, name, file, labels, split in rows:
        if not is_file_name(name) and not _is_file(file):
            logger.warning("%s, line %d is skipped: there is no file %.200r", path, row.line, name)
            continue
        known = [None if _NO_LABEL.fullmatch(label) else label for label in labels or [""]]
        entries += [Entry(file, name, label, row.line, split) for label in known]
    return entries


def _paths_quoted(text: str, folder: Path) -> str:
    """`find` and `dir` write a path a line, and do not quote one that holds a comma."""
    split = filter(is_file_name, map(str.strip, _WITH_DELIMITER.findall(text)))
    if not any(_is_file(folder / line) for line in split):
        return text
    return _WITH_DELIMITER.sub(lambda line: '"{}"'.format(line[0].replace('"', '""')), text)


def _json_table(text: str) -> Table:
    """A row for each object: one a line, in an array, or under `files`."""
    records = _json_values(text)
    if len(records) == 1:
        whole = records[0]
        inner = whole.get("files") if isinstance(whole, dict) else whole
        records = inner if isinstance(inner, list) else records
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(_NOT_A_LIST)
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(n, [_json_cell(x.get(key)) for key in keys]) for n, x in enumerate(records, 1)]
    return Table([Row(0, keys)], rows)


def _json_values(text: str) -> list[Any]:
    values, decoder, end = [], json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is JSON, but damaged: {error}") from None
        values.append(value)
    return values


def _json_cell(value: Any) -> str:
    if isinstance(value, dict):  # Edge Impulse's label, or Label Studio's several.
        value = value.get("label", value.get("choices"))
    items = value if isinstance(value, list) else [value]
    return ";".join(str(item).strip() for item in items if isinstance(item, str | int | float))


class _Locator:
    """Finds names as other systems write them: with backslashes, in any case, or with no suffix.

    Paths from another machine's root, and URLs, are found by their ends. Nothing is fetched.
    """

    def __init__(self, list_path: Path, names: Sequence[str]) -> None:
        self._spellings = functools.cache(_spellings)
        probes = names[:: max(len(names) // _PROBES, 1)]
        self._base, self._dropped = list_path.parent, 0
        for dropped in range(_MOST_DROPPED if any(map(_FROM_A_ROOT.match, probes)) else 1):
            # Cut too short, cat/1.jpg and dog/1.jpg would be one photo.
            if len({_end(name, dropped) for name in names}) < len(set(names)):
                break
            if base := self._find_base(list_path, [_end(name, dropped) for name in probes]):
                self._base, self._dropped = base, dropped
                break

    def locate(self, name: str) -> Path:
        """The file, or where it would be if it is missing."""
        end = _end(name, self._dropped)
        return self._find(self._base, end) or self._base / end

    def _find_base(self, list_path: Path, names: Sequence[str]) -> Path | None:
        """The list's folder or, if the files are not there, the one near it that has them."""
        home = list_path.parent

        def count(base: Path) -> int:
            return sum(bool(self._find(base, name)) for name in names)

        if count(home):
            return home
        children = _subfolders(home)
        near = [*children, *(x for child in children for x in _subfolders(child)), Path.cwd()]
        counts = {base: count(base) for base in {base.resolve(): base for base in near}.values()}
        best = [base for base, found in counts.items() if found == max(counts.values()) > 0]
        # train.csv goes with train/ or train_images/, though test/ may hold the same names.
        stem = _folded(list_path.stem).split("_")[0]
        best = [base for base in best if _folded(base.name).startswith(stem)] or best
        if len(best) > 1:
            raise ValueError(
                f"its files are not beside it, and both {best[0]} and {best[1]} hold such names. "
                "Move the list into the right folder"
            )
        if best:
            logger.info("The files of %s are in %s", list_path, best[0])
        return best[0] if best else None

    def _find(self, base: Path, name: str) -> Path | None:
        if _is_file(base / name):
            return base / name
        return self._find_loosely(base, name) or self._find_loosely(base, unquote(name))

    def _find_loosely(self, path: Path, name: str) -> Path | None:
        parts = Path(name.replace("\\", "/")).parts
        for depth, part in enumerate(parts, 1):
            fits = _is_file if depth == len(parts) else _is_folder
            spellings = [part] if fits(path / part) else self._spellings(path)[_folded(part)]
            matches = [spelling for spelling in spellings if fits(path / spelling)]
            if len(matches) > 1:
                raise ValueError(
                    f"{name!r} may be {matches[0]!r} or {matches[1]!r}. Give its full name"
                )
            if not matches:
                return None
            path /= matches[0]
        return path if parts else None


def _spellings(folder: Path) -> defaultdict[str, list[str]]:
    """The names in `folder`, by how a list may write them."""
    found = defaultdict(list)
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            found[_folded(path.name)].append(path.name)
            if is_file_name(path.name):
                found[_folded(path.stem)].append(path.name)
    return found


def _end(name: str, dropped: int) -> str:
    """A path from a root without its first parts. Label Studio puts its own after `?d=`."""
    if not dropped or not _FROM_A_ROOT.match(name):
        return name
    parts = re.split(r"(?:[/\\]|\?d=)+", name)
    return "/".join(parts[min(dropped, len(parts) - 1) :])


def _subfolders(folder: Path) -> list[Path]:
    names = next(os.walk(folder), ("", [], []))[1]
    return [folder / name for name in sorted(names) if not name.startswith(".")][:_MAX_SUBFOLDERS]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

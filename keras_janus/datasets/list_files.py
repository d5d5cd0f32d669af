"""The entries of a list: a table or a JSON file that names photos."""

import logging
import re
from pathlib import Path

from keras_janus.datasets.entries import Entry
from keras_janus.datasets.list_columns import is_file_name, read_list
from keras_janus.datasets.list_paths import Locator, is_file
from keras_janus.datasets.tables import read_text, vocabulary

logger = logging.getLogger("keras_janus")

ARCHIVES = vocabulary(".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar .parquet .arrow .tfrecord")
# What R, pandas and spreadsheets write for a missing value. "None" and "-" may be classes.
_NO_LABEL = re.compile(r"|NA|N/A|n/a|#N/A|NaN|nan|<NA>|NULL")
_WITH_DELIMITER = re.compile(r"^(?!#)[^,;|\n]*[,;|].*", re.MULTILINE)


def list_entries(path: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    try:
        return _entries(path, file_column, label_column)
    except ValueError as error:
        raise ValueError(f"Cannot read the list {path}: {error}") from error


def _entries(path: Path, file_column: str | None, label_column: str | None) -> list[Entry]:
    if path.suffix.lower() in ARCHIVES and is_file(path):
        raise ValueError("it is an archive. Unpack it, and give the folder of photos")
    rows = read_list(_paths_quoted(read_text(path), path.parent), file_column, label_column)
    locator = Locator(path, [row.name for row in rows if row.name])
    files = [locator.locate(row.name) for row in rows]
    if not any(map(is_file, files)):
        raise ValueError(
            f"no row names an image file that exists, such as {rows[0].name[:200]!r}. "
            "Paths are relative to the list"
        )
    entries = []
    for (line, name, label, split), file in zip(rows, files, strict=True):
        if is_file_name(name) or is_file(file):
            known = None if _NO_LABEL.fullmatch(label) else label
            entries.append(Entry(file, name, known, line, split))
        else:
            logger.warning("%s, line %d is skipped: there is no file %r", path, line, name[:200])
    return entries


def _paths_quoted(text: str, folder: Path) -> str:
    """`find` and `dir` write a path a line, and do not quote one that holds a comma."""
    split = filter(is_file_name, map(str.strip, _WITH_DELIMITER.findall(text)))
    if not any(is_file(folder / line) for line in split):
        return text
    return _WITH_DELIMITER.sub(lambda line: '"{}"'.format(line[0].replace('"', '""')), text)

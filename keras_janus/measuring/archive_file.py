"""An archive's CSV file, which grows by whole rows and may have been cut off at any byte."""

import csv
import hashlib
import logging
import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from keras_janus.core.terminal import printable
from keras_janus.edge.result import Result
from keras_janus.measuring import predictions
from keras_janus.measuring.predictions import as_text, cells, csv_row

logger = logging.getLogger("keras_janus")

COLUMNS = (*predictions.COLUMNS, "unknown", "region", "error", "model", "settings")
# A spreadsheet drops these needless quotes, which tells a file whose cells it may have changed.
_HEADINGS = ",".join(f'"{column}"' for column in COLUMNS).encode() + b"\r\n"
_MAX_SHOWN = 1000  # Of an error, or of an unfinished row.
_ANOTHER = "Give --predictions another file"


class ArchiveFile:
    """All its rows are of one `model` and `settings`. `rows` and `errors` count them."""

    def __init__(self, path: Path, file: BinaryIO, model: str, settings: str) -> None:
        self._path, self._file = path, file
        self._model, self._settings = model, as_text(printable(settings))
        self.rows = self.errors = self._size = 0
        keys = array("Q")
        with open(file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for row in self._read(reader):
                keys.append(_key(row["file"], row["region"]))
                self.rows, self.errors = self.rows + 1, self.errors + bool(row["error"])
        self._keys = np.frombuffer(keys, np.uint64)
        self._keys.sort()

    def checklist(self) -> Callable[[str, str], bool]:
        """Says whether a name and a region had a row at the opening. Each row counts once."""
        keys, ticked = self._keys, np.zeros(len(self._keys), np.uint32)

        def tick(name: str, region: str) -> bool:
            key = np.uint64(_key(as_text(name), as_text(region)))
            first = int(keys.searchsorted(key))
            if first == len(keys) or (at := first + int(ticked[first])) == len(keys):
                return False
            ticked[first] += (found := bool(keys[at] == key))
            return found

        return tick if len(keys) else lambda _name, _region: False

    def mend(self) -> None:
        """Removes an unfinished row. Nothing is changed before this."""
        self._file.seek(self._size)
        if torn := self._file.read(_MAX_SHOWN).decode(errors="backslashreplace"):
            logger.info("Removing an unfinished row from %s: %s", self._path, torn)
            self._file.truncate(self._size)
        if not self._size:
            self._append(_HEADINGS)

    def add(self, name: str, truth: int | None, region: str, answer: Result | Exception) -> None:
        if isinstance(answer, Exception):
            error, unknown = as_text(printable(answer)[:_MAX_SHOWN]), None
            row = cells(name, None, truth)
        else:
            plan, (best,) = answer.fallback or answer.plan, answer.top(1)
            found = answer.index, str(best["label"]), float(best["probability"])
            error, unknown = "", answer.unknown
            row = cells(name, plan.cost, truth, *found, plan.variant)
        self._append(csv_row([*row, unknown, as_text(region), error, self._model, self._settings]))
        self.rows, self.errors = self.rows + 1, self.errors + bool(error)

    def _append(self, data: bytes) -> None:
        try:
            ours, named = os.fstat(self._file.fileno()), self._path.stat()
            if not os.path.samestat(ours, named) or ours.st_size != self._size:
                raise ValueError(f"Another program has changed {self._path} during the run")
            self._size += len(data)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OSError(
                f"Cannot write {self._path}: {error.strerror}. The same command goes on from there"
            ) from error

    def _read(self, reader: BinaryIO) -> Iterator[dict[str, str]]:
        """The whole rows, which are the first `_size` bytes."""
        start = reader.read(len(_HEADINGS))
        if not _HEADINGS.startswith(start):
            raise ValueError(
                f"{self._path} was not written by `classify`, or another program has saved it "
                f"since, so it is left as it is. {_ANOTHER}"
            )
        self._size, record = len(start) * (start == _HEADINGS), b""
        for number, line in enumerate(reader, 2):
            record += line
            if record.count(b'"') % 2:
                # A name may hold a line break, but a stray quote must not swallow rows.
                if line.endswith(b"\r\n") and line.count(b",") >= len(COLUMNS) - 1:
                    raise self._changed(number)
            elif line.endswith(b"\n"):
                yield self._checked(record, number)
                self._size, record = self._size + len(record), b""

    def _checked(self, record: bytes, number: int) -> dict[str, str]:
        try:
            row = dict(zip(COLUMNS, next(csv.reader([record.decode()])), strict=True))
        except (ValueError, csv.Error):
            raise self._changed(number) from None
        if csv_row(row.values()) != record:
            raise self._changed(number)
        if row["model"] != self._model:
            raise ValueError(
                f"{self._path} has another model's answers: those of {row['model']:.40}, and the "
                f"bundle's is {self._model}. `teach`, `calibrate`, `add` and `update` all change "
                f"the model. {_ANOTHER}"
            )
        if row["settings"] != self._settings:
            raise ValueError(
                f"{self._path} was begun with {row['settings']!r:.500}. {_ANOTHER}, or the same "
                f"input and settings. Received: {self._settings!r:.500}"
            )
        return row

    def _changed(self, number: int) -> ValueError:
        return ValueError(
            f"Line {number} of {self._path} is not as `classify` wrote it, so the file is left as "
            f"it is. Remove that row, or {_ANOTHER.lower()}"
        )


@contextmanager
def open_archive_file(path: Path, model: str, settings: str) -> Iterator[ArchiveFile]:
    """Locks and reads `path`, or makes it. Raises unless this run can go on from it."""
    if path.exists() and not path.is_file():
        raise ValueError(
            "--predictions must name a regular file, which a stopped run can go on from. "
            f"`--json` prints answers for a pipe. Received: {path}"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not os.path.lexists(path)
    with path.open("a+b", buffering=0) as file:
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise ValueError(f"Another `classify` is writing {path}")
        try:
            yield ArchiveFile(path, file, model, settings)
            os.fsync(file.fileno())
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def _key(name: str, region: str) -> int:
    """Eight bytes, so that a million rows fit in little memory, and hardly ever share one."""
    return int.from_bytes(hashlib.blake2b(f"{name}\0{region}".encode(), digest_size=8).digest())

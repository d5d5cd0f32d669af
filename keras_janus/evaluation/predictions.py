"""Answers as the rows of a CSV file, and labelling an archive into one.

An archive's file grows by whole rows and may have been cut off at any byte. A run goes on from
wherever an earlier one stopped.
"""

import csv
import hashlib
import io
import logging
import os
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from keras_janus.core.files import check_output_file
from keras_janus.core.heap import trim_heap
from keras_janus.core.progress import track
from keras_janus.core.terminal import printable
from keras_janus.datasets.data_set import known_lists
from keras_janus.datasets.samples import Columns, Listing, Photo, origin_of
from keras_janus.edge.batch import Batch, FileClassifier
from keras_janus.edge.options import Rules
from keras_janus.edge.result import Result
from keras_janus.media.images import ImageError
from keras_janus.media.preprocessing import Region
from keras_janus.media.video import is_video
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE

logger = logging.getLogger("keras_janus")

COLUMNS = ("file", "cost", "true_index", "index", "label", "probability", "variant")
_ARCHIVE_COLUMNS = (*COLUMNS, "unknown", "region", "error", "model", "settings")
# A spreadsheet drops these needless quotes, which tells a file whose cells it may have changed.
_HEADINGS = ",".join(f'"{column}"' for column in _ARCHIVE_COLUMNS).encode() + b"\r\n"
# A spreadsheet may begin a cell after any of these marks, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])|^(?=[\t\r])""")
_MAX_SHOWN = 1000  # Of an error, or of an unfinished row.
_ANOTHER = "Give --predictions another file"
_LISTING_IN_MEMORY = 2**20  # Bytes.

_Task = tuple[Photo, list[str]]  # With the regions that lack a row.


def csv_row(cells: Iterable[object]) -> bytes:
    """One line, in which no cell is a formula."""
    text = io.StringIO()
    csv.writer(text).writerow(as_text(x) if isinstance(x, str) else x for x in cells)
    return text.getvalue().encode()


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run, and escapes for what is not UTF-8."""
    return _FORMULA.sub("'", cell).encode(errors="backslashreplace").decode()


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
        row: dict[str, object] = {"file": name, "true_index": truth, "region": region}
        row |= {"model": self._model, "settings": self._settings}
        if isinstance(answer, Exception):
            row["error"] = printable(answer)[:_MAX_SHOWN]
        else:
            plan, (best,) = answer.fallback or answer.plan, answer.top(1)
            row |= {"cost": plan.cost, "variant": plan.variant, "unknown": answer.unknown}
            row |= {"index": answer.index, "label": str(best["label"])}
            row["probability"] = f"{best['probability']:.6g}"
        self._append(csv_row(map(row.get, _ARCHIVE_COLUMNS)))
        self.rows, self.errors = self.rows + 1, self.errors + ("error" in row)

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
                if line.endswith(b"\r\n") and line.count(b",") >= len(_ARCHIVE_COLUMNS) - 1:
                    raise self._changed(number)
            elif line.endswith(b"\n"):
                yield self._checked(record, number)
                self._size, record = self._size + len(record), b""

    def _checked(self, record: bytes, number: int) -> dict[str, str]:
        try:
            row = dict(zip(_ARCHIVE_COLUMNS, next(csv.reader([record.decode()])), strict=True))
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


def label_archive(
    batch: Batch,
    inputs: Sequence[Path],
    path: Path,
    regions: Mapping[str, Region],
    columns: Columns,
    clips: int,
) -> int:
    """Adds the rows that `path` lacks, and returns how many of all its rows are errors."""
    model = batch.model
    if not model.heads.manifest.task.has_classes:
        raise ValueError(
            f"{model.bundle.folder} holds an embedding model, which gives no labels for "
            "--predictions. `teach` gives it classes, and `classify --json` prints its vectors."
        )
    check_output_file("--predictions", path, [*inputs, *model.bundle.paths])
    files = FileClassifier(batch.answer, model.manifest, regions, clips)
    # Another folder may hold other photos of the same names.
    origin = os.path.relpath((origin_of(inputs) or Path.cwd()).resolve(), path.resolve().parent)
    settings = " ".join([f"input={origin}", *_settings(batch, files)])

    work = partial(_classify, files, model.manifest.takes_video)
    with (
        open_archive_file(path, model.heads.model_id, settings) as file,
        tempfile.SpooledTemporaryFile(_LISTING_IN_MEMORY) as spool,
    ):
        inside = any(path.resolve().is_relative_to(given.resolve()) for given in inputs)
        if inside and path in known_lists(path.parent, [()]):
            raise ValueError(
                f"Among photos, {path.name} is read as their true labels, so --predictions must "
                f"have another name. Received: {path}"
            )
        listing = Listing(inputs, model.heads.manifest, columns, spool)
        names = list(regions or [""])
        trim_heap()
        count, earlier = sum(1 for _ in _tasks(listing, names, file)), file.rows
        file.mend()
        if earlier:
            logger.info("%s has %d rows, and files left to classify: %d", path, earlier, count)
        try:
            with closing(batch.map(work, _tasks(listing, names, file))) as answers:
                for _ in track(range(count), "Classifying") if count else ():
                    (photo, wanted), found = next(answers)
                    for region in wanted:
                        file.add(photo.name, photo.truth, region, found[region])
        except KeyboardInterrupt:
            logger.info("Stopped. The same command goes on from the end of %s", path)
            raise
    if count:
        logger.info("Wrote %d rows to %s", file.rows - earlier, path)
    if file.errors:
        logger.error("Rows of %s that have an `error`: %d of %d", path, file.errors, file.rows)
    return file.errors


def _classify(
    files: FileClassifier, takes_video: bool, task: _Task
) -> tuple[_Task, Mapping[str, Result | ImageError]]:
    photo, regions = task
    try:
        return task, {result.region or "": result for result in files.results(photo.path)}
    except ImageError as error:
        cause, path = str(error), Path(photo.path)
        if not takes_video and is_video(path):
            cause = f"{path} is a video, which `classify` reads without --predictions"
        return task, dict.fromkeys(regions, ImageError(cause))


def _tasks(listing: Listing, regions: list[str], file: ArchiveFile) -> Iterator[_Task]:
    has_row = file.checklist()
    for photo in listing:
        if wanted := [region for region in regions if not has_row(photo.name, region)]:
            yield photo, wanted


def _settings(batch: Batch, files: FileClassifier) -> Iterator[str]:
    """Those that change answers, and are not at their defaults."""
    model = batch.model
    usual = vars(Rules()) | {"known_share": DEFAULT_KNOWN_SHARE, "server": False}
    given = vars(model.rules) | {
        "known_share": model.known_share,
        "deadline_ms": batch.deadline_ms,
        "server": batch.has_link,
        "clips": files.clips if model.manifest.takes_video else None,
    }
    yield from (f"{name}={value}" for name, value in given.items() if value != usual.get(name))
    yield from (f"region={k}={','.join(map(str, sides))}" for k, sides in files.regions.items())

"""Answers as the rows of a CSV file, and labelling an archive into one.

An archive's file grows by whole rows and may have been cut off at any byte. A run goes on from
wherever an earlier one stopped.
"""

import csv
import io
import logging
import os
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.files import check_output_file, output_file
from keras_janus.core.photo_record import photo_id
from keras_janus.core.terminal import printable, track
from keras_janus.core.threads import trim_heap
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
_ARCHIVE_COLUMNS = (*COLUMNS, "unknown", "region", "error", "model", "settings", "fingerprint")
# A file of version 1 lacks the last column, and goes on without it.
_LAYOUTS: list[Sequence[str]] = [_ARCHIVE_COLUMNS, _ARCHIVE_COLUMNS[:-1]]
# A spreadsheet may begin a cell after any of these marks, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])|^(?=[\t\r])""")
_MAX_SHOWN = 1000  # Of an error, or of an unfinished row.
_ANOTHER = "Give --predictions another file"
_METADATA_BYTES = 2**16

_Task = tuple[Photo, list[str]]  # With the regions that lack a row.


def csv_row(cells: Iterable[object]) -> bytes:
    """One line, in which no cell is a formula."""
    text = io.StringIO()
    csv.writer(text).writerow(as_text(x) if isinstance(x, str) else x for x in cells)
    return text.getvalue().encode()


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run, and escapes for what is not UTF-8."""
    return _FORMULA.sub("'", cell).encode(errors="backslashreplace").decode()


def fingerprint(path: Path) -> str:
    """It follows the content, and so survives a copy. Of a JPEG only the two ends are read."""
    if not os.path.isfile(path):  # noqa: PTH113  # A look into a pipe would use it up.
        return ""
    metadata = b""  # It may turn the picture, and is no part of a `photo_id`.
    with suppress(OSError), path.open("rb") as file:
        metadata = file.read(_METADATA_BYTES)
    return f"{photo_id(path) ^ zlib.crc32(metadata):012x}"


class ArchiveFile:
    """All its rows are of one `model` and `settings`. `rows` and `errors` count them.

    What it opens, `resources` closes.
    """

    def __init__(self, path: Path, model: str, settings: str, resources: ExitStack) -> None:
        self._path, self._resources = path, resources
        self._model, self._settings = model, as_text(printable(settings))
        self._columns, self._file = _LAYOUTS[0], self._locked()
        self._written_ns = path.stat().st_mtime_ns
        self.rows = self.errors = self._size = 0
        self._outdated: set[int] = set()  # Each row's last line.
        # On disk, since an archive's names may not fit in memory.
        self._index = resources.enter_context(closing(sqlite3.connect("")))
        self._index.execute("CREATE TABLE rows (file, region, line, fingerprint, has_error)")
        for line, _, row in self._read():
            cells = row["file"], row["region"], line, row.get("fingerprint"), bool(row["error"])
            self._index.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", cells)
            self.rows, self.errors = self.rows + 1, self.errors + bool(row["error"])
        self._index.execute("CREATE INDEX names ON rows (file, region)")

    def lacks(self, photo: Photo, region: str, manifest: Manifest) -> bool:
        """Whether it needs a new row. Each row that the file had at the opening counts once."""
        query = "SELECT rowid, line, fingerprint, has_error FROM rows WHERE file=? AND region=?"
        key = as_text(photo.name), as_text(region)
        if not (found := self.rows and self._index.execute(query, key).fetchone()):
            return True
        rowid, line, mark, has_error = found
        self._index.execute("DELETE FROM rows WHERE rowid=?", [rowid])
        # The photo was replaced, or can be read now. One that is gone keeps its row.
        with suppress(OSError, ValueError, ImportError):
            newer = photo.path.stat().st_mtime_ns > self._written_ns  # All that version 1 can tell.
            replaced = newer if mark is None else mark != fingerprint(photo.path)
            readable = os.access(photo.path, os.R_OK)
            if readable and (replaced or (has_error and DecodedImage(photo.path, manifest))):
                self._outdated.add(line)
        return line in self._outdated

    def mend(self) -> None:
        """Removes an unfinished row, and the outdated ones. Nothing changes before this."""
        self._file.seek(self._size)
        if torn := self._file.read(_MAX_SHOWN).decode(errors="backslashreplace"):
            logger.info("Removing an unfinished row from %s: %s", self._path, torn)
            self._file.truncate(self._size)
        if not self._size:
            self._append(_headings(self._columns))
        if not self._outdated:
            return
        logger.info("Rows of replaced or repaired photos are made again: %d", len(self._outdated))
        with output_file(self._path) as scratch, scratch.open("wb") as new:
            new.write(_headings(self._columns))
            for line, record, row in self._read():
                if line in self._outdated:
                    self.rows, self.errors = self.rows - 1, self.errors - bool(row["error"])
                else:
                    new.write(record)
            self._size = new.tell()
        if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            self._file = self._locked()

    def add(self, photo: Photo, region: str, answer: Result | Exception, mark: str) -> None:
        """`mark` is the photo's `fingerprint`."""
        row: dict[str, object] = {"file": photo.name, "true_index": photo.truth, "region": region}
        row |= {"model": self._model, "settings": self._settings, "fingerprint": mark}
        if isinstance(answer, Exception):
            row["error"] = printable(answer)[:_MAX_SHOWN]
        else:
            plan, (best,) = answer.fallback or answer.plan, answer.top(1)
            row |= {"cost": plan.cost, "variant": plan.variant, "unknown": answer.unknown}
            row |= {"index": answer.index, "label": str(best["label"])}
            row["probability"] = f"{best['probability']:.6g}"
        self._append(csv_row(map(row.get, self._columns)))
        self.rows, self.errors = self.rows + 1, self.errors + ("error" in row)

    def _locked(self) -> BinaryIO:
        file = self._resources.enter_context(self._path.open("a+b", buffering=0))
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise ValueError(f"Another `classify` is writing {self._path}")
        self._resources.callback(os.fsync, file.fileno())
        return file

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

    def _read(self) -> Iterator[tuple[int, bytes, dict[str, str]]]:
        """Each whole row's last line, bytes and cells. Those rows are the first `_size` bytes."""
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            start = reader.readline(_MAX_SHOWN)
            if not (layouts := [x for x in _LAYOUTS if _headings(x).startswith(start)]):
                raise ValueError(
                    f"{self._path} was not written by `classify`, or another program has saved it "
                    f"since, so it is left as it is. {_ANOTHER}"
                )
            if not start.endswith(b"\n"):
                return
            self._columns, self._size, record = layouts[0], len(start), b""
            for number, line in enumerate(reader, 2):
                record += line
                if record.count(b'"') % 2:
                    # A name may hold a line break, but a stray quote must not swallow rows.
                    if line.endswith(b"\r\n") and line.count(b",") >= len(self._columns) - 1:
                        raise self._changed(number)
                elif line.endswith(b"\n"):
                    yield number, record, self._checked(record, number)
                    self._size, record = self._size + len(record), b""

    def _checked(self, record: bytes, number: int) -> dict[str, str]:
        try:
            row = dict(zip(self._columns, next(csv.reader([record.decode()])), strict=True))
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
    with ExitStack() as resources:
        is_new = not os.path.lexists(path)
        file = ArchiveFile(path, model, settings, resources)
        try:
            yield file
        finally:
            if is_new and path.exists() and not path.stat().st_size:
                path.unlink()


def _headings(columns: Sequence[str]) -> bytes:
    """A spreadsheet drops these needless quotes, which tells a file that it may have changed."""
    return ",".join(f'"{column}"' for column in columns).encode() + b"\r\n"


def label_archive(
    batch: Batch,
    inputs: Sequence[Path],
    path: Path,
    regions: Mapping[str, Region],
    columns: Columns,
    clips: int,
) -> int:
    """Makes the rows that `path` lacks or that are outdated, and counts all that are errors."""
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
    with open_archive_file(path, model.heads.model_id, settings) as file:
        inside = any(path.resolve().is_relative_to(given.resolve()) for given in inputs)
        if inside and path in known_lists(path.parent, [()]):
            raise ValueError(
                f"Among photos, {path.name} is read as their true labels, so --predictions must "
                f"have another name. Received: {path}"
            )
        listing, names = Listing(inputs, model.heads.manifest, columns), list(regions or [""])
        trim_heap()
        lacking = bytes(file.lacks(x, region, model.manifest) for x in listing for region in names)
        count = sum(1 for _ in _tasks(listing, names, lacking))
        file.mend()
        earlier = file.rows
        if earlier:
            logger.info("%s has %d rows, and files left to classify: %d", path, earlier, count)
        try:
            with closing(batch.map(work, _tasks(listing, names, lacking))) as answers:
                for _ in track(range(count), "Classifying"):
                    (photo, wanted), mark, found = next(answers)
                    for region in wanted:
                        file.add(photo, region, found[region], mark)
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
) -> tuple[_Task, str, Mapping[str, Result | ImageError]]:
    photo, regions = task
    mark = fingerprint(photo.path)  # First, so that the next run sees a change meanwhile.
    try:
        return task, mark, {x.region or "": x for x in files.results(photo.path)}
    except ImageError as error:
        cause = str(error)
        if not takes_video and is_video(photo.path):
            cause = f"{photo.path} is a video, which `classify` reads without --predictions"
        return task, mark, dict.fromkeys(regions, ImageError(cause))


def _tasks(listing: Listing, regions: list[str], lacking: bytes) -> Iterator[_Task]:
    """`lacking` says for each photo and region, in turn, whether it needs a row."""
    flags = iter(lacking)
    for photo in listing:
        if wanted := [region for region in regions if next(flags)]:
            yield photo, wanted


def _settings(batch: Batch, files: FileClassifier) -> Iterator[str]:
    """Those that change answers, and are not at their defaults."""
    model = batch.model
    usual = vars(Rules()) | {"known_share": DEFAULT_KNOWN_SHARE, "server": False}
    given = vars(model.asked) | {
        "known_share": model.known_share,
        "deadline_ms": batch.deadline_ms,
        "server": batch.has_link,
        "clips": files.clips if model.manifest.takes_video else None,
    }
    yield from (f"{name}={value}" for name, value in given.items() if value != usual.get(name))
    yield from (f"region={k}={','.join(map(str, sides))}" for k, sides in files.regions.items())

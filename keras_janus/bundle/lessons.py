"""Lessons: those that a model was published with, and a folder's own, which lie over them.

Published lessons are labels and features in the model's files. A folder's own are in a database
beside the model, with their pictures, and only `teach` and `forget` change them.
"""

import errno
import hashlib
import sqlite3
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec

from keras_janus.bundle.manifest import BundleError, StoredFile
from keras_janus.core.files import publish, staged
from keras_janus.core.task import plain_name

DATABASE = "lessons.sqlite"
# What can be computed again, and in it the list of the files that carry the lessons to a device.
CACHE, INDEX = "lessons-cache", "published.json"
MAX_LABELS, MAX_LESSONS = 2000, 20_000
_WAIT_SECONDS = 120
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE state (json BLOB NOT NULL);
CREATE TABLE blobs (id TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO state VALUES (CAST('{}' AS BLOB));
"""


class Lesson(msgspec.Struct, frozen=True, omit_defaults=True):
    """`picture` is the `picture_id` of its stored JPEG, and `photo` the `photo_id` of its file.

    The picture of a `region` is `stretched` to the network's input. A `correction` was given
    to a class of many photos which did not expect it, and says little of what is usual.
    """

    picture: str
    label: str
    stretched: bool = False
    photo: int | None = None
    region: tuple[float, float, float, float] | None = None
    correction: bool = False

    @property
    def identities(self) -> tuple[str | int, ...]:
        """Lessons that share one of these are of one photo. A file may have several regions."""
        if self.photo is None or self.stretched:
            return (self.picture,)
        return self.picture, self.photo


@dataclass(frozen=True)
class Lessons:
    """`labels` are in the order of their classes."""

    labels: tuple[str, ...] = ()
    lessons: tuple[Lesson, ...] = ()

    @cached_property
    def digest(self) -> str:
        """Of all that decides answers."""
        taught = [self.labels, [(x.picture, x.label) for x in self.lessons]]
        return hashlib.sha256(msgspec.json.encode(taught)).hexdigest()

    @cached_property
    def _by_identity(self) -> dict[str | int, Lesson]:
        return {identity: lesson for lesson in self.lessons for identity in lesson.identities}

    def find(self, *identities: str | int) -> Lesson | None:
        return next(filter(None, map(self._by_identity.get, identities)), None)

    def plus(self, more: Sequence[Lesson]) -> "Lessons":
        """A lesson of a photo that is here already takes that one's place."""
        by_place = {lesson.picture: lesson for lesson in self.lessons}
        for lesson in more:
            by_place[(self.find(*lesson.identities) or lesson).picture] = lesson
        return Lessons.of([*self.labels, *(x.label for x in more)], by_place.values())

    def without(self, unwanted: Iterable[Lesson]) -> "Lessons":
        gone = Lessons(lessons=tuple(unwanted))
        return Lessons.of(self.labels, (x for x in self.lessons if not gone.find(*x.identities)))

    @staticmethod
    def of(order: Iterable[str], lessons: Iterable[Lesson]) -> "Lessons":
        """With those labels of `order` that have a lesson."""
        kept = tuple(lessons)
        used = {lesson.label for lesson in kept}
        return Lessons(tuple(label for label in dict.fromkeys(order) if label in used), kept)


@dataclass(frozen=True)
class OwnLessons:
    """What one folder was taught and has forgotten.

    Attributes:
        order: All the labels at the last change, so that an update moves no class's index.
        forgotten: The lessons that stay away, whichever model brings them.
        forgotten_labels: The `spelling` of each label whose later published lessons stay away too.
        known: For each network that `teach --known` has run, the id of its features' blob.
        unlabelled: The id of the blob that holds its `Unlabelled` photos.
        copy_of: A hash of the folder that all this was copied from, until something changes here.
        changed_at: The time of the last change, as `BundleFolder.published_at` is of the model.
    """

    lessons: tuple[Lesson, ...] = ()
    order: tuple[str, ...] = ()
    forgotten: tuple[Lesson, ...] = ()
    forgotten_labels: tuple[str, ...] = ()
    known: dict[str, str] = field(default_factory=dict)
    unlabelled: str | None = None
    copy_of: str | None = None
    changed_at: int = 0

    def over(self, published: Lessons, classes: Sequence[str]) -> Lessons:
        """The lessons that hold. `classes` are the model's own, whose spelling goes first."""
        labels = [*self.order, *published.labels, *(x.label for x in self.lessons)]
        hidden = {x for x in published.labels if spelling(x) in self.forgotten_labels}
        shown = Lessons.of(labels, (x for x in published.lessons if x.label not in hidden))
        merged, names = shown.without(self.forgotten).plus(self.lessons), class_of(labels, classes)
        return Lessons.of(
            map(names.__getitem__, labels), (relabelled(x, names[x.label]) for x in merged.lessons)
        )

    def taught(self, lessons: Sequence[Lesson], order: Sequence[str]) -> "OwnLessons":
        labels = dict.fromkeys(lesson.label for lesson in lessons)
        spellings = set(map(spelling, labels))
        return replace(
            self,
            lessons=Lessons(lessons=self.lessons).plus(lessons).lessons,
            order=tuple(dict.fromkeys([*order, *labels])),
            forgotten=Lessons(lessons=self.forgotten).without(lessons).lessons,
            forgotten_labels=tuple(x for x in self.forgotten_labels if x not in spellings),
        )

    def forgetting(self, lessons: Sequence[Lesson], labels: Iterable[str] = ()) -> "OwnLessons":
        spellings = {*self.forgotten_labels, *map(spelling, labels)}
        nameless = [relabelled(lesson, "") for lesson in lessons]
        return replace(
            self,
            lessons=Lessons(lessons=self.lessons).without(lessons).lessons,
            order=tuple(label for label in self.order if label not in labels),
            forgotten=Lessons(lessons=self.forgotten).plus(nameless).lessons,
            forgotten_labels=tuple(sorted(spellings)),
        )


class Index(msgspec.Struct):
    """The files in the cache that carry a taught folder's lessons, and its `changed_at`."""

    files: dict[str, StoredFile]
    published_at: int | None


def check_limits(*, labels: int = 0, lessons: int = 0) -> None:
    for name, count, most in (("labels", labels, MAX_LABELS), ("lessons", lessons, MAX_LESSONS)):
        if count > most:
            raise BundleError(
                f"A bundle holds at most {most:,} {name}, and this would bring it to {count:,}. "
                "Nothing was stored"
            )


def picture_id(jpeg: bytes, stretched: bool) -> str:
    return hashlib.sha256(jpeg + bytes(stretched)).hexdigest()[:16]


def relabelled(lesson: Lesson, label: str) -> Lesson:
    return lesson if lesson.label == label else msgspec.structs.replace(lesson, label=label)


def spelling(label: str) -> str:
    """Labels that differ in case, separators or invisible marks have one spelling.

    A minus at an end counts, as in "A-" or "-5".
    """
    seen = "".join(x for x in label if unicodedata.category(x) != "Cf").strip()
    return "-" * seen.startswith("-") + plain_name(seen) + "-" * seen.endswith("-")


def class_of(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """For each label: itself if it is one of `classes`, or else the first name of its spelling."""
    distinct, exact = dict.fromkeys(labels), set(classes)
    if distinct.keys() <= exact:
        return {label: label for label in distinct}
    first = {spelling(name): name for name in reversed([*classes, *distinct])}
    return {label: label if label in exact else first[spelling(label)] for label in distinct}


def read_own_lessons(folder: Path) -> OwnLessons:
    if not (folder / DATABASE).exists():
        return OwnLessons()
    with _transaction(folder / DATABASE) as database:
        (state,) = database.execute("SELECT json FROM state").fetchone()
        return msgspec.json.decode(state, type=OwnLessons)


def read_blob(folder: Path, name: str) -> bytes:
    """A picture, or the features of known photos."""
    with _transaction(folder / DATABASE) as database:
        for (data,) in database.execute("SELECT data FROM blobs WHERE id = ?", [name]):
            return bytes(data)
    raise BundleError(f"{folder} lost a lesson while this ran. Run the command again")


def blob_ids(folder: Path) -> set[str]:
    if not (folder / DATABASE).exists():
        return set()
    with _transaction(folder / DATABASE) as database:
        return {name for (name,) in database.execute("SELECT id FROM blobs")}


def write_own_lessons(
    folder: Path,
    own: OwnLessons,
    blobs: Iterable[tuple[str, bytes]] = (),
    deleted: Collection[str] = (),
) -> None:
    """Stores `own`, adds `blobs` and overwrites the `deleted` with zeros, in one transaction."""
    if not (path := folder / DATABASE).exists():
        with staged(folder) as scratch:  # So that a file without the tables is a damaged one.
            with _transaction(scratch) as database:
                database.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
            publish(scratch, path)
    with _transaction(path) as database:
        database.execute("PRAGMA secure_delete = ON")
        database.execute("UPDATE state SET json = ?", [msgspec.json.encode(own)])
        database.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?)", blobs)
        database.executemany("DELETE FROM blobs WHERE id = ?", ([x] for x in deleted))


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, _WAIT_SECONDS)) as database, database:
            yield database
    except (sqlite3.Error, msgspec.DecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise BundleError(
                f"{path} is damaged: {error}. Restore it from a copy, or move it away to go on "
                "without this folder's own lessons"
            ) from error
        number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(number, f"Cannot use {path}: {error}") from error

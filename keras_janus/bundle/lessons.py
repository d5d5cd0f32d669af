"""A bundle's lessons as they are stored: a list of them, and their pictures in packs."""

import hashlib
import io
import logging
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import msgspec

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import LESSONS_ROLE, BundleError, Manifest, kind_of_role
from keras_janus.bundle.writing import Writer

logger = logging.getLogger("keras_janus")

VERSION = 1
# The kinds of file that can be made again from the pictures, and all that teaching writes.
LEARNED = ("features", "basis", "head")
TAUGHT = (LESSONS_ROLE, "pictures", *LEARNED)


class Lesson(msgspec.Struct, frozen=True, omit_defaults=True):
    """`picture` is the id of a JPEG in the file whose role is `pack`.

    A region's picture is `stretched` to the input. An `inherited` lesson came with a copy or an
    update, and goes when its source no longer has it. `photo` is its file's `photo_id`, if any.
    """

    picture: str
    label: str
    pack: str
    stretched: bool = False
    inherited: bool = False
    photo: int | None = None


@dataclass(frozen=True)
class Lessons:
    """`labels` are those that have a lesson, in the order in which they got their first."""

    labels: tuple[str, ...] = ()
    lessons: tuple[Lesson, ...] = ()

    def plus(self, more: Sequence[Lesson]) -> "Lessons":
        """A picture that is here already keeps its place, and takes the later label."""
        lessons = {lesson.picture: lesson for lesson in (*self.lessons, *more)}
        return self._holding(lessons.values(), [lesson.label for lesson in more])

    def without(self, unwanted: Iterable[Lesson]) -> "Lessons":
        pictures = {lesson.picture for lesson in unwanted}
        return self._holding(x for x in self.lessons if x.picture not in pictures)

    @cached_property
    def digest(self) -> str:
        """Of all that decides answers, and not of where it is stored or came from."""
        taught = [self.labels, [(x.picture, x.label) for x in self.lessons]]
        return hashlib.sha256(msgspec.json.encode(taught)).hexdigest()

    def _holding(self, lessons: Iterable[Lesson], labels: Sequence[str] = ()) -> "Lessons":
        kept = tuple(lessons)
        used = {lesson.label for lesson in kept}
        return Lessons(tuple(x for x in dict.fromkeys([*self.labels, *labels]) if x in used), kept)


class _Version(msgspec.Struct):
    version: int


def picture_id(jpeg: bytes, stretched: bool) -> str:
    return hashlib.sha256(jpeg + bytes(stretched)).hexdigest()[:16]


def read_lessons(bundle: BundleFolder) -> Lessons:
    if not bundle.has(LESSONS_ROLE):
        return Lessons()
    try:
        path = bundle.file(LESSONS_ROLE)
    except BundleError as error:
        raise BundleError(
            f"{error}. Restore that file from a copy. Otherwise `export` the model to this folder "
            "again, or `update` it, which drops the lessons that only this folder had"
        ) from error
    content = path.read_bytes()
    if (version := msgspec.json.decode(content, type=_Version).version) > VERSION:
        raise BundleError(f"{path} has version {version}. Upgrade keras_janus.")
    return _decoded(content)


@lru_cache(maxsize=1)  # Each step of a lesson reads the list.
def _decoded(content: bytes) -> Lessons:
    return msgspec.json.decode(content, type=Lessons)


def read_pictures(
    bundle: BundleFolder, lessons: Iterable[Lesson]
) -> Iterator[tuple[Lesson, bytes]]:
    """Each lesson with its JPEG, pack by pack."""
    packs = defaultdict(list)
    for lesson in lessons:
        packs[lesson.pack].append(lesson)
    for role, members in packs.items():
        with zipfile.ZipFile(bundle.file(role)) as pack:
            yield from ((lesson, pack.read(f"{lesson.picture}.jpg")) for lesson in members)


def with_pictures(
    writer: Writer, manifest: Manifest, pictures: Sequence[tuple[Lesson, bytes]]
) -> tuple[Manifest, list[Lesson]]:
    """Stores one pack. Gives the manifest that lists it, and the lessons that name it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as pack:
        for picture, jpeg in {lesson.picture: jpeg for lesson, jpeg in pictures}.items():
            pack.writestr(zipfile.ZipInfo(f"{picture}.jpg"), jpeg)
    role = f"pictures-{hashlib.sha256(buffer.getvalue()).hexdigest()[:12]}"
    lessons = [msgspec.structs.replace(lesson, pack=role) for lesson, _ in pictures]
    return manifest.plus((), writer.store_bytes(role, ".zip", buffer.getvalue())), lessons


def with_lessons(writer: Writer, manifest: Manifest, lessons: Lessons) -> Manifest:
    """Stores the list. Packs that it does not name go."""
    packs = {lesson.pack for lesson in lessons.lessons}
    files = {
        role: file
        for role, file in manifest.files.items()
        if role in packs or kind_of_role(role) not in (LESSONS_ROLE, "pictures")
    }
    if lessons.lessons:
        data = {"version": VERSION, "labels": lessons.labels, "lessons": lessons.lessons}
        files |= writer.store_bytes(LESSONS_ROLE, ".json", msgspec.json.encode(data))
    return replace(manifest, files=files)


def with_lessons_of(
    writer: Writer, new: Manifest, former: BundleFolder | None, *, mirror: bool
) -> Manifest:
    """`new`, whose files are in the folder, plus the lessons of `former`, its `intact_part`.

    With `mirror`, `new` is another bundle's copy, whose lessons take the place of those that were
    inherited. Where both have a picture, the folder's own label holds.
    """
    brought = read_lessons(BundleFolder(writer.folder, new))
    lessons = own = read_lessons(former) if former else Lessons()
    if not (brought.lessons or own.lessons):
        return new
    if former:
        if lost := [x for x in own.lessons if not former.has(x.pack)]:
            logger.warning(
                "%s loses %d lessons, whose pictures are damaged", writer.folder, len(lost)
            )
        own = own.without([*lost, *(x for x in own.lessons if mirror and x.inherited)])
        kinds = "pictures", *LEARNED
        kept = {k: x for k, x in former.manifest.files.items() if kind_of_role(k) in kinds}
        new = replace(new, files=kept | new.files)
    inherited = [msgspec.structs.replace(x, inherited=True) for x in brought.lessons]
    merged = Lessons((*lessons.labels, *brought.labels)).plus([*inherited, *own.lessons])
    if own.lessons:
        logger.info("%s keeps its %d lessons", writer.folder, len(own.lessons))
    return with_lessons(writer, new, merged)

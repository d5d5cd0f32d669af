"""Giving lessons, and taking them back. Nothing else changes a folder's own lessons."""

import hashlib
import logging
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import (
    MAX_LESSONS,
    Lesson,
    Lessons,
    OwnLessons,
    check_limits,
    class_of,
    spelling,
    write_own_lessons,
)
from keras_janus.bundle.unlabelled import LOGITS, REGIONS, Unlabelled
from keras_janus.bundle.writing import Writer, npz, writing
from keras_janus.core.network import Network
from keras_janus.core.photo_record import photo_id, unit
from keras_janus.core.terminal import track
from keras_janus.media.images import ImageError, ImageSource
from keras_janus.media.preprocessing import WHOLE, Region
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.learning import (
    NEEDS_KNOWN,
    Features,
    OpenPool,
    learn,
    open_pool,
    read_heads,
    tidy_cache,
    unit_features,
)
from keras_janus.teaching.pictures import collected_region, lesson_of, source_id

logger = logging.getLogger("keras_janus")

MAX_LABEL = 200
MOST_NAMED = 5
_SETTLED_PHOTOS = 8


@dataclass(frozen=True)
class Photo:
    source: ImageSource
    label: str
    region: Region | None = None

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, str | Path) else "The photo"


def check_teachable(bundle: BundleFolder, *, supplying: bool = False) -> None:
    """Raises unless the bundle takes lessons, or would after `supplying` its classes' features."""
    manifest = bundle.manifest
    if manifest.takes_video or manifest.num_outputs == 1:
        kind = "a video model" if manifest.takes_video else "a model with one output"
        raise ValueError(f"Lessons are photos, each of one class among several. Received: {kind}")
    if not (supplying or bundle.can_learn(manifest.model)):
        raise ValueError(NEEDS_KNOWN.format(bundle.folder))


def teach(
    folder: Path, photos: Sequence[Photo], pools: OpenPool = open_pool
) -> tuple[Heads, dict[str, Photo]]:
    """Stores all the lessons or none. Also gives the photos that were read, by picture.

    A photo that cannot be read is skipped, unless none can.
    """
    # The pictures wait on disk, since 20,000 of them would fill a board's memory.
    with writing(folder) as writer, tempfile.TemporaryFile(dir=folder) as waiting:
        bundle = BundleFolder.open(folder)
        check_teachable(bundle)
        photos = _with_class_names(photos, bundle)
        _check_room(bundle.lessons, photos)
        lessons, given, sizes = list[Lesson](), dict[str, Photo](), list[int]()
        features: dict[Network, dict[str, np.ndarray]] = defaultdict(dict)
        for photo, lesson, jpeg, rows in _read(bundle, photos, pools):
            lessons.append(lesson)
            sizes.append(waiting.write(jpeg))
            given[lesson.picture] = photo
            for network, row in rows.items():
                features[network][lesson.picture] = row
        _warn_of_relabelling(bundle.lessons, lessons, given)
        waiting.seek(0)
        pictures = zip((x.picture for x in lessons), map(waiting.read, sizes), strict=True)
        lessons = _with_corrections(bundle, lessons, features[bundle.manifest.model], pools)
        own = bundle.own.taught(lessons, bundle.lessons.labels)
        return _store(writer, bundle, own, pictures, features, pools), given


def store_unlabelled(
    folder: Path, paths: Sequence[Path], region: Region | None, pools: OpenPool = open_pool
) -> int:
    """Stores both networks' features of these photos. Returns the number of new ones."""
    with writing(folder) as writer:
        bundle = BundleFolder.open(folder)
        manifest, frozen = bundle.manifest, bundle.manifest.frozen
        assert frozen is not None
        sides = np.array(region or (0, 0, 0, 0), np.float32)
        taken = {x.photo for x in (*bundle.lessons.lessons, *bundle.own.forgotten)}
        seen = bundle.unlabelled.columns.get(REGIONS, np.empty((0, 4)))
        taken |= set(bundle.unlabelled.photos[(seen == sides).all(axis=1)].tolist())
        new = {photo: path for path in paths if (photo := photo_id(path)) not in taken}
        if not new:
            return 0
        pool, errors = pools(bundle, [manifest.model, frozen]), list[ImageError]()

        def read(photo: int) -> dict[str, np.ndarray] | None:
            try:
                part = region or (WHOLE if collected_region(new[photo]) else None)
                image = DecodedImage(new[photo], manifest, part)
            except ImageError as error:
                errors.append(error)
                return None
            with pool.borrowed() as engine:
                large = engine.run(image.frame(manifest.model), manifest.schedule)
                small = unit_features(engine, manifest, frozen, image)
            row = {"photos": np.array(photo), REGIONS: sides, bundle.weights_id(frozen): small}
            if not manifest.task.has_classes:
                return row | {manifest.model_hash: unit(large.values)}
            features = np.empty(0) if large.features is None else large.features
            logits = large.values.astype(np.float16)
            return row | {manifest.model_hash: unit(features), LOGITS: logits}

        rows = list(filter(None, pool.each(read, list(new), "Labelling")))
        _report_errors(errors, len(new))
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        both = bundle.unlabelled.plus(Unlabelled(columns.pop("photos"), columns))
        _store(writer, bundle, _with_unlabelled(bundle, both))
        return len(rows)


def forget(folder: Path, labels: Sequence[str] = (), images: Sequence[Path] = ()) -> int:
    """Deletes the lessons of `labels` and of `images`, pictures too, and says how many.

    They stay away from this folder, whichever model it gets, until they are taught here again.
    """
    with writing(folder) as writer:
        bundle = BundleFolder.open(folder)
        names = {_taught_label(label, bundle) for label in labels}
        gone = [lesson for lesson in bundle.lessons.lessons if lesson.label in names]
        gone += _lessons_of(images, bundle) if images else []
        own, left = (
            bundle.own,
            bundle.unlabelled.only(
                ~np.isin(bundle.unlabelled.photos, [x.photo or 0 for x in gone])
            ),
        )
        if own.unlabelled and len(left) < len(bundle.unlabelled):
            own = _with_unlabelled(bundle, left)
        spellings = set(map(spelling, names))
        former = [x for x in bundle.former_lessons.lessons if spelling(x.label) in spellings]
        # A former label says nothing of a photo that has another by now.
        former = [lesson for lesson in former if not bundle.lessons.find(*lesson.identities)]
        heads = _store(writer, bundle, own.forgetting([*gone, *former], names))
        lessons = len(bundle.lessons.lessons) - len(heads.lessons.lessons)
        return lessons + len(bundle.unlabelled) - len(left)


def supply_known(started_on: BundleFolder, features: Mapping[Network, bytes]) -> None:
    """Stores each network's features of the model's own classes, in the place of any others."""
    blobs = {hashlib.sha256(content).hexdigest(): content for content in features.values()}
    ids = {
        started_on.weights_id(network): hashlib.sha256(content).hexdigest()
        for network, content in features.items()
    }
    with writing(started_on.folder) as writer:
        bundle = BundleFolder.open(started_on.folder)
        own = replace(bundle.own, known=bundle.own.known | ids)
        write_own_lessons(bundle.folder, bundle.own, blobs.items())  # Learning reads them there.
        _store(writer, bundle, own)


def _with_unlabelled(bundle: BundleFolder, unlabelled: Unlabelled) -> OwnLessons:
    """Stores their blob, where learning reads it. It counts once the result is stored too."""
    blob = hashlib.sha256(content := npz(unlabelled.arrays)).hexdigest()
    write_own_lessons(bundle.folder, bundle.own, [(blob, content)])
    return replace(bundle.own, unlabelled=blob)


def _store(
    writer: Writer,
    before: BundleFolder,
    own: OwnLessons,
    pictures: Iterable[tuple[str, bytes]] = (),
    features: Features | None = None,
    pools: OpenPool = open_pool,
) -> Heads:
    """Learns first and stores then, so that a running client finds the result in the cache."""
    after = before.with_own(own := replace(own, copy_of=None, changed_at=writer.now()))
    if len(after.lessons.lessons) > len(before.lessons.lessons):
        check_limits(lessons=len(after.lessons.lessons))
    learned = learn(after, features, pools)
    writer.upgrade()
    write_own_lessons(after.folder, own, pictures, after.unused_ids())
    tidy_cache(after, learned, keep_former=own.forgotten == before.own.forgotten)
    moved = [x for x, y in zip(before.classes, after.classes, strict=False) if x != y]
    if moved and after.classes[before.classes.index(moved[0])] in before.classes:
        logger.warning(
            "The class %r has no lesson left, so later classes' indices move down", moved[0]
        )
    return learned.heads


def _read(
    bundle: BundleFolder, photos: Sequence[Photo], pools: OpenPool
) -> Iterable[tuple[Photo, Lesson, bytes, dict[Network, np.ndarray]]]:
    """Each readable photo with its lesson, its picture and, if it is new, its features."""
    manifest, errors = bundle.manifest, list[ImageError]()
    networks = list(filter(bundle.can_learn, manifest.weight_sets))
    pool = pools(bundle, networks)

    def read(photo: Photo) -> tuple[Photo, Lesson, bytes, dict[Network, np.ndarray]] | None:
        try:
            lesson, jpeg = lesson_of(photo.source, photo.label, photo.region, bundle)
            if lesson.picture in bundle.stored_ids and bundle.lessons.find(lesson.picture):
                return photo, lesson, jpeg, {}
            shot = DecodedImage(
                photo.source, manifest, photo.region or (WHOLE if lesson.stretched else None)
            )
        except ImageError as error:
            errors.append(error)
            return None
        with pool.borrowed() as engine:
            rows = {network: unit_features(engine, manifest, network, shot) for network in networks}
        return photo, lesson, jpeg, rows

    yield from filter(None, pool.each(read, photos, "Teaching"))
    _report_errors(errors, len(photos))


def _report_errors(errors: Sequence[ImageError], photos: int) -> None:
    if len(errors) == photos:
        raise errors[0]
    for error in errors:
        logger.warning("Skipped. %s", error)


def _with_corrections(
    bundle: BundleFolder, lessons: list[Lesson], rows: Mapping[str, np.ndarray], pools: OpenPool
) -> list[Lesson]:
    """Marks those that a class of many photos did not expect. Hard frames are taught most, and
    would otherwise stretch the threshold of "unknown" until it refused nothing.
    """
    head = read_heads(bundle, pools).by_role.get(bundle.manifest.model.role)
    if head is None:
        return lessons
    photos = np.bincount(head.truths, minlength=len(bundle.classes))
    settled = {
        x: index for index, x in enumerate(bundle.classes) if photos[index] >= _SETTLED_PHOTOS
    }
    own_classes = len(bundle.manifest.classes)

    def marked(lesson: Lesson) -> Lesson:
        if lesson.picture not in rows or lesson.label not in settled:
            return lesson
        expected = head.expects(rows[lesson.picture], settled[lesson.label], own_classes)
        return msgspec.structs.replace(lesson, correction=not expected)

    return list(map(marked, lessons))


def _check_room(lessons: Lessons, photos: Sequence[Photo]) -> None:
    """Before any photo is decoded. A file that is a lesson already takes no more room."""
    if labels := {photo.label for photo in photos} - set(lessons.labels):
        check_limits(labels=len(lessons.labels) + len(labels))
    if len(lessons.lessons) + len(photos) > MAX_LESSONS:
        ids = {source_id(photo.source) for photo in photos} - {x.photo for x in lessons.lessons}
        if new := len(ids - {None}):
            check_limits(lessons=len(lessons.lessons) + new)


def _warn_of_relabelling(
    before: Lessons, lessons: Sequence[Lesson], given: Mapping[str, Photo]
) -> None:
    labels, changes = {lesson.picture: lesson.label for lesson in before.lessons}, []
    for lesson in lessons:
        if (earlier := labels.get(lesson.picture, lesson.label)) != lesson.label:
            changes.append((given[lesson.picture], earlier, lesson.label))
        labels[lesson.picture] = lesson.label
    for change in changes[:MOST_NAMED]:
        logger.warning("%s was taught as %r before, and is %r from now on", *change)
    if rest := changes[MOST_NAMED:]:
        logger.warning("So do %d more photos get another label", len(rest))


def _lessons_of(images: Sequence[Path], bundle: BundleFolder) -> list[Lesson]:
    """Those that came from these files, their regions too, or that these are copies of.

    An unlabelled photo counts as a lesson without a picture.
    """
    photos, pictures = set(map(source_id, images)) - {None}, set[str]()
    for path in track(images, "Looking for the lessons"):
        with suppress(ImageError):
            pictures.add(lesson_of(path, "", None, bundle)[0].picture)
    found = [x for x in bundle.lessons.lessons if x.picture in pictures or x.photo in photos]
    unlabelled = photos.intersection(bundle.unlabelled.photos.tolist())
    found += [
        Lesson(f"photo {photo}", "", photo=photo) for photo in sorted(filter(None, unlabelled))
    ]
    if not found:
        given = images[0] if len(images) == 1 else f"{len(images)} photos, such as {images[0]}"
        raise ValueError(f"{bundle.folder} has no lesson of these photos. Received: {given}")
    return found


def _taught_label(label: str, bundle: BundleFolder) -> str:
    labels, name = bundle.lessons.labels, _checked(label)
    if (found := class_of([name], labels)[name]) not in labels:
        shown = ", ".join(map(repr, labels[:20])) + ", ..." * (len(labels) > 20)
        raise ValueError(
            f"{bundle.folder} has lessons for {shown or 'no label'}. Received: label={label!r}"
        )
    return label if label in labels else found


def _with_class_names(photos: Sequence[Photo], bundle: BundleFolder) -> list[Photo]:
    """A label that differs from a class only in spelling is that class."""
    exact, tidied = set(bundle.classes), dict[str, str]()
    for photo in photos:
        name = _checked(photo.label)
        tidied[photo.label] = photo.label if photo.label in exact else name
    names = class_of(tidied.values(), bundle.classes)
    for label, name in tidied.items():
        if names[name] != name:
            logger.warning("%r is taken for the class %r", label, names[name])
    return [replace(photo, label=names[tidied[photo.label]]) for photo in photos]


def _checked(label: object) -> str:
    name = unicodedata.normalize("NFC", label).strip() if isinstance(label, str) else ""
    if not 0 < len(name) <= MAX_LABEL or any(unicodedata.category(x) in ("Cc", "Cs") for x in name):
        raise ValueError(
            f"A label is one line of 1 to {MAX_LABEL} characters. Received: label={label!r:.300}"
        )
    return name

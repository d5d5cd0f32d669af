"""Giving lessons, and taking them back."""

import io
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import (
    Lesson,
    Lessons,
    picture_id,
    read_lessons,
    read_pictures,
    with_lessons,
    with_pictures,
)
from keras_janus.bundle.manifest import BundleError, Manifest
from keras_janus.bundle.shot import Shot
from keras_janus.bundle.writing import Writer, writing
from keras_janus.core.names import plain_name
from keras_janus.core.network import Network
from keras_janus.core.photo_record import photo_id
from keras_janus.media.images import ImageError, ImageSource
from keras_janus.media.regions import Region
from keras_janus.teaching.heads import class_names, learners
from keras_janus.teaching.learning import REMEDY, OpenPool, open_pool, unit_features, with_heads

logger = logging.getLogger("keras_janus")

MAX_CLASSES, MAX_LESSONS, MAX_LABEL = 2000, 20_000, 200
MOST_NAMED = 5
_PACK_PICTURES, _OPEN_PACK_PICTURES = 64, 24
_STORED_SIDE, _STORED_QUALITY = 384, 92


@dataclass(frozen=True)
class Photo:
    source: ImageSource
    label: str
    region: Region | None = None


def check_teachable(bundle: BundleFolder, *, supplying: bool = False) -> None:
    """Raises unless the bundle takes lessons, or would after `supplying` its classes' features."""
    manifest = bundle.manifest
    if manifest.takes_video or manifest.num_outputs == 1:
        kind = "a video model" if manifest.takes_video else "a model with one output"
        raise ValueError(f"Lessons are photos, each of one class among several. Received: {kind}")
    if not (supplying or learners(manifest)):
        raise ValueError(REMEDY.replace("BUNDLE", str(bundle.folder)))


def teach(
    folder: Path, photos: Sequence[Photo], pools: OpenPool = open_pool
) -> tuple[BundleFolder, dict[str, Photo]]:
    """Stores all the lessons or none. Also gives the photos that were read, by picture.

    A photo that cannot be read is skipped, unless none can.
    """
    with writing(folder) as writer:
        bundle = BundleFolder.open(folder)
        check_teachable(bundle)
        manifest, lessons = bundle.manifest, read_lessons(bundle)
        networks, labels = learners(manifest), _class_of_each(photos, manifest, lessons)
        pool, errors = pools(bundle, networks), list[ImageError]()
        features: dict[Network, dict[str, np.ndarray]] = defaultdict(dict)
        read: dict[str, Photo] = {}

        def take(photo: Photo) -> tuple[Lesson, bytes] | None:
            try:
                shot = Shot(photo.source, manifest, photo.region)
            except ImageError as error:
                errors.append(error)
                return None
            jpeg = _stored_picture(shot.image, manifest)
            picture, label = picture_id(jpeg, shot.stretched), labels[photo.label]
            file = photo_id(Path(photo.source)) if isinstance(photo.source, str | Path) else None
            lesson = Lesson(picture, label, "", shot.stretched, photo=file)
            with pool.borrowed() as engine:
                for x in networks:
                    features[x][lesson.picture] = unit_features(engine, manifest, x, shot)
            return lesson, jpeg

        before, known = lessons, {lesson.picture: lesson for lesson in lessons.lessons}
        changed: list[tuple[str, str, str]] = []
        waiting, new = _open_pack(bundle, lessons), list[Lesson]()
        for photo, taken in zip(photos, pool.each(take, photos, "Teaching"), strict=True):
            if taken:
                lesson = taken[0]
                if (earlier := known.get(lesson.picture)) and earlier.label != lesson.label:
                    changed.append((name_of(photo), earlier.label, lesson.label))
                read[lesson.picture], known[lesson.picture] = photo, lesson
                waiting.append(taken)
            if len(waiting) >= _PACK_PICTURES:
                manifest, packed = with_pictures(writer, manifest, waiting)
                waiting, new = [], new + packed
        if not read:
            raise errors[0]
        for error in errors:
            logger.warning("Skipped. %s", error)
        for told in changed[:MOST_NAMED]:
            logger.warning("%s was taught as %r before, and is %r from now on", *told)
        if rest := changed[MOST_NAMED:]:
            logger.warning("So do %d more photos get another label", len(rest))
        if waiting:
            manifest, packed = with_pictures(writer, manifest, waiting)
            new += packed
        if len((lessons := before.plus(new)).lessons) > MAX_LESSONS:
            raise ValueError(
                f"A bundle holds at most {MAX_LESSONS:,} lessons, and these would bring it to "
                f"{len(lessons.lessons):,}. Nothing was stored"
            )
        manifest = with_heads(writer, _repacked(writer, manifest, before, lessons), features, pools)
        return writer.commit(manifest, moves_clients=True), read


def forget(folder: Path, *labels: str) -> int:
    """Deletes the lessons of all of `labels` or of none, pictures too, and says how many."""
    with writing(folder) as writer:
        bundle = BundleFolder.open(folder)
        lessons = read_lessons(bundle)
        names = {_taught_label(label, lessons, folder) for label in labels}
        gone = [lesson for lesson in lessons.lessons if lesson.label in names]
        manifest = _repacked(writer, bundle.manifest, lessons, lessons.without(gone))
        writer.commit(with_heads(writer, manifest), moves_clients=True)
        return len(gone)


def name_of(photo: Photo) -> str:
    return str(photo.source) if isinstance(photo.source, str | Path) else "The photo"


def _taught_label(label: str, lessons: Lessons, folder: Path) -> str:
    name = _spellings(lessons.labels).get(_spelling(_checked(label)))
    if name is None:
        shown = ", ".join(map(repr, lessons.labels[:20])) + ", ..." * (len(lessons.labels) > 20)
        raise ValueError(
            f"{folder} has lessons for {shown or 'no label'}. Received: label={label!r}"
        )
    return label if label in lessons.labels else name


def _class_of_each(photos: Sequence[Photo], manifest: Manifest, lessons: Lessons) -> dict[str, str]:
    """By label as it was given. One that differs from a class only in spelling is that class."""
    names = class_names(manifest, lessons)
    exact, classes, found = set(names), _spellings(names), {}
    for label in dict.fromkeys(_checked(photo.label) and photo.label for photo in photos):
        name = _checked(label)
        found[label] = label if label in exact else classes.setdefault(_spelling(name), name)
        if found[label] not in (label, name):
            logger.warning("%r is taken for the class %r", label, found[label])
    if (count := len({*lessons.labels, *found.values()})) > MAX_CLASSES:
        raise ValueError(f"At most {MAX_CLASSES:,} labels can have lessons. Received: {count:,}")
    if len(photos) > MAX_LESSONS:
        raise ValueError(
            f"A bundle holds at most {MAX_LESSONS:,} lessons. Received: {len(photos):,}"
        )
    return found


def _checked(label: object) -> str:
    name = unicodedata.normalize("NFC", label).strip() if isinstance(label, str) else ""
    if not 0 < len(name) <= MAX_LABEL or any(unicodedata.category(x) in ("Cc", "Cs") for x in name):
        raise ValueError(
            f"A label is one line of 1 to {MAX_LABEL} characters. Received: label={label!r:.300}"
        )
    return name


def _spellings(names: Iterable[str]) -> dict[str, str]:
    return {_spelling(name): name for name in reversed(list(names))}


def _spelling(name: str) -> str:
    """What cannot be seen tells no labels apart. A minus at an end does, as in "A-" or "-5"."""
    seen = "".join(x for x in name if unicodedata.category(x) != "Cf").strip()
    return "-" * seen.startswith("-") + plain_name(seen) + "-" * seen.endswith("-")


def _stored_picture(image: Image.Image, manifest: Manifest) -> bytes:
    """Large enough for this model and most later ones, and without the photo's metadata."""
    side = max(_STORED_SIDE, manifest.min_side // 2)
    shrink = min(side / min(image.size), 8 * side / max(image.size), 1)
    size = max(round(image.width * shrink), 1), max(round(image.height * shrink), 1)
    small, buffer = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3), io.BytesIO()
    small.info = {}
    small.save(buffer, "JPEG", quality=_STORED_QUALITY)
    return buffer.getvalue()


def _open_pack(bundle: BundleFolder, lessons: Lessons) -> list[tuple[Lesson, bytes]]:
    """The pictures of the last pack if it is small, so that single lessons share a file."""
    last = [x for x in lessons.lessons if x.pack == lessons.lessons[-1].pack]
    if not 0 < len(last) < _OPEN_PACK_PICTURES or any(lesson.inherited for lesson in last):
        return []
    if problem := bundle.problem(last[0].pack):
        logger.warning(
            "%s. Its %d lessons hold, but no other model can learn them", problem, len(last)
        )
        return []
    return list(read_pictures(bundle, last))


def _repacked(writer: Writer, manifest: Manifest, before: Lessons, after: Lessons) -> Manifest:
    """Stores the list `after`, with no picture left in a pack that is no longer its own."""
    packs = {lesson.picture: lesson.pack for lesson in after.lessons}
    for pack in {x.pack for x in before.lessons if packs.get(x.picture) != x.pack}:
        staying = [lesson for lesson in after.lessons if lesson.pack == pack]
        try:
            kept = list(read_pictures(BundleFolder(writer.folder, manifest), staying))
        except BundleError as error:
            logger.warning("%s, so its %d other lessons go too", error, len(staying))
            kept, after = [], after.without(staying)
        if kept:
            manifest, moved = with_pictures(writer, manifest, kept)
            after = after.plus(moved)
    was, now = class_names(manifest, before), class_names(manifest, after)
    if gone := [x for x, y in zip(was, now, strict=False) if x != y and y in was]:
        logger.warning(
            "The class %r has no lesson left, so later classes' indices move down", gone[0]
        )
    return with_lessons(writer, manifest, after)

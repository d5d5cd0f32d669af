"""A lesson's picture: how it is stored, how a photo is known again, and writing them all out."""

import io
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from PIL import Image

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import Lesson, Lessons, picture_id
from keras_janus.core.files import write_atomically
from keras_janus.core.photo_record import content_id, marked_as_copy, photo_id, unmarked
from keras_janus.core.terminal import track
from keras_janus.media.images import ImageSource, load_image
from keras_janus.media.preprocessing import Region, check_region, crop

logger = logging.getLogger("keras_janus")

# Large enough for this model and most later ones.
_STORED_SIDE, _STORED_QUALITY = 384, 92
_LARGEST_COPY_BYTES, _HEADER_BYTES = 4 * 10**6, 4096
_REGION_NOTE = re.compile(rb"\xff\xfe..keras-janus: region ([\d.,e-]+)", re.DOTALL)
# What some file system refuses in a name, or would hide.
_UNSAFE = re.compile(r'[/\\:*?"<>|]|^\.|[. ]$')
_LONGEST_NAME_BYTES = 240


def lesson_of(
    source: ImageSource, label: str, region: Region | None, bundle: BundleFolder
) -> tuple[Lesson, bytes]:
    """The lesson, and the JPEG to store. A photo that is a lesson already keeps that one's ids."""
    photo, collected = source_id(source), collected_region(source)
    if region is None and (found := _written_copy(source, bundle.lessons)):
        jpeg, stretched = found
    else:
        # At full size, so that a file, its bytes and its pixels all give one picture.
        image, side = load_image(source), max(_STORED_SIDE, bundle.manifest.min_side // 2)
        jpeg = _shrunk(crop(image, region) if region else image, side)
        stretched = bool(region or collected)
    lesson = Lesson(
        picture_id(jpeg, stretched),
        label,
        stretched,
        photo,
        region or (collected if stretched else None),
    )
    if earlier := bundle.lessons.find(*lesson.identities):
        lesson = msgspec.structs.replace(earlier, label=label, photo=earlier.photo or photo)
    return lesson, jpeg


def source_id(source: ImageSource) -> int | None:
    """The `photo_id` of a file or of its bytes."""
    if isinstance(source, str | os.PathLike):
        return photo_id(Path(source)) if Path(source).is_file() else None
    return content_id(io.BytesIO(source)) if isinstance(source, bytes | bytearray) else None


def collected_region(source: ImageSource) -> Region | None:
    """The region that a picture from `watch --collect` was cut from. It is seen stretched."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with suppress(OSError, ValueError), Path(source).open("rb") as file:
            if note := _REGION_NOTE.search(file.read(_HEADER_BYTES)):
                return check_region([float(side) for side in note[1].split(b",")])
    return None


def write_lessons(bundle: BundleFolder, folder: Path) -> int:
    """Writes each lesson's picture under its id, in a folder of its label. Says how many.

    Copies from an earlier call go if their lesson has since been forgotten or relabelled.
    """
    lacking = bundle.without_pictures(bundle.lessons.lessons)
    lessons = bundle.lessons.without(lacking)
    names = _folder_names(lessons.labels)
    paths = {x.picture: folder / names[x.label] / f"{x.picture}.jpg" for x in lessons.lessons}
    forgotten = {lesson.picture for lesson in bundle.own.forgotten}
    outdated = [
        path
        for path in folder.glob("*/*.jpg")
        if path.stem in forgotten or paths.get(path.stem, path) != path
    ]
    if not (paths or outdated):
        cause = ": its lessons were taught elsewhere, and their pictures stay there" * bool(lacking)
        raise ValueError(f"{bundle.folder} has no lessons with pictures{cause}")
    for lesson in track(lessons.lessons, "Copying"):
        jpeg = bundle.picture(lesson)
        is_whole_photo = lesson.photo is not None and not lesson.stretched
        copy = marked_as_copy(jpeg, lesson.photo or 0) if is_whole_photo else jpeg
        write_atomically(paths[lesson.picture], copy)
    for path in outdated:
        path.unlink()
        with suppress(OSError):  # Unless it holds more.
            path.parent.rmdir()
    if outdated:
        logger.info("Deleted %d copies whose lessons are gone or have another label", len(outdated))
    if lacking:
        logger.warning("%d lessons were taught elsewhere, and have no picture here", len(lacking))
    return len(paths)


def _written_copy(source: ImageSource, lessons: Lessons) -> tuple[bytes, bool] | None:
    """If `write_lessons` wrote this file: the stored JPEG, and whether it is stretched."""
    name, content = "", bytes(source) if isinstance(source, bytes | bytearray) else b""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):  # Decoding it will say why.
            path = Path(source)
            if path.is_file() and path.stat().st_size < _LARGEST_COPY_BYTES:
                name, content = path.stem, path.read_bytes()
    jpeg = unmarked(content)
    for stretched in (False, True):
        if (picture := picture_id(jpeg, stretched)) == name or lessons.find(picture):
            return jpeg, stretched
    return None


def _shrunk(image: Image.Image, side: int) -> bytes:
    """A JPEG without the photo's metadata."""
    shrink = min(side / min(image.size), 8 * side / max(image.size), 1)
    size = max(round(image.width * shrink), 1), max(round(image.height * shrink), 1)
    small, buffer = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3), io.BytesIO()
    small.info = {}
    small.save(buffer, "JPEG", quality=_STORED_QUALITY)
    return buffer.getvalue()


def _folder_names(labels: Sequence[str]) -> dict[str, str]:
    names, taken = dict[str, str](), set[str]()
    for label in sorted(labels, key=lambda x: bool(_UNSAFE.search(x))):
        name = _UNSAFE.sub("_", label).encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
        names[label] = name = f"{name} {len(names)}" if name.casefold() in taken else name
        taken.add(name.casefold())
        if name != label:
            logger.warning("No folder can be called %r, so its lessons are in %r", label, name)
    return names

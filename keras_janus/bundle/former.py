"""Keeping a former model's lessons true to what the device has learned and forgotten since."""

from contextlib import suppress
from dataclasses import replace

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.keeping import without_damaged
from keras_janus.bundle.lessons import (
    LEARNED,
    Lessons,
    read_lessons,
    read_pictures,
    with_lessons,
    with_pictures,
)
from keras_janus.bundle.manifest import LESSONS_ROLE, BundleError, Manifest, kind_of_role
from keras_janus.bundle.writing import Writer


def with_later_lessons(writer: Writer, former: Manifest, current: BundleFolder) -> Manifest:
    """`former`, with the lessons that it had, and then those that the device was taught since."""
    before = without_damaged(BundleFolder(writer.folder, former))
    now = without_damaged(current)
    own = [lesson for lesson in _readable(now).lessons if not lesson.inherited]
    kinds = "pictures", *LEARNED
    files = {role: x for role, x in now.manifest.files.items() if kind_of_role(role) in kinds}
    merged = replace(former, files=files | before.manifest.files)
    return with_lessons(writer, merged, _readable(before).plus(own))


def without_forgotten(writer: Writer, former: Manifest, new: Manifest) -> Manifest:
    """`former`, with no trace of the lessons that the folder has and `new` has not."""
    forgotten, lessons = Lessons(), Lessons()
    with suppress(BundleError):  # A damaged list has no lessons to forget.
        lessons = read_lessons(BundleFolder(writer.folder, new))
        forgotten = read_lessons(BundleFolder.open(writer.folder)).without(lessons.lessons)
    if not (forgotten.lessons and LESSONS_ROLE in former.files):
        return former
    bundle = without_damaged(BundleFolder(writer.folder, former))
    had, labels = _readable(bundle), {*forgotten.labels} - {*lessons.labels}
    kept = had.without([*forgotten.lessons, *(x for x in had.lessons if x.label in labels)])
    if kept == had:
        return former
    # Features and discriminants are made of the pictures, so a rollback learns them again.
    files = {k: x for k, x in bundle.manifest.files.items() if kind_of_role(k) not in LEARNED}
    former = replace(former, files=files)
    for pack in {lesson.pack for lesson in had.without(kept.lessons).lessons}:
        if staying := list(read_pictures(bundle, (x for x in kept.lessons if x.pack == pack))):
            former, moved = with_pictures(writer, former, staying)
            kept = kept.plus(moved)
    return with_lessons(writer, former, kept)


def _readable(bundle: BundleFolder) -> Lessons:
    """The lessons of a bundle `without_damaged` files, less those that have no picture."""
    lessons = read_lessons(bundle)
    return lessons.without(x for x in lessons.lessons if not bundle.has(x.pack))

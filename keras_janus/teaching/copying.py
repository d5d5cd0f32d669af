"""Copying a bundle with its lessons: whole, or for a device as labels and features alone."""

import hashlib
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from keras_janus.bundle.device import check_device_folder, write_package
from keras_janus.bundle.folder import BundleFolder, History
from keras_janus.bundle.lessons import CACHE, DATABASE, OwnLessons, check_limits, write_own_lessons
from keras_janus.bundle.manifest import (
    Manifest,
    StoredFile,
    checksum,
    is_cloud_role,
    is_lessons_role,
)
from keras_janus.bundle.replacing import (
    allow_loss,
    intact_work,
    lost_work,
    staying_networks,
    with_kept_work,
)
from keras_janus.bundle.writing import Writer, check_destination, writing
from keras_janus.teaching.learning import commit, learn, tidy_cache

logger = logging.getLogger("keras_janus")


def write_device_copy(source: BundleFolder, folder: Path) -> None:
    """Writes or refreshes the copy. One that is there stays usable, and keeps its own lessons."""
    check_device_folder(source.folder, folder)
    with writing(folder) as writer:
        held = intact_work(writer)
        copy = _copied(writer, source, source.manifest.only_files(lambda x: not is_cloud_role(x)))
        writer.recall_forgotten(source, source.released_id)
        lessons = BundleFolder(folder, copy).lessons
        check_limits(labels=len(lessons.labels), lessons=len(lessons.lessons))
        # It mirrors its bundle, so that a network that was removed there stops answering.
        allow_loss(held, lost_work(held, source, []), allowed=True)
        if held and held.own.lessons:
            logger.warning(
                "%s has lessons of its own, with their pictures. `cp -r` would put them in the "
                "place of another board's, so take it there with `update`",
                folder,
            )
        write_package(writer, onnx=source.has("onnx"))
        history = replace(
            writer.history, source=checksum(copy.to_json()), published_at=source.changed_at
        )
        kept = with_kept_work(writer, copy, held, [])
        _drop_inherited_pictures(commit(writer, kept, history, source.changed_at))


def copy_bundle(source: BundleFolder, folder: Path, *, may_replace: bool) -> BundleFolder:
    """Makes `folder` hold the same bundle, and what it had itself that still holds."""
    if not source.has("cloud") and (held := check_destination(folder)) and held.has("cloud"):
        raise ValueError(f"{folder} holds a full bundle, and {source.folder} is a device copy")
    with writing(folder) as writer:
        held = intact_work(writer)
        staying = staying_networks(held, source.manifest)
        allow_loss(held, lost_work(held, source, staying), allowed=may_replace)
        copy = _copied(writer, source, source.manifest)
        if held and held.manifest.same_model(copy) and not source.has("onnx"):
            copy = copy.plus((), _onnx_files(held, copy))
        return commit_copy(writer, with_kept_work(writer, copy, held, staying), source)


def with_lessons_of(writer: Writer, manifest: Manifest, source: BundleFolder) -> Manifest:
    """`manifest`, published with the labels and features of the lessons that hold in `source`."""
    manifest = manifest.only_files(lambda role: not is_lessons_role(role))
    for role, (suffix, content) in learn(source).published.items():
        manifest = manifest.plus((), writer.store_bytes(role, suffix, content))
    return manifest


def commit_copy(writer: Writer, manifest: Manifest, source: BundleFolder) -> BundleFolder:
    """Commits a whole copy of `source`, which has its pictures too.

    A folder without lessons of its own takes over those of `source`, so that it serves as a backup.
    So does the same backup later, unless it has been taught since.
    """
    bundle = BundleFolder(writer.folder, manifest)
    origin = hashlib.sha256(os.fsencode(source.folder.resolve())).hexdigest()[:16]
    if source.own != OwnLessons() and (bundle.own == OwnLessons() or bundle.own.copy_of == origin):
        own = replace(
            source.own, known={}, unlabelled=None, copy_of=origin
        )  # The model has those two.
    else:
        own = bundle.own
    wanted = source.lessons.without(own.forgotten)
    lessons = wanted.without(source.without_pictures(wanted.lessons)).lessons
    if lessons:  # First, since a network at another precision learns from them.
        pictures = ((lesson.picture, source.picture(lesson)) for lesson in lessons)
        write_own_lessons(writer.folder, bundle.own, pictures)
    bundle = commit(writer, manifest, History(None, writer.history.former))
    if own != bundle.own:
        bundle = bundle.with_own(own)
        write_own_lessons(bundle.folder, own, deleted=bundle.unused_ids())
        tidy_cache(bundle, learn(bundle))
    return bundle


def _copied(writer: Writer, source: BundleFolder, manifest: Manifest) -> Manifest:
    files = {
        role: writer.copy(source, role) for role in manifest.files if not is_lessons_role(role)
    }
    return with_lessons_of(writer, replace(manifest, files=files), source)


def _drop_inherited_pictures(copy: BundleFolder) -> None:
    """Version 3 gave a device copy its bundle's pictures. This one may be published, or be copied
    over a board's folder, where its database would take the place of the board's.
    """
    if copy.stored_ids and copy.own == OwnLessons() and not copy.history.former:
        (copy.folder / DATABASE).unlink()
        shutil.rmtree(copy.folder / CACHE, ignore_errors=True)


def _onnx_files(held: BundleFolder, new: Manifest) -> dict[str, StoredFile]:
    """Those of `held`, if they are intact and have the stages of each resolution in `new`."""
    roles = list(filter(held.has, ("onnx", "onnx-weights")))
    old = held.manifest
    sizes = [{x.name for x in each.networks if not x.has_own_weights} for each in (old, new)]
    if sizes[0] != sizes[1] or any(map(held.problem, roles)):
        return {}
    return {role: old.files[role] for role in roles}

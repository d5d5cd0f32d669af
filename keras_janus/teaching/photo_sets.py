"""From the user's folders and lists to lessons, and to what a classifier needs before any."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from keras_janus.bundle.calibration import is_calibrated
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import spelling
from keras_janus.bundle.unlabelled import MAX_UNLABELLED
from keras_janus.core.photo_record import PhotoRecord, photo_id
from keras_janus.core.terminal import track
from keras_janus.datasets.data_set import check_labelled, read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import class_indices, match_labels, spread_evenly
from keras_janus.datasets.selection import copy_groups, photo_ids
from keras_janus.media.folders import IMAGE_SUFFIXES, find_inputs
from keras_janus.media.images import ImageError, load_image
from keras_janus.media.preprocessing import WHOLE, Region, crop, side_to_decode
from keras_janus.runtime.profiler import feature_width
from keras_janus.runtime.registry import DEFAULT_RUNTIME, open_engine
from keras_janus.teaching import teacher
from keras_janus.teaching.discriminant import ENOUGH_PHOTOS
from keras_janus.teaching.known_classes import KnownPhoto, class_features
from keras_janus.teaching.learning import open_pool
from keras_janus.teaching.report import listed, warn_of_lessons

logger = logging.getLogger("keras_janus")

_MOST_COMPARED, _RECENT = 10_000, 32
# Two frames show one scene if no cell of their thumbnails differs by this much. An item that fills
# a single cell then still counts.
_THUMBNAIL, _SAME_SCENE = 24, 0.1

Columns = tuple[str | None, str | None]


def entries_to_teach(
    bundle: BundleFolder, images: Path, label: str | None, columns: Columns, others: Sequence[Path]
) -> list[Entry]:
    """With their labels as the bundle spells them. `others` are to be taught without any."""
    if label is None:
        entries = labelled_photos(images, columns, expect_bare=bool(others))
        names = _own_spellings(bundle, entries)
        return [replace(x, label=names[str(x.label)]) for x in entries]
    if _is_photo(images):
        return [Entry(images, images.name, label)]
    data = read_data_set(images, file_column=columns[0], label_column="none")
    return [replace(x, label=label) for x in data.photos]


def two_classes_or_more(images: Path, columns: Columns) -> list[Entry]:
    entries = labelled_photos(images, columns, expect_bare=True)
    if len({entry.label for entry in entries}) < 2:
        raise ValueError(
            f"`images` must have two classes or more. Received: {entries[0].label!r} in {images}"
        )
    return entries


def check_same_classes(held: BundleFolder, entries: Sequence[Entry]) -> None:
    """A folder keeps its lessons, so `create` would mix the classes of two sets of photos."""
    given = {spelling(str(entry.label)) for entry in entries}
    if others := [label for label in held.lessons.labels if spelling(label) not in given]:
        raise ValueError(
            f"{held.folder} has lessons for other classes: {listed(list(map(repr, others)))}. "
            "Choose another folder, delete those with `teach --forget`, or add to it with `teach`"
        )


def teach_entries(
    bundle: BundleFolder, entries: Sequence[Entry], region: Region | None, threads: int | None
) -> None:
    photos = [teacher.Photo(x.path, x.label or "", region) for x in _copies_together(entries)]
    before = bundle.classes
    pools = partial(open_pool, threads=threads if len(photos) > 1 else 1)
    heads, given = teacher.teach(bundle.folder, photos, pools)
    stored = "1 lesson" if len(given) == 1 else f"{len(given)} lessons"
    logger.info("Stored %s in %s. Each keeps a copy of its picture", stored, bundle.folder)
    warn_of_lessons(heads, given)
    if heads.manifest.labels != before and is_calibrated(bundle):
        logger.info("The stored figures are from before these classes. `calibrate` renews them")


def unlabelled_photos(images: Path, file_column: str | None, region: Region | None) -> list[Path]:
    """One of each set of near copies, such as a still scene's frames, and no more than are kept."""
    data = read_data_set(images, file_column=file_column, label_column="none")
    entries = [entry for entry in data.photos if entry.split in (None, "train")]
    if not entries:
        raise ValueError(f"`unlabelled` has only photos that are set aside. Received: {images}")
    entries = [entries[i] for i in spread_evenly(len(entries), _MOST_COMPARED)]
    paths, recent = [], deque[np.ndarray](maxlen=_RECENT)
    for entry in track(entries, "Comparing photos"):
        with suppress(ImageError):  # Labelling it will say why.
            thumbnail = _thumbnail(entry.path, region)
            if any(np.abs(thumbnail - earlier).max() < _SAME_SCENE for earlier in recent):
                continue
            recent.append(thumbnail)
        paths.append(entry.path)
    if len(paths) < len(entries):
        logger.info("Left out %d near copies of other photos", len(entries) - len(paths))
    if len(paths) > MAX_UNLABELLED:
        logger.info("A bundle keeps %d unlabelled photos, so that many are taken", MAX_UNLABELLED)
    return [paths[i] for i in spread_evenly(len(paths), MAX_UNLABELLED)]


def _thumbnail(path: Path, region: Region | None) -> np.ndarray:
    """At a mean of 1, since a change of light makes no new photo."""
    image = load_image(path, min_side=side_to_decode(region or WHOLE, _THUMBNAIL))
    part = crop(image, region) if region else image
    pixels = (
        np.asarray(part.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX), np.float32) + 16
    )
    return pixels / pixels.mean()


def teach_unlabelled(
    bundle: BundleFolder, paths: Sequence[Path], region: Region | None, threads: int | None
) -> None:
    pools = partial(open_pool, threads=threads)
    count = teacher.store_unlabelled(bundle.folder, paths, region, pools)
    logger.info("Stored the features of %d new photos without labels, and no pictures", count)


def known_photos(bundle: BundleFolder, images: Path, columns: Columns) -> list[tuple[Path, int]]:
    """The photos of a classifier's own classes, each with its class."""
    manifest, names = bundle.manifest, bundle.manifest.classes
    teacher.check_teachable(bundle, supplying=True)
    if not names:
        raise ValueError(
            f"{bundle.folder} holds an embedding model, which needs no `known`: teach it the photos"
        )
    entries = labelled_photos(images, columns)
    try:
        classes = class_indices(entries, manifest.labels, manifest.num_outputs)
    except ValueError as error:
        raise ValueError(f"{images}: {error}") from error
    found = [(x.path, y) for x, y in zip(entries, classes, strict=True) if y is not None]
    if not found:
        raise ValueError(
            f"`known` must hold photos of the model's classes: {listed(list(map(repr, names)))}. "
            f"Received: {images}"
        )
    if missing := sorted(set(range(len(names))) - {index for _, index in found}):
        logger.warning(
            "%s has no photo of %s. Those classes stay, but a lesson may take their frames, and "
            "`unknown` is None for them",
            *(images, listed([repr(names[x]) for x in missing])),
        )
    return found


def gives_features(bundle: BundleFolder) -> bool:
    """The edge file of an earlier release gives none."""
    engine = open_engine(bundle, DEFAULT_RUNTIME, 1, only=[None])
    return bool(feature_width(engine, bundle.manifest.model))


def supply_classes(bundle: BundleFolder, photos: Sequence[tuple[Path, int]]) -> None:
    """Stores each network's features for `photos`, in the place of any that it had."""
    manifest, ids = bundle.manifest, {path: photo_id(path) for path, _ in photos}
    record = bundle.training_record(manifest.networks) or PhotoRecord()
    known = [KnownPhoto(path, index, ids[path] not in record.trained_on) for path, index in photos]
    # On record, or calibrating on the same photos would take them for fresh ones.
    features = class_features(
        bundle,
        [x for x in manifest.weight_sets if x is not manifest.frozen],
        known,
        recorded=set(ids.values()),
    )
    if manifest.model not in features:
        raise ValueError(f"None of the {len(photos)} photos could be read")
    teacher.supply_known(bundle, features)


def photos_to_forget(images: Path) -> list[Path]:
    if not images.exists():
        raise ValueError(f"There is no such photo or folder. Received: images={images}")
    if not (found := list(find_inputs(images)) if images.is_dir() else [images]):
        raise ValueError(f"{images} holds no photo")
    return found


def labelled_photos(images: Path, columns: Columns, *, expect_bare: bool = False) -> list[Entry]:
    hint = ". If all are of one class, name it with --label"
    if _is_photo(images):
        raise ValueError(f"A single photo needs its class, as --label. Received: {images}")
    data = read_data_set(images, file_column=columns[0], label_column=columns[1])
    check_labelled(data, hint)
    usable = [x for x in data.photos if x.split in (None, "train")]
    if len(usable) < len(data.photos):
        logger.info("Taking the %d images of the train split", len(usable))
    if bare := [x.name for x in usable if not x.label]:
        level = logging.INFO if expect_bare else logging.WARNING
        logger.log(level, "No lesson for %d images with no label, such as %s", len(bare), bare[0])
    if len(bare) == len(usable):
        raise ValueError(f"{images} has no labelled image in a train split")
    return [entry for entry in usable if entry.label]


def _copies_together(entries: Sequence[Entry]) -> list[Entry]:
    """Neighbours are left out together, and a copy that stayed in would vouch for its twin."""
    groups = defaultdict(list)
    for entry, group in zip(entries, copy_groups(entries, photo_ids(entries)), strict=True):
        groups[group].append(entry)
    photos = Counter(entry.label for entry in entries)
    views = Counter(label for x in groups.values() for label in dict.fromkeys(y.label for y in x))
    if alike := [x for x in photos if views[x] < min(photos[x], ENOUGH_PHOTOS)]:
        logger.warning(
            'Near copies, such as frames of a still scene, teach little and make "unknown" refuse '
            "most new views. Teach photos that differ, or `calibrate` on some. Different views: %s",
            listed([f"{x!r} has {views[x]} in {photos[x]} photos" for x in alike]),
        )
    return [entry for group in groups.values() for entry in group]


def _own_spellings(bundle: BundleFolder, entries: Sequence[Entry]) -> dict[str, str]:
    """Each label as the model names it. Numbers count its classes only if all in a list can."""
    names, texts = bundle.manifest.classes, list({str(x.label): None for x in entries})
    matches = match_labels(texts, names, len(names)) if names else {}
    found = {text: names[x[0]] for text, x in matches.items() if len(x) == 1}
    counts = entries[0].line is not None and len(found) == len(texts)
    found = {text: x for text, x in found.items() if x != text and (counts or not text.isdecimal())}
    if found:
        told = listed([f"{text!r} for {name!r}" for text, name in found.items()])
        logger.warning("Labels are taken for the model's own classes: %s", told)
    return {text: found.get(text, text) for text in texts}


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()

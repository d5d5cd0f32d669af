"""Which photos of a data set suit a purpose, and which are copies of one another.

The photos to hold out are the same each time, and are never drawn without their copies.
"""

import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from keras_janus.core.photo_record import PhotoRecord, photo_id
from keras_janus.core.terminal import track
from keras_janus.core.threads import resolve_threads
from keras_janus.datasets.entries import Entry, Split
from keras_janus.media.images import load_image

logger = logging.getLogger("keras_janus")

Purpose = Literal["training", "distilling", "calibrating", "evaluating"]
T = TypeVar("T")
_Key = Callable[[Entry], str | None]
_LABEL: _Key = attrgetter("label")

MIN_DISTILLED = 8
ENOUGH_MEASURED = 100  # With fewer photos, an agreement near 90% may be 6 points off or more.
_LEAST_MEASURED, _MOST_MEASURED, _MOST_CALIBRATED = 4, 300, 400
_UNLABELLED = re.compile(r"unlabell?ed.*[/\\]", re.IGNORECASE)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 400
_NAMES = {"train": "train", "val": "validation", "test": "test"}

# What tools add to the name of a photo that they augment.
_AUGMENTED = re.compile(
    r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]{6,}$"  # Roboflow
    r"|^.+_original_(?=.+_[0-9a-f-]{36}$)|\.\w{3,4}_[0-9a-f-]{36}$"  # Augmentor
    r"|[ _.-](aug|augmented|flip|flipped|mirrored|rot|rotated)[ _-]?\d{0,3}$"
    r"|^(aug|augmented)[ _-](\d+[ _-](?=\D))?",
    re.IGNORECASE,
)
_MOST_DECODED, _MOST_DECODED_BYTES = 10_000, 2_000_000_000
_SIDE = 8
_MOST_LEVELS, _MOST_OF_CONTRAST = 1.5, 0.15  # How far two copies' thumbnails are apart, as RMS.
_CHUNK = 256


@dataclass(frozen=True)
class Selection:
    """The `photos` to work on, and for the two kinds of training those `held_out` to measure on.

    Attributes:
        seen: How many of the photos to measure on the model has learned from.
        record: The model's record once it is trained on `photos`, its earlier one included.
        ids: Each file's `photo_id`, for the two kinds of training.
        copies: How many of the photos repeat another.
        distinct: How many are held out, if copies count once.
    """

    photos: list[Entry]
    held_out: list[Entry] = field(default_factory=list)
    seen: int = 0
    record: PhotoRecord | None = None
    ids: dict[Path, int] = field(default_factory=dict)
    copies: int = 0
    distinct: int = 0


class Known(NamedTuple):
    """An identified photo. Copies share a `group`, and a model has `seen` all of it or none."""

    number: int
    entry: Entry
    id: int
    group: int
    seen: bool


def select(
    source: Path, entries: Sequence[Entry], purpose: Purpose, record: PhotoRecord | None
) -> Selection:
    """See `DataSet.select`."""
    if purpose in ("distilling", "calibrating"):  # Agreement needs no labels.
        spare = {x for x in _of(entries, "other") if _UNLABELLED.search(x.name)}
        entries = [replace(x, split="train", label=None) if x in spare else x for x in entries]
    if strays := _of(entries, "other"):
        logger.warning("Left out %d images in no split, such as %s", len(strays), strays[0].name)
    if purpose in ("training", "distilling") and not _of(entries, None, "train"):
        raise ValueError(f"{source} must have a train split. Give the folder of the one to use")
    found = _PURPOSES[purpose](entries, record)
    if found.seen:
        logger.warning(
            "The model was trained on %d of the %d images to measure on, so the figures are "
            "overestimates. Give it photos that it has not seen",
            found.seen,
            len(found.held_out or found.photos),
        )
    return found


def _training(entries: Sequence[Entry], record: PhotoRecord | None) -> Selection:
    known = _identified([x for x in _of(entries, None, "train", "val", "test") if x.label], record)
    training, held_out = _apart(known)
    held_out = held_out or _drawn(_tenth_of_each_class, training)
    training = _in_turns(_without(training, held_out))
    return _trained(known, training, held_out, _in_turns(held_out), record)


def _distilling(entries: Sequence[Entry], record: PhotoRecord | None) -> Selection:
    if (count := len(_of(entries, None, "train", "val"))) < MIN_DISTILLED:
        raise ValueError(f"Distilling needs at least {MIN_DISTILLED} images. Received: {count}")
    known = _identified([replace(x, label=None) for x in entries if x.split != "other"], record)
    training, given = _apart(known)
    # First come those that `finetune` 0.2.0 held out of class folders. Its models have no record,
    # and a student is then still measured on photos that they never saw.
    training = _in_turns(training, lambda x: x.path.parent.name, offset=0.5)
    earlier = {x.group for x in training if record and x.id in record.held_out and not x.seen}
    if 2 * sum(x.group in earlier for x in training) > len(training):
        earlier = set()  # These are the held-out photos themselves, and something must be learned.
    tenth = min(max(round(0.1 * len(training)), _LEAST_MEASURED), _MOST_MEASURED)

    def draw(photos: Sequence[Known]) -> list[Known]:
        drawn = given + [x for x in photos if x.group in earlier]
        # Photos that the model has seen are the last resort.
        for seen, enough in ((False, ENOUGH_MEASURED), (True, _LEAST_MEASURED)):
            if len(drawn) < enough:
                rest = _without(photos, drawn)
                alike = [x for x in rest if x.seen == seen]
                drawn += _leading_groups(alike, tenth - len(drawn), len(rest) - 1)
        return drawn

    if not (held_out := _drawn(draw, training)):
        raise ValueError("Distilling needs different images. Received only copies of one")
    unseen = [x for x in held_out if not x.seen]
    measured = _in_turns(unseen if len(unseen) >= _LEAST_MEASURED else held_out)[:_MOST_MEASURED]
    return _trained(known, _without(training, held_out), held_out, measured, record)


def _calibrating(entries: Sequence[Entry], record: PhotoRecord | None) -> Selection:
    usable = _of(entries, None, "train", "val") or _of(entries, "test")
    seen = {x.entry for x in _identified(usable, record) if x.seen} if record else set()
    unseen = [entry for entry in usable if entry not in seen]
    photos = next((x for x in (_of(unseen, "val"), unseen) if len(x) >= _LEAST_MEASURED), usable)
    if len(photos) < ENOUGH_MEASURED and photos == _of(unseen, "val"):
        # Without a record, the model may have been trained elsewhere on the labelled ones.
        spare = [x for x in _of(unseen, "train") if record or not x.label]
        places = spread_evenly(len(spare), _MOST_CALIBRATED - len(photos))
        photos = photos + [spare[place] for place in places]
    _say("Calibrating on", photos)
    if seen and photos is unseen:
        logger.info("Skipping %d images that the model was trained on, or copies", len(seen))
    return Selection(photos, seen=len(seen) if photos is usable else 0)


def _evaluating(entries: Sequence[Entry], record: PhotoRecord | None) -> Selection:
    splits = [found for split in ("test", "val") if (found := _of(entries, split))]
    labelled = [found for found in splits if any(entry.label for entry in found)]
    photos = [*labelled, *splits, _of(entries, None, "train")][0]
    _say("Evaluating on", photos)
    seen = sum(id_ in record.trained_on for id_ in photo_ids(photos)) if record else 0
    return Selection(photos, seen=seen)


_PURPOSES = {
    "training": _training,
    "distilling": _distilling,
    "calibrating": _calibrating,
    "evaluating": _evaluating,
}


def _of(entries: Sequence[Entry], *splits: Split | None) -> list[Entry]:
    return [entry for entry in entries if entry.split in splits]


def _without(photos: Sequence[Known], others: Sequence[Known]) -> list[Known]:
    numbers = {other.number for other in others}
    return [photo for photo in photos if photo.number not in numbers]


def _identified(entries: Sequence[Entry], record: PhotoRecord | None) -> list[Known]:
    ids = photo_ids(entries)
    rows = list(zip(entries, ids, copy_groups(entries, ids), strict=True))
    seen = {group for _, id_, group in rows if record and id_ in record.trained_on}
    return [Known(number, *row, row[2] in seen) for number, row in enumerate(rows)]


def _drawn(draw: Callable[[Sequence[Known]], list[Known]], photos: Sequence[Known]) -> list[Known]:
    """Those that `draw` holds out. If all are too alike for that, only equal files are copies."""
    if held_out := draw(photos):
        return held_out
    if held_out := draw([photo._replace(group=-photo.id) for photo in photos]):
        logger.warning(
            "The held-out images are near copies of those trained on, so the figures are "
            "overestimates"
        )
    return held_out


def _apart(known: Sequence[Known]) -> tuple[list[Known], list[Known]]:
    """The train and validation splits, with no photo of the first in another split.

    A copy leaves the train split, unless its class would lose half of its photos there.
    """
    training = [x for x in known if x.entry.split in (None, "train")]
    others = {x.group for x in known if x.entry.split in ("val", "test")}
    shared = [x for x in training if x.group in others]
    sizes, losses = (Counter(x.entry.label for x in each) for each in (training, shared))
    leaving = [x for x in shared if 2 * losses[x.entry.label] < sizes[x.entry.label]]
    training = _without(training, leaving)
    if leaving:
        logger.warning(
            "Left out %d training images that are copies of validation or test images, such as %s",
            len(leaving),
            leaving[0].entry.name,
        )
    if staying := _without(shared, leaving):
        logger.warning(
            "%d training images, such as %s, have copies among the validation or test images. "
            "Those copies are not held out, and a test on them will overestimate",
            len(staying),
            staying[0].entry.name,
        )
    trained = {x.group for x in staying}
    return training, [x for x in known if x.entry.split == "val" and x.group not in trained]


def _trained(
    known: Sequence[Known],
    training: Sequence[Known],
    held_out: Sequence[Known],
    measured: Sequence[Known],
    earlier: PhotoRecord | None,
) -> Selection:
    photos, measured_on = ([x.entry for x in each] for each in (training, measured))
    _say("Training on", photos)
    _say("Holding out", [x.entry for x in held_out])
    record = PhotoRecord(*(frozenset(x.id for x in each) for each in (training, held_out)))
    return Selection(
        photos,
        measured_on,
        seen=sum(x.seen for x in measured),
        record=record.after(earlier),
        ids={x.entry.path: x.id for x in known},
        copies=len(known) - len({x.group for x in known}),
        distinct=len({x.group for x in measured}),
    )


def _say(action: str, photos: Sequence[Entry]) -> None:
    splits = {entry.split for entry in photos}
    if names := [name for split, name in _NAMES.items() if split in splits]:
        which = " and ".join(names) + " split" + "s" * (len(names) > 1)
        logger.info("%s %d images of the %s", action, len(photos), which)


def _tenth_of_each_class(photos: Sequence[Known]) -> list[Known]:
    """By choice those that the model has not seen. Every class keeps a photo to train on."""
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(photos))
    labels = Counter(group for group, _ in {(x.group, x.entry.label) for x in photos})
    held_out = []
    for members in _shuffled(photos):
        # A photo with two labels has no right answer to be measured by.
        plain = sorted((x for x in members if labels[x.group] == 1), key=lambda x: x.seen)
        held_out += _leading_groups(plain, max(round(share * len(members)), 1), len(members) - 1)
    return held_out


def _leading_groups(photos: Sequence[Known], count: int, most: int) -> list[Known]:
    """The first of `photos` with their copies: `count` or just over, and no more than `most`."""
    groups = defaultdict(list)
    for photo in photos:
        groups[photo.group].append(photo)
    taken: list[Known] = []
    for members in groups.values():
        # Near-identical frames may make one group of most of a class, which must be trained on.
        if len(taken) < count and len(taken) + len(members) <= min(most, count + (most + 1) // 2):
            taken += members
    return taken


def _in_turns(photos: Sequence[Known], key: _Key = _LABEL, offset: float = 0) -> list[Known]:
    """Shuffled, and through the classes in turns, so that any start of it has them all."""
    classes = _shuffled(photos, key)
    ranked = (((n + offset) / len(each), x) for each in classes for n, x in enumerate(each))
    return [photo for _, photo in sorted(ranked, key=lambda pair: pair[0])]


def _shuffled(photos: Sequence[Known], key: _Key = _LABEL) -> list[list[Known]]:
    classes = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(photos)).tolist():
        classes[key(photos[index].entry)].append(photos[index])
    return list(classes.values())


def spread_evenly(count: int, limit: int) -> list[int]:
    """Up to `limit` of the numbers under `count`."""
    return [int(place) for place in np.linspace(0, count - 1, min(count, limit))]


def photo_ids(entries: Sequence[Entry]) -> list[int]:
    return _for_each(photo_id, entries, "Identifying photos")


def copy_groups(entries: Sequence[Entry], ids: Sequence[int]) -> list[int]:
    """A number for each entry, which it shares with its copies.

    Those are the same file, an augmented version by its name, or, in the same class, the same
    picture saved again, resized, mirrored or turned.
    """
    leaders = list(range(len(entries)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    names = [(x.split, x.label or x.path.parent, _AUGMENTED.sub("", x.path.stem)) for x in entries]
    versions = {name for name, x in zip(names, entries, strict=True) if name[2] != x.path.stem}
    by_name = [name if name in versions else index for index, name in enumerate(names)]
    for one, other in (*_equal(ids), *_equal(by_name), *_alike(entries)):
        leaders[leader(one)] = leader(other)
    return [leader(index) for index in range(len(entries))]


def _equal(keys: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    first: dict[Hashable, int] = {}
    return ((i, first[key]) for i, key in enumerate(keys) if first.setdefault(key, i) != i)


def _alike(entries: Sequence[Entry]) -> Iterator[tuple[int, int]]:
    sizes = (x.path.stat().st_size for x in entries if os.path.isfile(x.path))  # noqa: PTH113
    if len(entries) > _MOST_DECODED or sum(sizes) > _MOST_DECODED_BYTES:
        logger.info("The set is large, so its pictures are not compared, only its files and names")
        return
    thumbnails = _for_each(_thumbnail, entries, "Comparing photos")
    classes: dict[str | None, dict[int, np.ndarray]] = defaultdict(dict)
    for index, (entry, thumbnail) in enumerate(zip(entries, thumbnails, strict=True)):
        if thumbnail is not None:
            classes[entry.label][index] = thumbnail
    for members in classes.values():
        indices = list(members)
        for one, other in _near(np.array(list(members.values()), np.float64)):
            yield indices[one], indices[other]


def _near(thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs each thumbnail with the first that is close to it, however that is turned."""
    own = _signatures(thumbnails)
    contrast = thumbnails[..., 0].std(axis=(1, 2))
    limits = own.shape[1] * np.minimum(_MOST_OF_CONTRAST * contrast, _MOST_LEVELS) ** 2 + 1e-6
    squares = (own**2).sum(axis=1)
    for side in (thumbnails, thumbnails[:, ::-1]):
        for turns in range(4):
            turned = _signatures(np.rot90(side, turns, (1, 2)))
            for start in range(0, len(own), _CHUNK):
                rows, stop = slice(start, start + _CHUNK), start + _CHUNK
                distances = squares[rows, None] + squares[:stop] - 2 * own[rows] @ turned[:stop].T
                close = distances <= limits[rows, None]
                for row in np.flatnonzero(close.any(axis=1)):
                    yield start + int(row), int(close[row].argmax())


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """The brightness of each cell, and the colour of each quarter, which JPEG keeps less well."""
    count, half = len(thumbnails), _SIDE // 2
    colours = thumbnails[..., 1:].reshape(count, 2, half, 2, half, 2).mean(axis=(2, 4))
    return np.hstack([thumbnails[..., 0].reshape(count, -1), colours.reshape(count, -1)])


def _thumbnail(path: Path) -> np.ndarray | None:
    try:
        image = load_image(path, min_side=8 * _SIDE)
    except (ValueError, ImportError):  # A clip, or a bad file that its reader will report.
        return None
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("YCbCr"))


def _for_each(read: Callable[[Path], T], entries: Sequence[Entry], title: str) -> list[T]:
    paths = [entry.path for entry in entries]
    with ThreadPoolExecutor(resolve_threads(None)) as pool:
        # A chunk at a time, so that Ctrl-C does not wait for all the rest.
        chunks = (pool.map(read, paths[i : i + _CHUNK]) for i in range(0, len(paths), _CHUNK))
        results = itertools.chain.from_iterable(chunks)
        return [next(results) for _ in track(paths, title)]

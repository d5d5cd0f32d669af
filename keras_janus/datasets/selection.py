"""Which photos of a data set suit a purpose."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from keras_janus.core.photo_record import PhotoRecord
from keras_janus.datasets.copies import copy_groups, photo_ids
from keras_janus.datasets.entries import Entry, Split
from keras_janus.datasets.holding_out import (
    Known,
    held_out_first,
    in_turns,
    leading_groups,
    tenth_of_each_class,
)

logger = logging.getLogger("keras_janus")

Purpose = Literal["training", "distilling", "calibrating", "evaluating"]

MIN_DISTILLED = 8
_MOST_MEASURED = 300
_NAMES = {"train": "train", "val": "validation", "test": "test"}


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


def select(
    source: Path, entries: Sequence[Entry], purpose: Purpose, record: PhotoRecord | None, least: int
) -> Selection:
    """See `DataSet.select`."""
    if strays := _of(entries, "other"):
        logger.warning("Left out %d images in no split, such as %s", len(strays), strays[0].name)
    if purpose in ("training", "distilling") and not _of(entries, None, "train"):
        raise ValueError(f"{source} must have a train split. Give the folder of the one to use")
    found = _PURPOSES[purpose](entries, record, least)
    if found.seen:
        logger.warning(
            "The model was trained on %d of the %d images to measure on, which flatters the "
            "figures. Give it photos that it has not seen",
            found.seen,
            len(found.held_out or found.photos),
        )
    return found


def _training(entries: Sequence[Entry], record: PhotoRecord | None, _least: int) -> Selection:
    known = _identified([x for x in _of(entries, None, "train", "val", "test") if x.label], record)
    training, held_out = _apart(known)
    held_out = held_out or _drawn(tenth_of_each_class, training)
    return _trained(
        known, in_turns(_without(training, held_out)), held_out, in_turns(held_out), record
    )


def _distilling(entries: Sequence[Entry], record: PhotoRecord | None, least: int) -> Selection:
    if (count := len(_of(entries, None, "train", "val"))) < MIN_DISTILLED:
        raise ValueError(f"Distilling needs at least {MIN_DISTILLED} images. Received: {count}")
    known = _identified([replace(x, label=None) for x in entries if x.split != "other"], record)
    training, given = _apart(known)
    training = held_out_first(training)
    earlier = {x.group for x in training if record and x.id in record.held_out and not x.seen}
    if 2 * sum(x.group in earlier for x in training) > len(training):
        earlier = set()  # These are the held-out photos themselves, and something must be learned.
    tenth = min(max(round(0.1 * len(training)), least), _MOST_MEASURED)

    def draw(photos: Sequence[Known]) -> list[Known]:
        drawn = given + [x for x in photos if x.group in earlier]
        # Photos that the model has seen are the last resort.
        for seen in (False, True):
            if len(drawn) < least or not (seen or given or earlier):
                rest = _without(photos, drawn)
                alike = [x for x in rest if x.seen == seen]
                drawn += leading_groups(alike, tenth - len(drawn), len(rest) - 1)
        return drawn

    if not (held_out := _drawn(draw, training)):
        raise ValueError("Distilling needs different images. Received only copies of one")
    unseen = [x for x in held_out if not x.seen]
    measured = in_turns(unseen if len(unseen) >= least else held_out)[:_MOST_MEASURED]
    return _trained(known, _without(training, held_out), held_out, measured, record)


def _calibrating(entries: Sequence[Entry], record: PhotoRecord | None, least: int) -> Selection:
    usable = _of(entries, None, "train", "val") or _of(entries, "test")
    seen = {x.entry for x in _identified(usable, record) if x.seen} if record else set()
    unseen = [entry for entry in usable if entry not in seen]
    photos = next((x for x in (_of(unseen, "val"), unseen) if len(x) >= least), usable)
    _say("Calibrating on", photos)
    if seen and photos is unseen:
        logger.info("Passing over %d images that the model was trained on, or copies", len(seen))
    return Selection(photos, seen=len(seen) if photos is usable else 0)


def _evaluating(entries: Sequence[Entry], record: PhotoRecord | None, _least: int) -> Selection:
    splits = [found for split in ("test", "val") if (found := _of(entries, split))]
    labelled = [found for found in splits if any(entry.label for entry in found)]
    photos = [*labelled, *splits, _of(entries, None, "train")][0]
    _say("Evaluating on", photos)
    seen = sum(id_ in record.trained_on for id_ in photo_ids(photos)) if record else 0
    return Selection(photos, seen=seen)


_PURPOSES: dict[Purpose, Callable[[Sequence[Entry], PhotoRecord | None, int], Selection]] = {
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
            "The held-out images are near copies of those trained on, which flatters the figures"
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
            "Those copies are not held out, and will flatter any test on them",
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

"""How well each class is told from the others, and what is wrong with the lessons."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.quality import share_interval
from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    ENOUGH_PHOTOS,
    Discriminant,
    SmallDiscriminant,
)
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.teacher import MOST_NAMED, Photo

logger = logging.getLogger("keras_janus")


def class_report(heads: Heads) -> list[dict[str, Any]]:
    """A row for each class that has photos. `recall` is None without a second photo or class."""
    lessons = Counter(lesson.label for lesson in heads.lessons.lessons)
    if not (head := heads.by_role.get(heads.manifest.model.role)):
        return []
    rows, classes = [], np.unique(head.truths).tolist()
    for index in classes:
        guesses = head.guesses[head.truths == index]
        tried = min(len(guesses), len(classes)) > 1
        mistakes = Counter(guesses[(guesses >= 0) & (guesses != index)].tolist()).most_common(1)
        rows.append(
            {
                "label": (label := _name(heads, index)),
                "index": index,
                "lessons": lessons[label],
                "photos": len(guesses),
                "recall": float(np.mean(guesses == index)) if tried else None,
                "taken_for": _name(heads, mistakes[0][0]) if mistakes else None,
            }
        )
    return rows


def cascade_report(bundle: BundleFolder, heads: Heads) -> dict[str, Any] | None:
    """The default cascade's figures by cross-validation, if the bundle has one.

    `accuracy` and its 95% `accuracy_interval` are on the lessons, and None without any.
    """
    cascade, frozen = heads.calibration(read_calibration(bundle)).default, bundle.manifest.frozen
    if not (
        cascade and frozen and isinstance(head := heads.by_role[frozen.role], SmallDiscriminant)
    ):
        return None
    top1, labelled = cascade.top1, int(head.tests)
    seen, share = set(head.groups.tolist()), cascade.share or 0.0
    if len(bundle.unlabelled) and heads.threshold(cascade.second.level) is not None:
        # The photos that seemed unknown were left out, and such frames always get a second pass.
        share += (1 - share) * (1 - DEFAULT_KNOWN_SHARE)
    return {
        "variant": frozen.name,
        "accuracy": top1,
        "accuracy_interval": None if top1 is None else list(share_interval(top1, labelled, 1.96)),
        "agreement": cascade.agreement,
        "second_share": share,
        "mean_cost": replace(cascade, share=share).mean_cost,
        "lessons": len(bundle.lessons.lessons),
        "unlabelled": len(bundle.unlabelled),
        "unlabelled_used": len(head.truths) - len(bundle.lessons.lessons),
        "classes_without_photos": [x for n, x in enumerate(bundle.classes) if n not in seen],
    }


def warn_of_lessons(heads: Heads, given: Mapping[str, Photo]) -> None:
    """Of the lessons just `given`, by picture, and of their classes."""
    head, lessons = heads.by_role[heads.manifest.model.role], heads.lessons.lessons
    first = len(head.truths) - len(lessons)
    rows = {first + n: given[x.picture] for n, x in enumerate(lessons) if x.picture in given}
    odd = [row for row in rows if head.contradicts[row]]
    for row in odd[:MOST_NAMED]:
        logger.warning(
            "%s is taught as %r, but looks like the photos of %r. If that label is wrong, teach "
            "it again with the right one",
            rows[row],
            *(_name(heads, x[row]) for x in (head.truths, head.guesses)),
        )
    if odd[MOST_NAMED:]:
        logger.warning("So do %d more lessons look like another class", len(odd) - MOST_NAMED)
    counts = np.bincount(head.truths)
    if thin := [x for x in np.unique(head.truths[list(rows)]) if counts[x] < ENOUGH_PHOTOS]:
        logger.warning(
            "Too few photos: %s. A class needs %d, and does best from 8 that differ",
            listed([f"{_name(heads, x)!r} has {counts[x]}" for x in thin]),
            ENOUGH_PHOTOS,
        )
    _warn_of_first_networks(heads, head)


def listed(texts: Sequence[str]) -> str:
    rest = len(texts) - MOST_NAMED
    return ", ".join(texts[:MOST_NAMED]) + f" and {rest} more" * (rest > 0)


def _warn_of_first_networks(heads: Heads, own: Discriminant) -> None:
    for network in heads.manifest.networks:
        head = heads.by_role.get(network.role, own)
        if network.is_separate and head is not own and head.bands.any():
            names = listed([repr(_name(heads, x)) for x in np.flatnonzero(head.bands).tolist()])
            logger.info("In a cascade, %s passes on the frames that may be %s", network, names)


def _name(heads: Heads, index: int) -> str:
    return heads.manifest.labels[index] if heads.manifest.labels else str(index)

"""Drawing the photos to hold out, the same each time, and never without their copies."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_janus.datasets.entries import Entry

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 400


class Known(NamedTuple):
    """An identified photo. Copies share a `group`, and a model has `seen` all of it or none."""

    number: int
    entry: Entry
    id: int
    group: int
    seen: bool


def tenth_of_each_class(photos: Sequence[Known]) -> list[Known]:
    """By choice those that the model has not seen. Every class keeps a photo to train on."""
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(photos))
    labels = Counter(group for group, _ in {(x.group, x.entry.label) for x in photos})
    held_out = []
    for members in _shuffled(photos, _label):
        # A photo with two labels has no right answer to be measured by.
        plain = sorted((x for x in members if labels[x.group] == 1), key=lambda x: x.seen)
        held_out += leading_groups(plain, max(round(share * len(members)), 1), len(members) - 1)
    return held_out


def leading_groups(photos: Sequence[Known], count: int, most: int) -> list[Known]:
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


def in_turns(photos: Sequence[Known]) -> list[Known]:
    """Shuffled, and through the classes in turns, so that any start of it has them all."""
    return _interleaved(_shuffled(photos, _label), 0)


def held_out_first(photos: Sequence[Known]) -> list[Known]:
    """Shuffled, beginning with those that `finetune` 0.2.0 held out of class folders.

    Its models have no record, and a student is then still measured on photos that they never saw.
    """
    return _interleaved(_shuffled(photos, lambda x: x.entry.path.parent.name), 0.5)


def _label(photo: Known) -> str | None:
    return photo.entry.label


def _shuffled(photos: Sequence[Known], key: Callable[[Known], str | None]) -> list[list[Known]]:
    classes = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(photos)).tolist():
        classes[key(photos[index])].append(photos[index])
    return list(classes.values())


def _interleaved(classes: Sequence[Sequence[Known]], offset: float) -> list[Known]:
    ranked = (((n + offset) / len(each), x) for each in classes for n, x in enumerate(each))
    return [photo for _, photo in sorted(ranked, key=lambda pair: pair[0])]

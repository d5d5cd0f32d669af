"""A data set's entries, and which of the folders above a photo name its split and its class."""

import functools
import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from keras_janus.datasets.tables import vocabulary, words

logger = logging.getLogger("keras_janus")

# The names from a set's own folder down to one that holds photos.
Folder = tuple[str, ...]
# "other" is in none of a set's splits, and is never used.
Split = Literal["train", "val", "test", "other"]

_SPLITS: dict[Split, frozenset[str]] = {
    "train": vocabulary("train training trainset traindata trainval trn"),
    "val": vocabulary("val valid validation validate validating valset validset dev eval"),
    "test": vocabulary("test tests testing testset testdata tst holdout evaluation"),
    "other": vocabulary("pred predict prediction predictions inference unlabeled unlabelled"),
}
_FILLER = re.compile(r"\d+|sets?|data|dataset|split|images?|imgs?|photos|files|dir|folder")

# As --label-column, it takes the folder that holds a photo for its class, at whatever level.
INNERMOST = "innermost"
_PHOTOS = re.compile(
    r"(jpe?g|png|raw|rgb)?[ _-]?(images?|imgs?|photos?|pictures|pics|frames|data)", re.IGNORECASE
)
_MASKS = re.compile(
    r"(\w+[ _-])?(masks?|labels?|annotations?|segmentations?|ground[ _-]?truth|gt|thumb(nail)?s)",
    re.IGNORECASE,
)
_BATCH = re.compile(
    r"(batch|day|week|session|sitting|set|run|cam|camera|take|lot|shoot|site|shift|round|folder"
    r"|video|clip|seq|scan|trial|fold|phone)([ _-]?\d+|[ _-][a-z])"
    r"|(19|20)\d\d([ _.-]?\d\d){0,2}([ _t-][\d _.-]+)?|\d\d[_.-]\d\d[_.-](19|20)?\d\d"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[ _-]?\d+$")
_SPLIT_DEPTHS = (0, 1, 2, 3, -1)


@dataclass(frozen=True)
class Entry:
    """An image that has not been read yet.

    `name` is as the list has it, or the path within the folder. `line` is None in a folder, and
    `split` in a set that has no splits.
    """

    path: Path
    name: str
    label: str | None = None
    line: int | None = None
    split: Split | None = None


@functools.lru_cache(maxsize=4096)
def split_named(name: str, *, loosely: bool = False) -> Split | None:
    """The split that `Train` or `test_set` names. Loosely, `seg_train` and `test tube` name one."""
    found = {word for word in words(name) if not _FILLER.fullmatch(word)}
    splits = [split for split, names in _SPLITS.items() if found & names]
    return splits[0] if len(splits) == 1 and (loosely or len(found) == 1) else None


def folder_splits(folders: Collection[Folder]) -> dict[Folder, tuple[Split | None, Folder]]:
    """Each folder's split, and its path without the names that say so."""
    for depth in _SPLIT_DEPTHS:
        if splits := _splits_at(folders, depth):
            break
    else:
        return {folder: (None, folder) for folder in folders}
    # Beside `train/`, a folder is in no split. A class that is not divided is all for training.
    on_top = depth >= 0 and len({f[:depth] for f in folders if _at(f, depth) in splits}) == 1
    rest: Split = "other" if on_top and "train" in splits.values() else "train"
    found: dict[Folder, tuple[Split | None, Folder]] = {}
    children = _children(folders)
    for folder in folders:
        name = _at(folder, depth)
        if name in splits:
            place = depth % len(folder)
            below = folder[place + 1 :]
            # Neither test/images/ nor the train/train/ of an unpacked archive is a class.
            if children[folder[: place + 1]] == set(below[:1]) and below:
                below = below[below[0] == name or bool(_PHOTOS.fullmatch(below[0])) :]
            found[folder] = splits[name], (*folder[: 0 if on_top else place], *below)
        else:
            found[folder] = rest, folder
    return found


def _at(folder: Folder, depth: int) -> str:
    return folder[depth] if -len(folder) <= depth < len(folder) else ""


def _splits_at(folders: Collection[Folder], depth: int) -> dict[str, Split]:
    """The names at `depth` that are splits. `train` beside `car` and `bus` is a class."""
    names = {_at(folder, depth) for folder in folders} - {""}
    loose = {name: split for name in names if (split := split_named(name, loosely=True))}
    plain = {name: split for name, split in loose.items() if split_named(name)}
    if not loose:
        return {}
    inside = {_at(f, depth + 1) for f in folders if depth >= 0 and _at(f, depth) in loose} - {""}
    parents = {folder[:depth] for folder in folders if _at(folder, depth) in plain}
    stems = {re.sub(r"(?i)train(ing)?|test(ing)?|val(id(ation)?)?|pred", "", x) for x in loose}
    pairs = {(_at(f, depth), _at(f, depth + 1)) for f in folders if _at(f, depth) in loose}
    shared = [x for x, count in Counter(x for _, x in pairs).items() if count > 1 and x in inside]
    alike = loose if len(stems) == 1 or len(shared) > 1 else plain
    if len(set(alike.values())) > 1 and (2 * len(alike) >= len(names) or len(inside) > 1):
        return alike
    repeats_siblings = len(inside & (names - set(plain))) > 1  # As bolt/, nut/ and test/bolt/.
    alone = names == set(plain) and (bool(inside) or len(parents) > 1)
    return plain if repeats_siblings or alone else {}


def mask_folders(folders: Collection[Folder]) -> set[Folder]:
    """Those such as `masks/` beside `images/`."""
    parents = {folder[:-1] for folder in folders if folder and _PHOTOS.fullmatch(folder[-1])}
    return {f for f in folders if f and f[:-1] in parents and _MASKS.fullmatch(f[-1])}


def folder_classes(
    placed: Collection[tuple[Split | None, Folder]], label_column: str | None
) -> tuple[dict[Folder, str | None], str | None]:
    """Each folder's class, and why they may be wrong, if the folders can be read in two ways.

    `placed` is what `folder_splits` found. A class is the name at the level `label_column`, from
    1, or else the innermost that can be one.
    """
    folders = sorted({folder for _, folder in placed})
    level = int(label_column) if label_column and label_column.isdecimal() else 0
    if level and any(len(folder) >= level for folder in folders):
        return {folder: _at(folder, level - 1) or None for folder in folders}, None
    children = _children(folders)
    paths = {
        folder: tuple(x for n, x in enumerate(folder, 1) if not _is_wrapper(folder[:n], children))
        for folder in folders
    }
    ambiguity = None
    if label_column != INNERMOST:
        whole = {folder: _without_batches(path) for folder, path in paths.items()}
        if whole != paths and len({path[-1] for path in whole.values() if path}) > 1:
            example = next("/".join(paths[f]) for f in folders if whole[f] != paths[f])
            logger.info("Subfolders such as %s count as the class above them", example)
            paths = whole
        ambiguity = _ambiguity(
            {(split, paths[folder]) for split, folder in placed if paths[folder]}
        )
    return {folder: path[-1] if path else None for folder, path in paths.items()}, ambiguity


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return children


def _is_wrapper(folder: Folder, children: dict[Folder, set[str]]) -> bool:
    """Whether it is its parent's one subfolder, and is called `images` or as all the others are."""
    if len(children[folder[:-1]]) > 1:
        return False
    if _PHOTOS.fullmatch(folder[-1]):
        return True
    if len(folder) < 2 or len(children[folder[:-2]]) < 2 or _BATCH.fullmatch(folder[-2]):
        return False
    return all(children.get((*folder[:-2], x)) == {folder[-1]} for x in children[folder[:-2]])


def _without_batches(folder: Folder) -> Folder:
    """`bolt/day1` and `bolt/bolt_2` as `bolt`."""
    kept = [
        depth
        for depth, (parent, name) in enumerate(itertools.pairwise(("", *folder)))
        if not _BATCH.fullmatch(name) and not (parent and _NUMBER.sub("", name) == parent)
    ]
    return folder[: kept[-1] + 1] if kept else folder


def _ambiguity(placed: set[tuple[Split | None, Folder]]) -> str | None:
    known = {folder for _, folder in placed}
    classes = sorted(known)
    if inner := [f for f in classes if any(f[:depth] in known for depth in range(1, len(f)))]:
        return (
            f"The subfolder {'/'.join(inner[0])} is inside a folder that has photos too, so it "
            "may be a class of its own or a part of that one"
        )
    # A class that two splits file under different folders is still one class.
    counts = Counter((split, folder[-1]) for split, folder in placed)
    repeated = sorted({folder for split, folder in placed if counts[split, folder[-1]] > 1})
    # In `day1/bolt` and `day2/bolt`, the outer folders can only be batches.
    outer = [_at(folder, -2) for folder in repeated]
    if any(name and not name.isdecimal() and not _BATCH.fullmatch(name) for name in outer):
        example = " and ".join(["/".join(f) for f in repeated if f[-1] == repeated[0][-1]][:2])
        return f"Either level of nested folders such as {example} may be the classes"
    if len(splits := sorted(filter(split_named, {folder[-1] for folder in classes}))) > 1:
        return f"The folders {splits} may be classes or splits"
    return None

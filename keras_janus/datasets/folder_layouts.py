"""Which of the folders above a photo names its split, and which its class."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from keras_janus.datasets.entries import Split, split_named

# The names from a set's own folder down to one that holds photos.
Folder = tuple[str, ...]


class Doubt(NamedTuple):
    """Why the classes may be wrong. A `grave` one rules out training on them."""

    message: str
    grave: bool = False


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_PHOTOS = _names(r"(jpe?g|png|raw|rgb)?[ _-]?(images?|imgs?|photos?|pictures|pics|frames|data)")
_MASKS = _names(
    r"(\w+[ _-])?(masks?|labels?|annotations?|segmentations?|ground[ _-]?truth|gt|thumb(nail)?s)"
)
_BATCH = _names(
    r"(batch|day|week|session|sitting|set|run|cam|camera|take|lot|shoot|site|shift|round|folder"
    r"|video|clip|seq|scan|trial|fold|phone)([ _-]?\d+|[ _-][a-z])"
    r"|(19|20)\d\d([ _.-]?\d\d){0,2}([ _t-][\d _.-]+)?|\d\d[_.-]\d\d[_.-](19|20)?\d\d"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening"
)
_NUMBER = re.compile(r"[ _-]?\d+$")
_SPLIT_DEPTHS = (0, 1, 2, 3, -1)
_HOW = "--label-column N takes the classes from the Nth level of folders"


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
    folders: Collection[Folder], level: int | None = None
) -> tuple[dict[Folder, str | None], list[Doubt]]:
    """Each folder's class: its name at `level`, from 1, or else the innermost that can be one."""
    if level and any(len(folder) >= level for folder in folders):
        return {folder: _at(folder, level - 1) or None for folder in folders}, []
    children = _children(folders)
    paths = {
        folder: tuple(x for n, x in enumerate(folder, 1) if not _is_wrapper(folder[:n], children))
        for folder in folders
    }
    doubts = []
    whole = {folder: _without_batches(path) for folder, path in paths.items()}
    if whole != paths and len({path[-1] for path in whole.values() if path}) > 1:
        example = next("/".join(paths[f]) for f in folders if whole[f] != paths[f])
        doubts.append(Doubt(f"Subfolders such as {example} count as the class above them. {_HOW}"))
        paths = whole
    doubts += _doubts(sorted(set(paths.values()) - {()}))
    return {folder: path[-1] if path else None for folder, path in paths.items()}, doubts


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


def _doubts(classes: list[Folder]) -> list[Doubt]:
    doubts, known = [], set(classes)
    if inner := [f for f in classes if any(f[:depth] in known for depth in range(1, len(f)))]:
        doubts.append(
            Doubt(
                f"The subfolder {'/'.join(inner[0])} is inside a folder that has photos too, and "
                f"counts as a class of its own. {_HOW}"
            )
        )
    counts = Counter(folder[-1] for folder in classes)
    if twice := [folder for folder in classes if counts[folder[-1]] > 1]:
        parents = {folder[-2] for folder in twice if len(folder) > 1}
        outer = {name for name in parents if not _BATCH.fullmatch(name) and not name.isdecimal()}
        example = " and ".join(["/".join(f) for f in twice if f[-1] == twice[0][-1]][:2])
        # Few names under many parents are likelier views or sittings than classes.
        if len(outer) >= max(len(counts), 3) or (outer and "images" in counts):
            message = f"Either level of nested folders such as {example} may be the classes. {_HOW}"
            doubts.append(Doubt(message, grave=True))
        else:
            message = f"Subfolders of the same name, such as {example}, count as one class. {_HOW}"
            doubts.append(Doubt(message))
    if len(splits := sorted(filter(split_named, counts))) > 1:
        doubts.append(Doubt(f"The folders {splits} count as classes, and not as splits"))
    return doubts

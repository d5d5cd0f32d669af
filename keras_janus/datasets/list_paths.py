"""Finding the files that a list names."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from keras_janus.media.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES

logger = logging.getLogger("keras_janus")

_PROBES = 20
_MAX_SUBFOLDERS = 50
_MOST_DROPPED = 12
_FROM_A_ROOT = re.compile(r"[/\\]|[A-Za-z]:[/\\]|\w+://")


# Unlike the methods of `Path`, these do not raise for a name that is too long.
is_file, _is_folder = os.path.isfile, os.path.isdir


class Locator:
    """Finds names as other systems write them: with backslashes, in any case, or with no suffix.

    Paths from another machine's root, and URLs, are found by their ends. Nothing is fetched.
    """

    def __init__(self, list_path: Path, names: Sequence[str]) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}
        probes = names[:: max(len(names) // _PROBES, 1)]
        self._base, self._dropped = list_path.parent, 0
        for dropped in range(_MOST_DROPPED if any(map(_FROM_A_ROOT.match, probes)) else 1):
            # Cut too short, cat/1.jpg and dog/1.jpg would be one photo.
            if len({_end(name, dropped) for name in names}) < len(set(names)):
                break
            if base := self._find_base(list_path, [_end(name, dropped) for name in probes]):
                self._base, self._dropped = base, dropped
                break

    def locate(self, name: str) -> Path:
        """The file, or where it would be if it is missing."""
        end = _end(name, self._dropped)
        decoded = unquote(end)
        return self._find(self._base, end) or self._find(self._base, decoded) or self._base / end

    def _find_base(self, list_path: Path, names: Sequence[str]) -> Path | None:
        """The list's folder or, if the files are not there, the one near it that has them."""
        home = list_path.parent

        def count(base: Path) -> int:
            return sum(bool(self._find(base, x) or self._find(base, unquote(x))) for x in names)

        if count(home):
            return home
        children = _subfolders(home)
        near = [
            *children,
            *(inner for child in children for inner in _subfolders(child)),
            Path.cwd(),
        ]
        counts = {base: count(base) for base in {base.resolve(): base for base in near}.values()}
        best = [base for base, found in counts.items() if found == max(counts.values()) > 0]
        # train.csv goes with train/ or train_images/, though test/ may hold the same names.
        stem = _folded(list_path.stem).split("_")[0]
        best = [base for base in best if _folded(base.name).startswith(stem)] or best
        if len(best) > 1:
            raise ValueError(
                f"its files are not beside it, and both {best[0]} and {best[1]} hold such names. "
                "Move the list into the right folder"
            )
        if best:
            logger.info("The files of %s are in %s", list_path, best[0])
        return best[0] if best else None

    def _find(self, base: Path, name: str) -> Path | None:
        if is_file(base / name):
            return base / name
        path = base
        parts = Path(name.replace("\\", "/")).parts
        for depth, part in enumerate(parts, 1):
            fits = is_file if depth == len(parts) else _is_folder
            if fits(path / part):
                path /= part
                continue
            matches = [m for m in self._listing(path).get(_folded(part), []) if fits(path / m)]
            if len(matches) > 1:
                raise ValueError(
                    f"{name!r} may be {matches[0]!r} or {matches[1]!r}. Give its full name"
                )
            if not matches:
                return None
            path /= matches[0]
        return path if parts else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing: dict[str, list[str]] = defaultdict(list)
            self._listings[folder] = listing
            for path in _children(folder):
                listing[_folded(path.name)].append(path.name)
                if path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                    listing[_folded(path.stem)].append(path.name)
        return self._listings[folder]


def _end(name: str, dropped: int) -> str:
    """A path from a root without its first parts. Label Studio puts its own after `?d=`."""
    if not dropped or not _FROM_A_ROOT.match(name):
        return name
    parts = re.split(r"(?:[/\\]|\?d=)+", name)
    return "/".join(parts[min(dropped, len(parts) - 1) :])


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _subfolders(folder: Path) -> list[Path]:
    names = next(os.walk(folder), ("", [], []))[1]
    return [folder / name for name in sorted(names) if not name.startswith(".")][:_MAX_SUBFOLDERS]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

"""Finding the images or videos in a folder."""

import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from keras_janus.media.images import UNREADABLE, looks_like_image
from keras_janus.media.video import is_video

logger = logging.getLogger("keras_janus")

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    | {".hif", ".jfif", ".jpe", ".pgm", ".ppm"}
)
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".webm", ".wmv"}
)
UNREADABLE_SUFFIXES = frozenset(UNREADABLE)  # Camera RAW formats, and JPEG XL.
_LIST_SUFFIXES = frozenset({".csv", ".json", ".jsonl", ".labels", ".list", ".lst", ".tsv", ".txt"})
# Thumbnails, deleted files and snapshots, as network drives, archivers and systems keep them.
_SYSTEM_FOLDERS = frozenset(
    {
        "@eadir",
        "@__thumb",
        "@recycle",
        "@recently-snapshot",
        "#recycle",
        "#snapshot",
        "__macosx",
        "$recycle.bin",
        "system volume information",
        "lost+found",
    }
)


def find_inputs(
    folder: Path, videos: bool | None = False, *, unreadable: bool = False
) -> Iterator[Path]:
    """Yields the images, the videos, or with None both, under `folder` in name order.

    Hidden and stray files are skipped. A file counts by its name or by its content, so that
    a damaged photo is reported by whoever reads it, not silently skipped. Photos with
    `UNREADABLE_SUFFIXES` are yielded if `unreadable`, and otherwise counted in one warning.
    """
    skipped, example = 0, None
    for path in _files(folder):
        if _is_wanted(path, videos):
            yield path
        elif not videos and path.suffix.lower() in UNREADABLE_SUFFIXES and path.is_file():
            if unreadable:
                yield path
            else:
                skipped, example = skipped + 1, example or path
    if skipped:
        logger.warning(
            "Skipped %d camera RAW or JPEG XL files, such as %s. Convert them to JPEG",
            skipped,
            example,
        )


def _files(folder: Path) -> Iterator[Path]:
    """Links are followed, and no folder is entered twice. One that cannot be read is reported."""
    root = folder.resolve()
    seen = {root}

    def entered(path: Path) -> bool:
        real = path.resolve()
        if real in seen or real in root.parents:
            return False
        # A folder that is reached anyway goes under its own name, which may be its class.
        if (
            path.is_symlink()
            and real.is_relative_to(root)
            and all(map(_is_shown, real.relative_to(root).parts))
        ):
            return False
        seen.add(real)
        return True

    for parent, folders, names in os.walk(folder, onerror=_report, followlinks=True):
        folders[:] = [
            name for name in sorted(folders) if _is_shown(name) and entered(Path(parent, name))
        ]
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def is_list(path: Path, *, alone: bool = False) -> bool:
    """Among photos, only a list's suffix makes one. `alone`, any suffix but theirs does."""
    suffix = path.suffix.lower()
    theirs = IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREADABLE_SUFFIXES
    named = suffix not in theirs if alone else suffix in _LIST_SUFFIXES
    if named and path.is_file():  # A look into a pipe would use up its first bytes.
        return not looks_like_image(path) and not is_video(path)
    return named and not path.is_dir()


def _is_wanted(path: Path, videos: bool | None) -> bool:
    suffix = path.suffix.lower()
    named = (videos is not False and suffix in VIDEO_SUFFIXES) or (
        not videos and suffix in IMAGE_SUFFIXES
    )
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return False
    except OSError as error:  # Such as a link to a drive that is not mounted.
        if not named:
            _report(error)
        return named
    return (
        named or (videos is not False and is_video(path)) or (not videos and looks_like_image(path))
    )


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def _report(error: OSError) -> None:
    logger.warning("Skipped. Cannot read %s: %s", error.filename, error.strerror)

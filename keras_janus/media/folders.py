"""Finding the images or videos in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from keras_janus.media.images import looks_like_image
from keras_janus.media.video import is_video

_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
_VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"})


def find_inputs(folder: Path, videos: bool | None = False) -> Iterator[Path]:
    """Yields the images, the videos, or with None both, under `folder` in name order.

    Hidden and stray files are passed over. A file counts by its name or by its content, so that
    a damaged photo is reported by whoever reads it, not silently skipped.
    """

    def wanted(path: Path) -> bool:
        suffix = path.suffix.lower()
        if videos is not False and (suffix in _VIDEO_SUFFIXES or is_video(path)):
            return True
        return not videos and (suffix in _IMAGE_SUFFIXES or looks_like_image(path))

    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and path.is_file() and wanted(path):
                yield path

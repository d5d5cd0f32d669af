"""Finding the images among files and folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from keras_janus.media.images import looks_like_image

_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)


def find_images(folder: Path) -> Iterator[Path]:
    """Yields the images under `folder` in name order, passing over hidden and stray files.

    A file counts if its name or its content says image, so that a damaged photo is reported by
    whoever reads it, not silently skipped.
    """
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            path = Path(parent, name)
            if name.startswith(".") or not path.is_file():
                continue
            if path.suffix.lower() in _SUFFIXES or looks_like_image(path):
                yield path

"""Finding the photos of a set that are copies or versions of one another."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from keras_janus.core.photo_record import photo_id
from keras_janus.core.progress import track
from keras_janus.core.threads import resolve_threads
from keras_janus.datasets.entries import Entry
from keras_janus.media.images import load_image

logger = logging.getLogger("keras_janus")

_Result = TypeVar("_Result")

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
    if len(entries) > _MOST_DECODED or sum(map(_size, entries)) > _MOST_DECODED_BYTES:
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


def _size(entry: Entry) -> int:
    try:
        return entry.path.stat().st_size
    except OSError:
        return 0


def _for_each(
    read: Callable[[Path], _Result], entries: Sequence[Entry], title: str
) -> list[_Result]:
    def work(start: int) -> list[_Result]:
        return [read(entry.path) for entry in entries[start : start + _CHUNK]]

    starts = range(0, len(entries), _CHUNK)
    pool = ThreadPoolExecutor(resolve_threads(None))
    try:
        futures = [pool.submit(work, start) for start in starts]
        shown = track(futures, title, "batches")
        return [result for future in shown for result in future.result()]
    finally:
        pool.shutdown(cancel_futures=True)

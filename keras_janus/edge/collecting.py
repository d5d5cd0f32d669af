"""Keeping a stream's distinct and hard frames as JPEG files, to be labelled and taught.

The names hold all that is known of the pictures, so the folder is the only state. Each ends in a
checksum of the rest: a file that the user has renamed or moved is theirs, and is never deleted.
"""

import logging
import os
import re
import threading
import unicodedata
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from PIL import Image

from keras_janus.core.files import publish, staged
from keras_janus.core.task import TASKS
from keras_janus.core.terminal import printable
from keras_janus.edge.result import Result
from keras_janus.media.preprocessing import Region

logger = logging.getLogger("keras_janus")

MAX_PICTURES, MAX_BYTES = 1000, 200 * 10**6
_SHORTER_SIDE, _LONGER_SIDE, _QUALITY = 448, 2048, 92
# Two pictures are distinct if, in a grid of this many cells a side, one differs by this of 255.
_CELLS, _DISTINCT_LEVELS = 16, 16
_UNSURE_DOUBT = 50
_MOST_WAITING_PIXELS = 16 * 10**6  # 64 MB, or seven frames of 1080p.
_NAME = re.compile(r"(\d{8}T[\d.]+Z_([^_]*)_.*_(sure|unsure|unknown)-(\d+))_([0-9a-f]{4})\.jpg")


@dataclass(frozen=True)
class _Picture:
    """A file of ours. `doubt` is from 0 to 100."""

    name: str
    region: str
    kind: str
    doubt: int
    size: int
    cells: np.ndarray


@dataclass(frozen=True, eq=False)
class _Frame:
    result: Result
    image: Image.Image
    region: Region | None
    time: datetime
    is_hard: bool
    doubt: int


class Collector:
    """`offer` never waits: a thread of its own compares, encodes and writes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        try:
            with staged(self._folder) as scratch:
                scratch.touch()
        except OSError as error:
            raise ValueError(
                f"`collect` must be a folder that can be written: {error.strerror}. "
                f"Received: collect={folder}"
            ) from error
        self._pictures: list[_Picture] = []
        self._waiting: list[_Frame] = []
        self._changed, self._closed, self._warned = threading.Condition(), False, False
        self._thread = threading.Thread(target=self._run, name="keras-janus-collect", daemon=True)

    def __enter__(self) -> "Collector":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # Any may close a forgotten stream.
            self._thread.join()
        logger.info("Collected pictures in %s: %d", self._folder, len(self._pictures))

    def offer(self, result: Result, image: Image.Image, region: Region | None) -> None:
        """`image` is what was cut from `region`, and is then seen stretched, or the whole frame."""
        with self._changed:
            waiting = self._waiting
            waiting.append(_Frame(result, image, region, datetime.now(UTC), *_hardness(result)))
            while len(waiting) > max(_MOST_WAITING_PIXELS // (image.width * image.height), 1):
                waiting.remove(min(waiting, key=lambda frame: (frame.is_hard, frame.doubt)))
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                frame = self._waiting.pop(0)
            try:
                self._consider(frame)
            except OSError as error:
                if not self._warned:
                    logger.warning("Cannot collect in %s: %s", self._folder, error)
                self._warned = True

    def _consider(self, frame: _Frame) -> None:
        cells, name = _cells(frame.image), _name_of(frame)
        if not self._pictures:
            self._read_folder()
        new = _picture_of(name, 0, cells)
        others = [x.cells for x in self._pictures if x.region == new.region]
        if others and np.abs(np.stack(others) - cells).max(axis=1).min() <= _DISTINCT_LEVELS:
            return
        self._read_folder()
        if len(self._pictures) >= MAX_PICTURES and _least_wanted([*self._pictures, new]) is new:
            return
        with staged(self._folder) as scratch:
            _save(frame, scratch)
            self._pictures.append(_picture_of(name, scratch.stat().st_size, cells))
            publish(scratch, self._folder / name)
        while len(self._pictures) > MAX_PICTURES or sum(x.size for x in self._pictures) > MAX_BYTES:
            gone = _least_wanted(self._pictures).name
            (self._folder / gone).unlink(missing_ok=True)
            self._pictures = [x for x in self._pictures if x.name != gone]

    def _read_folder(self) -> None:
        """Finds the pictures of an earlier run, and forgets those that the user has taken."""
        self._folder.mkdir(parents=True, exist_ok=True)
        known, self._pictures = {x.name: x for x in self._pictures}, []
        for name in sorted(os.listdir(self._folder)):  # noqa: PTH208 (It is several times quicker.)
            if name in known:
                self._pictures.append(known[name])
            elif (parts := _NAME.fullmatch(name)) and parts[5] == _checksum(parts[1]):
                with suppress(OSError), Image.open(path := self._folder / name) as image:
                    image.draft("RGB", (16 * _CELLS, 16 * _CELLS))
                    cells = _cells(image.convert("RGB"))
                    self._pictures.append(_picture_of(name, path.stat().st_size, cells))


def _hardness(result: Result) -> tuple[bool, int]:
    """Whether a person should look at it, and its doubt: how near a tie it was, from 0 to 100."""
    doubt = 0
    if result.label is not None and np.isfinite(result.logits).all():
        doubt = round(100 * (1 - float(TASKS[result.output_kind].margin(result.logits))))
    unsure = result.sure is False or "second_pass" in result.stages_ms or doubt >= _UNSURE_DOUBT
    return unsure or bool(result.unknown), doubt


def _least_wanted(pictures: list[_Picture]) -> _Picture:
    """The surest of the fullest region. Unknown and unsure ones do not crowd each other out."""
    regions = Counter(x.region for x in pictures)
    kinds = Counter((x.region, x.kind) for x in pictures)

    def worth(x: _Picture) -> tuple[int, bool, int, int, str]:
        return -regions[x.region], x.kind != "sure", -kinds[x.region, x.kind], x.doubt, x.name

    return min(pictures, key=worth)


def _name_of(frame: _Frame) -> str:
    result = frame.result
    kind = "unknown" if result.unknown else "unsure" if frame.is_hard else "sure"
    region, guess = _plain(result.region or "frame").replace("_", "-"), _plain(result.label or "")
    stem = f"{frame.time:%Y%m%dT%H%M%S.%f}Z_{region}_{guess}_{kind}-{frame.doubt:02}"
    return f"{stem}_{_checksum(stem)}.jpg"


def _picture_of(name: str, size: int, cells: np.ndarray) -> _Picture:
    _, region, kind, doubt, _ = _NAME.findall(name)[0]
    return _Picture(name, region, kind, int(doubt), size, cells)


def _plain(text: str) -> str:
    """What any file system takes in a name."""
    return re.sub(r'[/\\:*?"<>|]+', "-", printable(text)).encode()[:64].decode(errors="ignore")


def _checksum(stem: str) -> str:
    return f"{zlib.crc32(os.fsencode(unicodedata.normalize('NFC', stem))) & 0xFFFF:04x}"


def _cells(image: Image.Image) -> np.ndarray:
    grid = image.resize((_CELLS, _CELLS), Image.Resampling.BOX, reducing_gap=16)
    return np.asarray(grid, np.int16).ravel()


def _save(frame: _Frame, path: Path) -> None:
    """With none of the frame's metadata, and a note by which `teach` stretches it alike."""
    image = frame.image
    shrink = min(_SHORTER_SIDE / min(image.size), _LONGER_SIDE / max(image.size), 1)
    size = max(round(image.width * shrink), 1), max(round(image.height * shrink), 1)
    small = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    small.info = {}
    note = f"keras-janus: region {','.join(map(str, frame.region))}" if frame.region else ""
    small.save(path, "JPEG", quality=_QUALITY, comment=note)

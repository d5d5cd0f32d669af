"""Which photos a model has learned from, by their content."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_JPEG_START, _START_OF_SCAN = b"\xff\xd8", b"\xff\xda"
_END_BYTES = 16_384
_ID_BYTES = 6  # Any reader of JSON holds 48 bits exactly.


@dataclass(frozen=True)
class PhotoRecord:
    """The `photo_id` of each photo that was given to training, and of each that was held out."""

    trained_on: frozenset[int] = frozenset()
    held_out: frozenset[int] = frozenset()

    def after(self, earlier: "PhotoRecord | None") -> "PhotoRecord":
        """The record of both trainings. A photo that either trained on is not held out."""
        earlier = earlier or PhotoRecord()
        trained_on = self.trained_on | earlier.trained_on
        return PhotoRecord(trained_on, (self.held_out | earlier.held_out) - trained_on)


def photo_id(path: Path) -> int:
    """A number that a photo or a clip keeps under any name, and a JPEG also with other metadata.

    Nothing is decoded. A file that is empty or cannot be read is known by its path. Models store
    these numbers, so the rule must never change.
    """
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            if _skip_jpeg_headers(file):
                # Any change to the picture shifts the compressed bits that follow it.
                start, size = file.tell(), os.fstat(file.fileno()).st_size
                digest.update(b"%d " % (size - start) + file.read(_END_BYTES))
                file.seek(max(size - _END_BYTES, file.tell()))
            else:
                file.seek(0)
            while block := file.read(1 << 20):
                digest.update(block)
            if not file.tell():
                digest.update(os.fsencode(path))
    except OSError:
        digest.update(os.fsencode(path))
    return int.from_bytes(digest.digest()[:_ID_BYTES])


def _skip_jpeg_headers(file: BinaryIO) -> bool:
    """Whether `file` is a JPEG. If so, it is left at the compressed picture."""
    if file.read(2) != _JPEG_START:
        return False
    while (segment := file.read(4))[:1] == b"\xff" and (length := int.from_bytes(segment[2:])) > 1:
        if segment[:2] == _START_OF_SCAN:
            return True
        file.seek(length - 2, os.SEEK_CUR)
    return False

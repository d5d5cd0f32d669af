"""What a model keeps of the photos that it has learned from: which they were, and what it saw."""

import hashlib
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

_JPEG_START, _START_OF_SCAN, _COMMENT = b"\xff\xd8", b"\xff\xda", b"\xff\xfe"
_COPY_NOTE = re.compile(rb"keras-janus: photo (\d{1,15}) is a copy of (\d{1,15})")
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
    these numbers, so the rule must never change. A copy from `marked_as_copy` has its original's.
    """
    try:
        with path.open("rb") as file:
            if file.read(1):
                return content_id(file)
    except OSError:
        pass
    return int.from_bytes(hashlib.sha256(os.fsencode(path)).digest()[:_ID_BYTES])


def content_id(file: BinaryIO) -> int:
    """The `photo_id` of an open file."""
    size, digest = file.seek(0, os.SEEK_END), hashlib.sha256()
    comments = _skip_jpeg_headers(file)
    if comments is None:
        file.seek(0)
    else:  # Any change to the picture shifts the compressed bits that follow it.
        digest.update(b"%d " % (size - file.tell()) + file.read(_END_BYTES))
        file.seek(max(size - _END_BYTES, file.tell()))
    while block := file.read(1 << 20):
        digest.update(block)
    own = int.from_bytes(digest.digest()[:_ID_BYTES])
    # An editor may keep the comment, which then no longer names this picture.
    note = _COPY_NOTE.search(comments or b"")
    return int(note[2]) if note and int(note[1]) == own else own


def marked_as_copy(jpeg: bytes, original: int) -> bytes:
    """`jpeg`, with a comment that gives it the `photo_id` of the photo that it was made from."""
    note = b"keras-janus: photo %d is a copy of %d" % (content_id(io.BytesIO(jpeg)), original)
    after_first_segment = 4 + int.from_bytes(jpeg[4:6])
    segment = _COMMENT + (len(note) + 2).to_bytes(2) + note
    return jpeg[:after_first_segment] + segment + jpeg[after_first_segment:]


def unmarked(jpeg: bytes) -> bytes:
    """What `marked_as_copy` was given."""
    note = _COPY_NOTE.search(jpeg)
    return jpeg[: note.start() - 4] + jpeg[note.end() :] if note else jpeg


def _skip_jpeg_headers(file: BinaryIO) -> bytes | None:
    """A JPEG's comments, with `file` left at the compressed picture. None if it is no JPEG."""
    file.seek(0)
    if file.read(2) != _JPEG_START:
        return None
    comments = b""
    while (segment := file.read(4))[:1] == b"\xff" and (length := int.from_bytes(segment[2:])) > 1:
        if segment[:2] == _START_OF_SCAN:
            return comments
        if segment[:2] == _COMMENT:
            comments += file.read(length - 2) + b"\n"
        else:
            file.seek(length - 2, os.SEEK_CUR)
    return None


@dataclass(frozen=True, eq=False)
class ClassFeatures:
    """A row at length 1 for each photo. They hold only for the weights of `model_hash`."""

    rows: np.ndarray
    classes: np.ndarray
    held_out: np.ndarray
    model_hash: str


def unit(features: np.ndarray) -> np.ndarray:
    """At length 1, and in the precision in which features are stored."""
    lengths = np.linalg.norm(np.asarray(features, np.float32), axis=-1, keepdims=True)
    return (features / np.maximum(lengths, 1e-30)).astype(np.float16)

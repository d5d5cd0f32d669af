"""A caller's open file, for FFmpeg to read.

Its descriptor will not do: the object may hold bytes in a buffer, or decompress them, and the
number goes to another file once the object is collected.
"""

import io
import os
import selectors
import stat
import threading
from typing import Any

from keras_janus.media.video.decoder import VideoError

_POLL_SECONDS = 0.1


def binary_file(source: Any) -> Any:
    """The bytes behind `source`, which may be text such as `sys.stdin`."""
    file = source.buffer if isinstance(source, io.TextIOWrapper) else source
    if getattr(file, "closed", False):
        problem = "a closed file"
    elif isinstance(file, io.TextIOBase):
        problem = type(file).__name__
    elif hasattr(file, "readable") and not file.readable():
        problem = "a file that is open for writing"
    else:
        return file
    raise VideoError(f'A file must be open for reading bytes, as by "rb". Received: {problem}')


def can_seek(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


class OpenFile:
    """Reads `file` from its start, if it can seek. It is never closed here.

    PyAV would print an error that is raised in a read, so the first is kept in `failure`.
    """

    def __init__(self, file: Any, stop: threading.Event) -> None:
        if getattr(file, "closed", False):
            raise VideoError("it was closed before the stream was read")
        self.failure: str | None = None
        self._file, self._stop = file, stop
        self._read = getattr(file, "read1", file.read)  # Whatever has come, without waiting.
        self._seekable = can_seek(file)
        self._is_pipe = (
            os.name == "posix"
            and isinstance(getattr(file, "raw", file), io.FileIO)
            and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
        )
        if self._seekable:
            file.seek(0)

    def read(self, size: int) -> bytes:
        try:
            return self._read(size) if not self._is_pipe or self._wait() else b""
        except Exception as error:  # The object is the caller's, and may raise anything.
            self.failure = self.failure or getattr(error, "strerror", None) or str(error)
            return b""

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int) -> int:
        try:
            self._file.seek(offset, whence)
            return self.tell()
        except (OSError, ValueError, EOFError):
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def _wait(self) -> bool:
        """A read that waited would hold the file's lock, and so block its owner's `close`."""
        with selectors.DefaultSelector() as selector:
            while not self._stop.is_set():
                selector.register(self._file, selectors.EVENT_READ)
                if selector.select(_POLL_SECONDS):
                    return True
                selector.unregister(self._file)
        return False

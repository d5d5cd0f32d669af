"""One allowance of memory for all the files that are being decoded, and giving memory back."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from keras_janus.core.errors import TooLargeError
from keras_janus.core.heap import trim_heap

MAX_DECODING_BYTES = 2**30
_WORTH_TRIMMING_BYTES = 2**26


class DecodingMemory:
    """Threads get their shares in the order in which they ask."""

    def __init__(self) -> None:
        self._limit = self._free = MAX_DECODING_BYTES
        self._turn, self._released = threading.Lock(), threading.Condition()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free, and holds them until the block ends."""
        if size > self._limit:
            raise TooLargeError(
                f"Decoding this file would take {size / 2**20:.0f} MiB of memory, past the limit "
                f"of {self._limit / 2**20:.0f} MiB. Send a smaller picture."
            )
        with self._turn, self._released:
            self._released.wait_for(lambda: size <= self._free)
            self._free -= size
        try:
            yield
        except Exception as error:
            _clear_locals(error)
            raise
        finally:
            if size > _WORTH_TRIMMING_BYTES:
                trim_heap()
            with self._released:
                self._free += size
                self._released.notify()


def _clear_locals(error: BaseException | None) -> None:
    """A traceback would keep a half-decoded picture alive until the collector found it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

"""A runtime packs its own copy of the weights, and their mapped file would stay resident too."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from keras_janus.core.threads import after_fork

T = TypeVar("T")

_opening = threading.Lock()


def load_mapped(load: Callable[[], T], ending: str) -> tuple[T, Callable[[], None]]:
    """What `load` gives, and a call that drops the pages of the files that it mapped.

    Only files whose paths have this `ending` count. Weights are never written, so a page that is
    needed is read again. Make the call only while the runtime still maps them: on whatever took
    their place, it would write zeros.
    """
    with _opening:
        before = _spans(ending)
        loaded = load()
        own = _spans(ending) - before

    def release() -> None:
        for start, end in own:
            length = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)

    return loaded, release


def _spans(ending: str) -> set[tuple[int, ...]]:
    with suppress(OSError):  # Only Linux lists a process's mappings.
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        spans = (line.split()[0].split("-") for line in lines if line.endswith(ending))
        return {tuple(int(address, 16) for address in span) for span in spans}
    return set()


def _forget_other_threads() -> None:
    global _opening
    _opening = threading.Lock()


after_fork(_forget_other_threads)

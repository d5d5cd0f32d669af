"""Giving memory back to the system."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path


def trim_heap() -> None:
    """glibc keeps what a thread has freed for that thread alone, until it is asked for it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_pages(path: Path) -> None:
    """Drops the pages of a mapped file that is only read. One that is needed is read again.

    A runtime packs its own copy of the weights, and their file would stay resident beside it.
    """
    with suppress(OSError):  # Only Linux lists a process's mappings.
        ending = b" " + bytes(path.resolve())
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if line.endswith(ending):
                start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
                length = ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)

"""The process's threads and memory: how many to use, and keeping them out of a runtime's way."""

import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from keras_janus.core.checks import positive_integer

MAX_THREADS, _MOST_BY_DEFAULT = 256, 8
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_lock = threading.Lock()
_users = 0
_limit: Any = None


def resolve_threads(threads: int | None) -> int:
    """Checks a thread count. None means the cores this process may use, up to eight."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _cpu_quota(), _MOST_BY_DEFAULT)
    return positive_integer("threads", threads, MAX_THREADS)


def _cpu_quota() -> int:
    """The cores that a container's or a service's quota pays for. More threads get throttled."""
    folders, quotas = [_CGROUPS], [MAX_THREADS]
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().rpartition("0::")[2].strip().lstrip("/"))
        folders += [_CGROUPS / each for each in (own, *own.parents)]
    limits = [[folder / "cpu.max"] for folder in folders]
    limits.append([_CGROUPS / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")])
    for paths in limits:
        with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas)


def after_fork(callback: Callable[[], None]) -> None:
    """Has every forked child call `callback` first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Holds BLAS to one thread: after each product its workers spin on cores that LiteRT needs.

    The setting belongs to the process, so the last thread to leave restores it.
    """
    global _users, _limit
    with _lock:
        if _users == 0:
            _limit = _blas().limit(limits=1)
            _let_go()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.restore_original_limits()
                _let_go()


def _let_go() -> None:
    """Once one thread has set OpenBLAS's limit, threadpoolctl silently ignores the others."""
    OpenBLASController.clear_controlling_thread()


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _forget_other_threads() -> None:
    """A forked child has none of the threads that held the lock or the limit."""
    global _lock, _users
    if _users:
        _limit.restore_original_limits()
        _let_go()
    _lock, _users = threading.Lock(), 0


after_fork(_forget_other_threads)


def trim_heap() -> None:
    """glibc keeps what a thread has freed for that thread alone, until it is asked for it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

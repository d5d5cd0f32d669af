"""Clocks and memory gauges. Linux only."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_janus.core.terminal import track

_SPIN_SECONDS = 0.05  # A runtime's threads spin for a while after a run.


@dataclass
class Laps:
    ms: list = field(default_factory=list)
    results: list = field(default_factory=list)

    @property
    def mean(self):
        return np.mean(self.ms)


def in_turns(contenders, items, turn=20, sampled=()):
    """Each function's `Laps` over `items`. They take turns, since a shared host's speed drifts.

    Those named in `sampled` get only the first three items of each turn.
    """
    laps = {name: Laps() for name in contenders}
    for start in track(range(0, len(items), turn), "Timing", "turns"):
        for name, run in contenders.items():
            time.sleep(_SPIN_SECONDS)
            for item in items[start : start + (3 if name in sampled else turn)]:
                started = time.perf_counter()
                laps[name].results.append(run(item))
                laps[name].ms.append(1e3 * (time.perf_counter() - started))
    return laps


class Usage(NamedTuple):
    seconds: float
    peak_mb: float


def python(*arguments):
    """Runs a new interpreter. Its peak counts the caller's size, so call it from a small one."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{log.read().decode()[-2000:]}")
    return Usage(seconds, usage.ru_maxrss * 1024 / 1e6)


def command(*arguments):
    return python("-m", "keras_janus", *arguments)


def peak_mb(function):
    """How far a call takes this process's resident memory above what it held, and its result."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_mb("VmRSS")
    result = function()
    return _status_mb("VmHWM") - before, result


def _status_mb(name):
    kilobytes = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) * 1024 / 1e6

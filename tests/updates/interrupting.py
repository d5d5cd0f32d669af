"""Stops an update, a rollback or a lesson at each file-system call, each on a copy of a device.

Usage: interrupting.py kill|full STRIDE DEVICE OUT [SOURCE|PHOTO], or to kill one lesson in
place: interrupting.py once STEP DEVICE PHOTO.
It forks, so it imports no Keras.
"""

import errno
import io
import itertools
import logging
import os
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

from keras_janus.edge.updating import roll_back, update_device
from keras_janus.teaching.teacher import Photo, teach

WRITES = {"open", "write", "flush", "fsync", "replace", "mkdir"}
CALLS = {
    "kill": {*WRITES, "close", "__exit__", "unlink", "rmdir", "flock", "execute", "executemany"},
    "full": WRITES,
}
UNTOUCHED = 3


def run(fault, step, device, source):
    """Gives the exit status. A profiler sees each call of a built-in function before it is made."""
    steps = itertools.count()

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in CALLS[fault]:
            return
        owner = function.__self__
        if isinstance(owner, io.BufferedWriter | io.BufferedRandom | io.TextIOWrapper):
            on_disk = owner is not sys.stderr
        elif isinstance(owner, sqlite3.Connection):
            on_disk = True
        else:
            reads = (
                frame.f_locals.get("mode") in ("r", "rb") or "importlib" in frame.f_code.co_filename
            )
            on_disk = function.__module__ in ("posix", "io", "_io", "fcntl") and not reads
        if on_disk and next(steps) == step:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.setprofile(watch)
    try:
        if source and Path(source).is_file():
            teach(device, [Photo(source, Path(source).stem)])
        else:
            update_device(device, source) if source else roll_back(device)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    sys.setprofile(None)
    return UNTOUCHED if next(steps) <= step else 0


def main(fault, stride, device, out, source=None):
    logging.disable()
    run(fault, -1, shutil.copytree(device, Path(out, "whole")), source)
    for step in itertools.count(0, int(stride)):
        copy = shutil.copytree(device, Path(out, str(step)))
        if not (child := os.fork()):
            os._exit(run(fault, step, copy, source))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == UNTOUCHED:
            return
        assert status == (-signal.SIGKILL if fault == "kill" else 0), (step, status)


if __name__ == "__main__":
    if sys.argv[1] == "once":
        run("kill", int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    else:
        main(*sys.argv[1:])

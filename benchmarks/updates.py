"""How long a running client pauses when its model is updated, and when it is rolled back."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import keras_janus as kj


def frame(client, photo):
    """Seconds by the clock, and of this process's CPU."""
    started = time.perf_counter(), time.process_time()
    client.classify(photo)
    return time.perf_counter() - started[0], time.process_time() - started[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "new", "photo"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--deadline-ms", type=float, help="Has each new model profiled.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KERAS_JANUS_CACHE"] = f"{folder}/cache"
        device = kj.Bundle(given.old).write_device_copy(f"{folder}/device")
        changes = {
            "update": lambda: device.update(given.new, force=True),
            "rollback": device.rollback,
        }
        with kj.Client(device, threads=1, deadline_ms=given.deadline_ms) as client:
            for name, change in changes.items():
                change()
                first, *later = (frame(client, given.photo) for _ in range(4))
                times = *first, *map(statistics.median, zip(*later, strict=True))
                keys = "first_s", "first_cpu_s", "later_s", "later_cpu_s"
                row = {key: round(x, 2) for key, x in zip(keys, times, strict=True)}
                print(json.dumps({"after": name, **row}))


if __name__ == "__main__":
    main()

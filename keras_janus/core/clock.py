"""The clock that frames are timed on, and their deadlines."""

import time

from keras_janus.core.checks import positive_number


def check_deadline(deadline_ms: float | None) -> float | None:
    return None if deadline_ms is None else positive_number("deadline_ms", deadline_ms)


def now_ms() -> float:
    return time.perf_counter() * 1e3

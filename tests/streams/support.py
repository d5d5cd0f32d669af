"""A stand-in for the model, so that a test can see which pixels a stream gave it."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from keras_janus.edge.result import Result
from keras_janus.edge.streams import follow
from keras_janus.media.preprocessing import Preprocessing


def watched(source, read=np.mean, *, shape=(32, 48, 3), kind="softmax", resize=None, **options):
    """A stream whose logits are `read(pixels)`."""
    preprocessing = Preprocessing(shape[-3:-1], resize)
    manifest = SimpleNamespace(image_shape=shape, preprocessing=preprocessing, output_kind=kind)

    def answer(pixels, _):
        logits = np.atleast_1d(read(pixels)).astype(np.float64)
        return Result(logits, None, "cloud", 50.0, bytes_sent=100)

    return follow(answer, manifest, source, threading.Event(), **options)


def slowly(read, seconds):
    def slow(pixels):
        time.sleep(seconds)
        return read(pixels)

    return slow


def values(results):
    return [int(result.logits[0]) for result in results]


def eventually(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def released():
    return not any(thread.name == "keras-janus-source" for thread in threading.enumerate())

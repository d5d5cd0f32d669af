"""Following a stream: a result for each frame, with still scenes reused and scores smoothed."""

import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.shot import Shot
from keras_janus.core.checks import is_number, positive_number
from keras_janus.core.clock import now_ms
from keras_janus.core.task import TASKS
from keras_janus.edge.result import Result
from keras_janus.edge.smoothing import Smoother
from keras_janus.edge.stillness import LastAnswer
from keras_janus.media.streams.frames import TimedFrame, held, thinned, windows
from keras_janus.media.streams.read_ahead import read_ahead
from keras_janus.media.streams.sources import Options, StreamSource, reader_of

# Takes a frame, and the time at which its deadline started.
Answer = Callable[[Shot, float], Result]


def follow(
    answer: Answer,
    manifest: Manifest,
    source: StreamSource,
    stop: threading.Event,
    *,
    fps: float | None = None,
    skip_unchanged: bool = False,
    smooth_seconds: float = 0,
    live: bool | None = None,
    model_id: Callable[[], str] = str,
) -> Generator[Result, None, None]:
    """As `Client.stream`. Setting `stop` ends the stream and releases its source.

    Once `model_id` changes, nothing that the former model said is reused or averaged.
    """
    if fps is not None:
        positive_number("fps", fps)
    if not is_number(smooth_seconds) or not 0 <= smooth_seconds < math.inf:
        raise ValueError(
            "`smooth_seconds` must be a number of at least 0. "
            f"Received: smooth_seconds={smooth_seconds!r}"
        )
    preprocessing, shape = manifest.preprocessing, manifest.image_shape
    clips = len(shape) == 4
    read = reader_of(source, Options(fps, live, manifest.min_side, every_frame=clips))

    def inputs() -> Generator[TimedFrame, None, None]:
        with closing(read(stop)) as frames:
            if clips:
                yield from map(resized, thinned(windows(frames, preprocessing, shape[0]), fps))
            else:
                yield from map(resized, frames)

    def resized(frame: TimedFrame) -> TimedFrame:
        def load() -> Shot:
            return Shot(frame.load(), manifest)

        # Most live frames may be dropped, so only the one that is taken is converted.
        return replace(frame, load=load if frame.live else held(load()))

    def results() -> Generator[Result, None, None]:
        last, smoother, answering = None, None, None
        with closing(read_ahead(inputs(), stop)) as frames:
            for frame in frames:
                if skip_unchanged and model_id() != answering:
                    last = LastAnswer()
                result = _result(frame, answer, last, manifest)
                if smooth_seconds and result.model != answering:
                    smoother = Smoother(smooth_seconds, TASKS[result.output_kind])
                answering = result.model
                logits = smoother.add(result.logits, frame.seconds) if smoother else result.logits
                yield replace(
                    result,
                    logits=logits.copy(),
                    seconds=frame.seconds,
                    dropped=frame.dropped,
                    age_ms=1000 * (time.monotonic() - frame.arrived) if frame.live else None,
                )

    return results()


def _result(
    frame: TimedFrame, answer: Answer, last: LastAnswer | None, manifest: Manifest
) -> Result:
    started_ms, shot = now_ms(), frame.load()
    if last is None:
        return answer(shot, started_ms)
    pixels = shot.pixels(manifest.model)
    result, reused = last.answer(pixels, frame.seconds, lambda: answer(shot, started_ms))
    if not reused:
        return result
    ms = now_ms() - started_ms
    stages = {"preprocess": ms}
    return replace(result, reused=True, latency_ms=ms, late=False, bytes_sent=0, stages_ms=stages)

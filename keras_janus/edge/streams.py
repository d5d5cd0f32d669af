"""Following a stream: a result a frame and region, with still scenes reused and scores smoothed."""

import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.checks import non_negative_number, positive_number
from keras_janus.core.clock import now_ms
from keras_janus.core.task import TASKS
from keras_janus.edge.result import Result
from keras_janus.edge.smoothing import Smoother
from keras_janus.edge.stillness import LastAnswer
from keras_janus.media.frames import TimedFrame, held, read_ahead, thinned, windows
from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import WHOLE, Regions, side_to_decode
from keras_janus.media.streams import Options, StreamSource, reader_of
from keras_janus.teaching.heads import Heads

# Takes a frame, and the time at which its deadline started.
Answer = Callable[[DecodedImage, float], Result]

_NO_FRAME = TimedFrame(math.nan, held(None))


@dataclass(frozen=True)
class Silence:
    """A camera's next frame has been awaited for this long."""

    seconds: float


def follow(
    answer: Answer,
    answering: Callable[[], Heads],
    source: StreamSource,
    stop: threading.Event,
    regions: Regions,
    *,
    fps: float | None = None,
    skip_unchanged: bool = False,
    smooth_seconds: float = 0,
    live: bool | None = None,
) -> Generator[Result | Silence, None, None]:
    """As `Client.stream`, with word of silences. Setting `stop` ends it and releases its source.

    `answering` gives the next frame's model. Nothing that a former one said is reused or averaged.
    """
    if fps is not None:
        positive_number("fps", fps)
    non_negative_number("smooth_seconds", smooth_seconds)
    heads = answering()  # The decoding thread goes by the latest.
    preprocessing, shape = heads.manifest.preprocessing, heads.manifest.image_shape
    clips = heads.manifest.takes_video
    if clips and (part := next(filter(None, regions.values()), None)):
        raise ValueError(f"A video model sees whole frames. Received: region={part}")
    options = Options(fps, live, lambda: _min_side(heads.manifest, regions), every_frame=clips)
    read = reader_of(source, options)
    views = [_View(name, answer, skip_unchanged, smooth_seconds) for name in regions]

    def inputs() -> Generator[TimedFrame, None, None]:
        with closing(read(stop)) as frames:
            if clips:
                yield from map(resized, thinned(windows(frames, preprocessing, shape[0]), fps))
            else:
                yield from map(resized, frames)

    def resized(frame: TimedFrame) -> TimedFrame:
        def load() -> list[DecodedImage]:
            whole = frame.load() if clips else load_image(frame.load())
            return [DecodedImage(whole, heads.manifest, region) for region in regions.values()]

        # Most live frames may be dropped, so only the one that is taken is converted.
        return replace(frame, load=load if frame.live else held(load()))

    def results() -> Generator[Result | Silence, None, None]:
        nonlocal heads
        awaited = None
        with closing(read_ahead(inputs(), stop, idle=_NO_FRAME)) as frames:
            for frame in frames:
                if frame is _NO_FRAME:
                    if awaited:
                        yield Silence(time.monotonic() - awaited)
                    continue
                try:
                    heads = answering()
                    started_ms = now_ms()
                    for view, shot in zip(views, frame.load(), strict=True):
                        yield view.result(frame, shot, heads, started_ms)
                        started_ms = now_ms()
                except ValueError:
                    if not stop.is_set():  # Else another thread has just closed the client.
                        raise
                # A recording's clock stands still while it is awaited.
                awaited = time.monotonic() if frame.live or frame.untimed else None

    return results()


def only_results(news: Generator[Result | Silence, None, None]) -> Generator[Result, None, None]:
    with closing(news):
        yield from (item for item in news if isinstance(item, Result))


class _View:
    """What a stream remembers of one region."""

    def __init__(
        self, name: str | None, answer: Answer, skip_unchanged: bool, smooth_seconds: float
    ) -> None:
        self._name, self._answer = name, answer
        self._skips, self._smooth_seconds = skip_unchanged, smooth_seconds
        self._last: tuple[str, LastAnswer] | None = None
        self._smoother: tuple[str, Smoother] | None = None

    def result(
        self, frame: TimedFrame, shot: DecodedImage, heads: Heads, started_ms: float
    ) -> Result:
        if self._skips:
            result = self._unless_still(shot, frame.seconds, heads, started_ms)
        else:
            result = self._answer(shot, started_ms)
        logits = self._smoothed(result, frame.seconds) if self._smooth_seconds else result.logits
        return replace(
            result,
            logits=logits.copy(),
            region=self._name,
            seconds=frame.seconds,
            dropped=frame.dropped,
            age_ms=1000 * (time.monotonic() - frame.arrived) if frame.live else None,
        )

    def _unless_still(
        self, shot: DecodedImage, seconds: float, heads: Heads, started_ms: float
    ) -> Result:
        if not self._last or self._last[0] != heads.model_id:
            self._last = heads.model_id, LastAnswer()
        result, reused = self._last[1].answer(
            shot.pixels(heads.manifest.model), seconds, lambda: self._answer(shot, started_ms)
        )
        if not reused:
            return result
        ms = now_ms() - started_ms
        stages = {"preprocess": ms}
        return replace(
            result, reused=True, latency_ms=ms, late=False, bytes_sent=0, stages_ms=stages
        )

    def _smoothed(self, result: Result, seconds: float) -> np.ndarray:
        if not self._smoother or self._smoother[0] != result.model:
            self._smoother = result.model, Smoother(self._smooth_seconds, TASKS[result.output_kind])
        return self._smoother[1].add(result.logits, seconds)


def _min_side(manifest: Manifest, regions: Regions) -> int:
    return max(side_to_decode(region or WHOLE, manifest.min_side) for region in regions.values())

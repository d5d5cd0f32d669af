"""Following a stream: a result a frame and region, with still scenes reused and scores smoothed."""

import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.checks import non_negative_number, positive_number
from keras_janus.core.clock import now_ms
from keras_janus.core.task import TASKS
from keras_janus.edge.result import Result
from keras_janus.media.frames import TimedFrame, held, read_ahead, thinned, windows
from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import WHOLE, Regions, side_to_decode
from keras_janus.media.streams import Options, StreamSource, reader_of
from keras_janus.teaching.heads import Heads

# Takes a frame, and the time at which its deadline started.
Answer = Callable[[DecodedImage, float], Result]

_NO_FRAME = TimedFrame(math.nan, held(None))
REFRESH_SECONDS = 5.0
# Cells along the shorter side. At 224 pixels, a cell is 4 x 4.
_CELLS = 56
# The changes that count, in levels of 255: of the light, and of 2 x 2 cells in any one colour.
_LIGHT_LEVELS = 16.0
_SPOT_LEVELS = 24.0
# Motion counts from this many cells, if it changes the picture by this many levels, and explains
# this many times what noise would.
_MOTION_CELLS = 0.1
_MOTION_LEVELS = 1.0
_MOTION_OVER_NOISE = 25.0
# A new label that leads by less than this is computed once more before it is reused.
_NARROW_LOGITS = 0.5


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
                    for view, image in zip(views, frame.load(), strict=True):
                        yield view.result(frame, image, heads, started_ms)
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
    """What a stream remembers of one region, for as long as one model answers."""

    def __init__(
        self, name: str | None, answer: Answer, skip_unchanged: bool, smooth_seconds: float
    ) -> None:
        self._name, self._answer = name, answer
        self._skips, self._smooth_seconds = skip_unchanged, smooth_seconds
        self._last, self._last_model = LastAnswer(), ""
        self._mean, self._mean_model = np.zeros(1), ""
        self._weight, self._seconds = 0.0, -math.inf

    def result(
        self, frame: TimedFrame, image: DecodedImage, heads: Heads, started_ms: float
    ) -> Result:
        compute = partial(self._answer, image, started_ms)
        if heads.model_id != self._last_model:
            self._last, self._last_model = LastAnswer(), heads.model_id
        if self._skips:
            pixels = image.pixels(heads.manifest.model)
            result, reused = self._last.answer(pixels, frame.seconds, compute)
        else:
            result, reused = compute(), False
        if reused:
            ms = now_ms() - started_ms
            stages = {"preprocess": ms}
            result = replace(result, latency_ms=ms, late=False, bytes_sent=0, stages_ms=stages)
        return replace(
            result,
            logits=self._smoothed(result, frame.seconds),
            region=self._name,
            seconds=frame.seconds,
            reused=reused,
            dropped=frame.dropped,
            age_ms=1000 * (time.monotonic() - frame.arrived) if frame.live else None,
        )

    def _smoothed(self, result: Result, seconds: float) -> np.ndarray:
        """A weighted mean of all frames so far, in which a weight falls by e in `smooth_seconds`.

        It averages probabilities, not logits, so that one extreme frame cannot outvote many.
        """
        logits, task = result.logits, TASKS[result.output_kind]
        if not self._smooth_seconds or not np.isfinite(logits).all():  # A NaN would stay for good.
            return logits.copy()
        if result.model != self._mean_model:
            self._mean, self._mean_model, self._weight = np.zeros(1), result.model, 0.0
        self._weight = 1 + self._weight * math.exp((self._seconds - seconds) / self._smooth_seconds)
        self._seconds = seconds
        self._mean = self._mean + (task.to_average(logits) - self._mean) / self._weight
        return task.from_average(self._mean).astype(logits.dtype)


def _min_side(manifest: Manifest, regions: Regions) -> int:
    return max(side_to_decode(region or WHOLE, manifest.min_side) for region in regions.values())


class LastAnswer:
    """The last computed result, and the scene that it was for.

    Frames are compared as the model sees them, averaged over small cells, which removes most sensor
    noise. The part of their difference that a change of light explains is taken out. What is left
    is searched for a change in one place, and for a slight motion of the whole picture.
    """

    def __init__(self) -> None:
        self._result: Result | None = None
        self._cells: np.ndarray = np.zeros(0)
        self._seconds = 0.0
        self._unconfirmed = False

    def answer(
        self, pixels: np.ndarray, seconds: float, compute: Callable[[], Result]
    ) -> tuple[Result, bool]:
        """The result for a frame or a clip, and whether it is the last one again."""
        cells, last = _cells(pixels), self._result
        still = (
            last is not None
            and seconds - self._seconds < REFRESH_SECONDS
            and not any(map(_differ, self._cells, cells))
        )
        if last and still and (not self._unconfirmed or np.array_equal(cells, self._cells)):
            return last, True
        self._result, self._cells, self._seconds = compute(), cells, seconds
        self._unconfirmed = not still and last is not None and _is_narrow_change(last, self._result)
        return self._result, False


def _is_narrow_change(last: Result, new: Result) -> bool:
    """Noise alone can give such an answer, which should not then stand for seconds."""
    if new.index == last.index:
        return False
    second, best = np.sort(new.logits)[-2:]
    return bool(best - second < _NARROW_LOGITS)


def _cells(pixels: np.ndarray) -> np.ndarray:
    """Shaped (frames, channels, rows, columns)."""
    height, width, channels = pixels.shape[-3:]
    side = max(min(height, width) // _CELLS, 2 if min(height, width) >= 16 else 1)
    frames = [
        np.asarray(Image.fromarray(frame if channels > 1 else frame[..., 0]).reduce(side))
        for frame in pixels.reshape(-1, height, width, channels)
    ]
    cells = np.reshape(frames, (len(frames), *frames[0].shape[:2], channels))
    return cells.transpose(0, 3, 1, 2).astype(np.float32, order="C")


def _differ(before: np.ndarray, after: np.ndarray) -> bool:
    change = after - before
    if min(change.shape[1:]) < 2:
        return bool(np.abs(change).max() > _SPOT_LEVELS)
    # Their mean has no noise in common with their difference, which would bias both fits.
    both = (before + after) / 2
    light = _light(both, change)
    if np.sqrt(np.square(light).mean(axis=(1, 2)).max()) > _LIGHT_LEVELS:
        return True
    change -= light
    spots = change[:, 1:] + change[:, :-1]
    spots = (spots[:, :, 1:] + spots[:, :, :-1]) / 4
    return bool(np.abs(spots).max() > _SPOT_LEVELS) or _has_moved(both, change)


def _light(both: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The part of `change` that a gain and an offset in each colour explain."""
    centred = both - both.mean(axis=(1, 2), keepdims=True)
    variance = np.square(centred).mean(axis=(1, 2), keepdims=True)
    gain = (centred * change).mean(axis=(1, 2), keepdims=True) / (variance + 1)
    return gain * centred + change.mean(axis=(1, 2), keepdims=True)


def _has_moved(both: np.ndarray, change: np.ndarray) -> bool:
    """Fits a shift, a zoom and a turn to `change`, by least squares on the picture's slopes."""
    down, right = np.gradient(both.mean(axis=0))
    y, x = np.meshgrid(*(np.linspace(-1.2, 1.2, n) for n in down.shape), indexing="ij")
    effects = np.stack([down, right, y * down + x * right, x * down - y * right]).reshape(4, -1)
    seen = change.mean(axis=0).ravel()
    moments = np.einsum("in,n->i", effects, seen)
    motion = np.linalg.solve(np.einsum("in,jn->ij", effects, effects) + np.eye(4), moments)
    least = max(_MOTION_LEVELS**2 * seen.size, _MOTION_OVER_NOISE * np.square(seen).mean())
    return bool(motion @ moments > least and np.linalg.norm(motion) > _MOTION_CELLS)

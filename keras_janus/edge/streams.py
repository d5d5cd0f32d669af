"""Following a stream: a result a frame and region, with still scenes reused and scores smoothed."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.core.checks import non_negative_number, positive_number
from keras_janus.core.clock import now_ms
from keras_janus.core.task import TASKS
from keras_janus.edge.collecting import Collector
from keras_janus.edge.result import Result
from keras_janus.edge.stillness import LastAnswer
from keras_janus.media.frames import TimedFrame, held, read_ahead, thinned, windows
from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import WHOLE, Region, Regions, side_to_decode
from keras_janus.media.streams import Options, StreamSource, reader_of
from keras_janus.teaching.heads import Heads

logger = logging.getLogger("keras_janus")

# Takes a frame, and the time at which its deadline started.
Answer = Callable[[DecodedImage, float], Result]

_NO_FRAME = TimedFrame(math.nan, held(None))
# A frame whose proportions are within this factor of the model's input is taken as a photo is.
_SAME_PROPORTIONS = 1.1
_SAME_REGION = 0.02  # Of the frame, on each side.


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `Client.stream`."""

    regions: Regions
    fps: float | None = None
    skip_unchanged: bool = False
    smooth_seconds: float = 0
    live: bool | None = None
    collect: str | os.PathLike[str] | None = None


class Answered(NamedTuple):
    """A result, and the region that it is for. A clip has no `image`."""

    result: Result
    image: Image.Image | None = None


# Between answers come the seconds for which a camera's next frame has been awaited.
News = Generator[Answered | float, None, None]


class Stream:
    """As `Client.stream`. Setting `stop` ends it and releases its source.

    `answering` gives the next frame's model. Nothing that a former one said is reused or averaged.
    """

    def __init__(
        self,
        answer: Answer,
        answering: Callable[[], Heads],
        source: StreamSource,
        options: StreamOptions,
    ) -> None:
        regions, fps, collect = options.regions, options.fps, options.collect
        if fps is not None:
            positive_number("fps", fps)
        non_negative_number("smooth_seconds", options.smooth_seconds)
        self._answering, self._regions, self._fps = answering, regions, fps
        self.stop, self._told = threading.Event(), set[str]()
        self._learn_of(answering())
        video = self._heads.manifest.takes_video
        if video and (part := next(filter(None, regions.values()), collect)):
            raise ValueError(
                f"A video model sees whole frames, and collects none. Received: {part}"
            )
        self._read = reader_of(source, Options(fps, options.live, self._side, every_frame=video))
        self._views = [_View(name, answer, options) for name in regions]
        self._collector = None if collect is None else Collector(collect)

    def results(self) -> Generator[Result, None, None]:
        with closing(self.news()) as news:
            yield from (item.result for item in news if isinstance(item, Answered))

    def news(self) -> News:
        frames, awaited = read_ahead(self._frames(), self.stop, idle=_NO_FRAME), None
        with self._collector or nullcontext(), closing(frames):
            for frame in frames:
                if frame is not _NO_FRAME:
                    yield from self._answers(frame)
                    # A recording's clock stands still while it is awaited.
                    awaited = time.monotonic() if frame.live or frame.untimed else None
                elif awaited:
                    yield time.monotonic() - awaited

    def _answers(self, frame: TimedFrame) -> News:
        try:
            if (heads := self._answering()) is not self._heads:
                self._learn_of(heads)
            started_ms = now_ms()
            for view, (decoded, region) in zip(self._views, frame.load(), strict=True):
                result = view.result(frame, decoded, heads, started_ms)
                if self._collector and not result.reused:
                    self._collector.offer(result, decoded.image, region)
                yield Answered(result, None if heads.manifest.takes_video else decoded.image)
                started_ms = now_ms()
        except ValueError:
            if not self.stop.is_set():  # Else another thread has just closed the client.
                raise

    def _frames(self) -> Generator[TimedFrame, None, None]:
        """On the decoding thread. A frame's `load` gives what `_cut` makes of it."""
        manifest = self._heads.manifest
        read = self._read
        del self._read  # It refers back to us, and that circle would keep the source alive.
        with closing(read(self.stop)) as frames:
            clips = windows(frames, manifest.preprocessing, manifest.image_shape[0])
            for frame in thinned(clips, self._fps) if manifest.takes_video else frames:
                # Most live frames may be dropped, so only the one that is taken is converted.
                cut = partial(self._cut, frame) if frame.live else held(self._cut(frame))
                yield replace(frame, load=cut)

    def _cut(self, frame: TimedFrame) -> list[tuple[DecodedImage, Region | None]]:
        """Each region's image for the latest model, and the region that was stretched, if any."""
        manifest = self._heads.manifest
        if manifest.takes_video:
            return [(DecodedImage(frame.load(), manifest), None)]
        image = load_image(frame.load())
        regions = [region or self._whole(image) for region in self._regions.values()]
        return [(DecodedImage(image, manifest, region), region) for region in regions]

    def _side(self) -> int:
        """The least that a frame must be decoded at."""
        side = self._heads.manifest.min_side
        return max(side_to_decode(region or WHOLE, side) for region in self._regions.values())

    def _learn_of(self, heads: Heads) -> None:
        self._heads, lessons = heads, heads.lessons.lessons
        self._lessons_are_stretched = 2 * sum(x.stretched for x in lessons) > len(lessons)
        # Whole photos may have been cut to any region beforehand, and so tell nothing.
        taught = sorted({lesson.region for lesson in lessons if lesson.region} - {WHOLE})
        has_whole = any(lesson.region in (None, WHOLE) for lesson in lessons)
        for region in (x or WHOLE for x in self._regions.values()):
            nearest = min(taught, key=partial(_distance, region), default=region)
            if _distance(region, nearest) > _SAME_REGION and not (has_whole and region == WHOLE):
                self._tell(
                    f"The lessons show the region {_text(nearest)}, and this stream looks at "
                    f"{_text(region)}. Use theirs, or teach photos of this one"
                )

    def _whole(self, image: Image.Image) -> Region | None:
        """With no region given, all of the frame is seen, unless the lessons were cropped."""
        manifest = self._heads.manifest
        if self._lessons_are_stretched:
            return WHOLE
        rows, columns = manifest.preprocessing.size
        ratio = image.width * rows / (image.height * columns)
        crops = any(isinstance(x.resize, int) for x in manifest.preprocessings)
        if not crops or max(ratio, 1 / ratio) < _SAME_PROPORTIONS:
            return None
        if not self._heads.lessons.lessons:
            return WHOLE
        self._tell(
            "The lessons were cropped to their centres, so the frames are too, and their sides go "
            "unseen. To see all, teach with --region 0,0,1,1"
        )
        return None

    def _tell(self, warning: str) -> None:
        if warning not in self._told:
            self._told.add(warning)
            logger.warning("%s", warning)


def _distance(region: Region, other: Region) -> float:
    return float(np.abs(np.subtract(region, other)).max())


def _text(region: Region) -> str:
    return ",".join(f"{side:g}" for side in region)


class _View:
    """What a stream remembers of one region, for as long as one model answers."""

    def __init__(self, name: str | None, answer: Answer, options: StreamOptions) -> None:
        self._name, self._answer, self._smooth_seconds = name, answer, options.smooth_seconds
        self._last = LastAnswer() if options.skip_unchanged else None
        self._mean, self._mean_model = np.zeros(1), ""
        self._weight, self._seconds = 0.0, -math.inf

    def result(
        self, frame: TimedFrame, image: DecodedImage, heads: Heads, started_ms: float
    ) -> Result:
        compute = partial(self._answer, image, started_ms)
        if self._last:
            pixels = image.pixels(heads.manifest.frozen or heads.manifest.model)
            result, reused = self._last.answer(pixels, frame.seconds, heads.model_id, compute)
        else:
            result, reused = compute(), False
        if reused:
            ms = now_ms() - started_ms
            result = replace(result, latency_ms=ms, stages_ms={"preprocess": ms})
            result = replace(result, late=False, bytes_sent=0, cost=0.0)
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

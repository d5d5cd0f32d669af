"""Classifying files: images, videos frame by frame, and videos as averaged clips."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.shot import Shot
from keras_janus.core.clock import now_ms
from keras_janus.edge.result import Result
from keras_janus.media.folders import find_inputs
from keras_janus.media.images import ImageError, ImageSource
from keras_janus.media.regions import Region
from keras_janus.media.video import is_video, read_clips, read_frames

WHOLE = ""  # Stands for a region's name where there are no regions.


@dataclass(frozen=True)
class Item:
    """A file's result or error. `time_s` is set for one frame of a video."""

    file: Path
    result: Result | None = None
    error: str | None = None
    time_s: float | None = None
    region: str = WHOLE


@dataclass(frozen=True)
class FileClassifier:
    """Works through files one at a time, so that memory does not grow with their number.

    `answer` takes a shot, and the time at which work on it began.
    """

    answer: Callable[[Shot, float], Result]
    manifest: Manifest
    regions: Mapping[str, Region]
    clips: int = 10
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.regions and self.manifest.takes_video:
            raise ValueError(f"A video model sees whole frames. Received: regions={self.regions}")

    def items(self, given: Path) -> Iterator[Item]:
        """Yields in order. A file that cannot be read yields its error, and the rest go on."""
        wants_video, found = self.manifest.takes_video, False
        videos = True if wants_video else None if self.fps else False
        for path in find_inputs(given, videos) if given.is_dir() else [given]:
            found = True
            try:
                yield from self._items_of(path)
            except (ImageError, ImportError) as error:
                yield Item(path, error=str(error))
        if not found:
            yield Item(given, error=f"{given} holds no {'videos' if wants_video else 'images'}")

    def results(self, source: ImageSource) -> dict[str, Result]:
        """By region, from one decoding of a picture, or of a video for a video model."""
        manifest, started_ms, found = self.manifest, now_ms(), {}
        if manifest.takes_video:
            video: Any = source
            clips = read_clips(video, manifest.preprocessing, manifest.image_shape[0], self.clips)
            return {WHOLE: _averaged([self.answer(Shot(x, manifest), now_ms()) for x in clips])}
        for name in self.regions or [WHOLE]:
            found[name] = self.answer(Shot(source, manifest, self.regions.get(name)), started_ms)
            started_ms = now_ms()
        return found

    def _items_of(self, path: Path) -> Iterator[Item]:
        by_frame = not self.manifest.takes_video and is_video(path)
        for seconds, source in read_frames(path, self.fps) if by_frame else [(None, path)]:
            for region, result in self.results(source).items():
                yield Item(path, result, time_s=seconds, region=region)


def _averaged(results: list[Result]) -> Result:
    """Mean logits, summed costs, and the route that most clips took."""
    routes = [(result.plan, result.answered_by) for result in results]
    usual = results[routes.index(Counter(routes).most_common(1)[0][0])]
    stages: Counter[str] = Counter()
    for result in results:
        stages.update(result.stages_ms)
    return replace(
        usual,
        logits=np.mean([result.logits for result in results], axis=0),
        latency_ms=sum(result.latency_ms for result in results),
        late=any(result.late for result in results),
        bytes_sent=sum(result.bytes_sent for result in results),
        stages_ms=dict(stages),
        sure=None if usual.sure is None else all(result.sure for result in results),
    )

"""Classifying files: images, videos frame by frame, and videos as averaged clips."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.clock import now_ms
from keras_janus.edge.result import Result
from keras_janus.media.folders import find_inputs
from keras_janus.media.images import ImageError, ImageSource, load_image
from keras_janus.media.preprocessing import Region, side_to_decode
from keras_janus.media.video import is_video, read_clips, read_frames


@dataclass(frozen=True)
class Item:
    """A file's result or error. `time_s` is set for one frame of a video."""

    file: Path
    result: Result | None = None
    error: str | None = None
    time_s: float | None = None


@dataclass(frozen=True)
class FileClassifier:
    """Works through files one at a time, so that memory does not grow with their number.

    `answer` takes a shot, and the time at which work on it began.
    """

    answer: Callable[[DecodedImage, float], Result]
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

    def results(self, source: ImageSource) -> list[Result]:
        """One for each region, or else for the whole picture, or for a video model's video."""
        manifest, started_ms, results = self.manifest, now_ms(), []
        if manifest.takes_video:
            video: Any = source
            clips = read_clips(video, manifest.preprocessing, manifest.image_shape[0], self.clips)
            return [
                _averaged([self.answer(DecodedImage(clip, manifest), now_ms()) for clip in clips])
            ]
        if not self.regions:
            return [self.answer(DecodedImage(source, manifest), started_ms)]
        side = max(side_to_decode(region, manifest.min_side) for region in self.regions.values())
        whole = load_image(source, min_side=side)
        whole.info.clear()  # It is upright, and its EXIF data would turn it again.
        for name, region in self.regions.items():
            result = self.answer(DecodedImage(whole, manifest, region), started_ms)
            results.append(replace(result, region=name))
            started_ms = now_ms()
        return results

    def _items_of(self, path: Path) -> Iterator[Item]:
        by_frame = not self.manifest.takes_video and is_video(path)
        for seconds, source in read_frames(path, self.fps) if by_frame else [(None, path)]:
            yield from (Item(path, result, time_s=seconds) for result in self.results(source))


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

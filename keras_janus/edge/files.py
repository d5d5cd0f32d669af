"""Classifying files: images, videos frame by frame, and videos as averaged clips."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.edge.result import Result
from keras_janus.media.folders import find_inputs
from keras_janus.media.images import ImageError, ImageSource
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
    """Works through files one at a time, so that memory does not grow with their number."""

    classify: Callable[[ImageSource], Result]
    manifest: Manifest
    clips: int = 10
    fps: float | None = None

    def items(self, inputs: Sequence[Path]) -> Iterator[Item]:
        """Yields in order. A file that cannot be read yields its error, and the rest go on."""
        wants_video = self.manifest.takes_video
        for given in inputs:
            found = False
            videos = True if wants_video else None if self.fps else False
            for path in find_inputs(given, videos) if given.is_dir() else [given]:
                found = True
                try:
                    yield from self._items_of(path, wants_video)
                except (ImageError, ImportError) as error:
                    yield Item(path, error=str(error))
            if not found:
                yield Item(given, error=f"{given} holds no {'videos' if wants_video else 'images'}")

    def _items_of(self, path: Path, wants_video: bool) -> Iterator[Item]:
        if wants_video:
            manifest = self.manifest
            clips = read_clips(path, manifest.preprocessing, manifest.image_shape[0], self.clips)
            yield Item(path, _averaged([self.classify(clip) for clip in clips]))
        elif is_video(path):
            for seconds, frame in read_frames(path, self.fps):
                yield Item(path, self.classify(frame), time_s=seconds)
        else:
            yield Item(path, self.classify(path))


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

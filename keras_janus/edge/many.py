"""`Client.classify_many`."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.core.clock import now_ms
from keras_janus.edge.crew import Crew
from keras_janus.edge.result import Result
from keras_janus.media.images import ENCODED, ImageError, ImageSource
from keras_janus.media.preprocessing import check_region

_Taken = ImageSource | DecodedImage | ImageError


def classify_many(
    hire: Callable[[], Crew], paths: Iterable[ImageSource], region: Sequence[float] | None
) -> Generator[Result | ValueError, None, None]:
    """Wrong arguments raise at once, and not at the first result."""
    if isinstance(paths, ENCODED) or not isinstance(paths, Iterable):
        raise ValueError(
            "`paths` must be an iterable of files, such as `Path(folder).rglob('*.jpg')`. "
            f"Received: paths={paths!r:.100}"
        )
    part = None if region is None else check_region(region)
    crew = hire()
    manifest = crew.model.manifest
    if part and manifest.takes_video:
        raise ValueError(f"A video model sees whole frames. Received: region={part}")

    def read(source: ImageSource) -> DecodedImage | ImageError:
        try:
            return DecodedImage(source, manifest, part)
        except ImageError as error:
            return _without_frames(error)

    def take(source: ImageSource) -> _Taken:
        """An array or a PIL image may be refilled or closed once the next is asked for."""
        if isinstance(source, str | os.PathLike | bytes):
            return source
        shot = read(source)
        return shot.shrunk() if isinstance(shot, DecodedImage) else shot

    def work(taken: _Taken) -> Result | ValueError:
        started_ms = now_ms()
        shot = taken if isinstance(taken, DecodedImage | ImageError) else read(taken)
        return crew.answer(shot, started_ms) if isinstance(shot, DecodedImage) else shot

    return crew.map(work, map(take, paths))


def _without_frames(error: ImageError) -> ImageError:
    """A traceback would keep the half-decoded picture for as long as the caller keeps the error."""
    link: BaseException | None = error
    while link:
        link.__traceback__, link = None, link.__context__
    return error

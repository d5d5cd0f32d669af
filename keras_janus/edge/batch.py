"""Answering many files: on all cores, and by region or by clip."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError, Manifest
from keras_janus.core.clock import now_ms
from keras_janus.core.threads import resolve_threads, single_blas_thread, trim_heap
from keras_janus.edge.budget import Budget, OrderedBudget
from keras_janus.edge.device import Device
from keras_janus.edge.remote import Transport
from keras_janus.edge.result import Result
from keras_janus.media.images import ImageError, ImageSource, load_image
from keras_janus.media.preprocessing import Region, side_to_decode
from keras_janus.media.video import read_clips
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiler import warm_up
from keras_janus.runtime.registry import RuntimeOptions, open_engine

T = TypeVar("T")
Task = TypeVar("Task")
_Taken = ImageSource | DecodedImage | ImageError


class Batch:
    """Workers for one `map`. They keep `device`'s model, whatever becomes of its client.

    They share one planner and one link, and each has a single-thread engine. `options` are those
    of `device`'s engine, which is the first worker's if it has one thread.
    """

    def __init__(
        self,
        device: Device,
        transport: Transport | None,
        options: RuntimeOptions,
        deadline_ms: float | None,
        workers: int | None = None,
    ) -> None:
        self.model, self.deadline_ms, self.has_link = device.model, deadline_ms, bool(transport)
        self._device = Device(self.model, device.engine, device.profile, transport)
        if isinstance(device.budget, Budget):
            self._device.budget = OrderedBudget(device.budget)
        load = partial(_another_engine, device.engine, self.model.bundle, options)
        others = [load] * (resolve_threads(workers or options.threads) - 1)
        self._pool = WorkerPool(device.engine if options.threads == 1 else load, *others)

    def answer(self, image: DecodedImage, started_ms: float) -> Result:
        """For the `work` of `map` to call."""
        asked_ms = now_ms()
        with self._pool.borrowed() as engine, single_blas_thread():
            started_ms += now_ms() - asked_ms  # Loading an engine is no part of a frame.
            return self._device.answer(image, started_ms, self.deadline_ms, engine)

    def map(self, work: Callable[[Task], T], tasks: Iterable[Task]) -> Generator[T, None, None]:
        """Yields in order, and closes the batch. `tasks` is read in the caller's thread."""
        budget = self._device.budget
        try:
            self._device.connect(strict=False)
            if isinstance(budget, OrderedBudget):
                yield from self._pool.stream(partial(budget.run, work), budget.numbered(tasks))
            else:
                yield from self._pool.stream(work, tasks)
        finally:
            self.close()

    def classify(
        self, sources: Iterable[ImageSource], region: Region | None
    ) -> Generator[Result | ValueError, None, None]:
        """As `Client.classify_many`."""
        manifest = self.model.manifest
        if region and manifest.takes_video:
            raise ValueError(f"A video model sees whole frames. Received: region={region}")

        def read(source: ImageSource) -> DecodedImage | ImageError:
            try:
                return DecodedImage(source, manifest, region)
            except ImageError as error:
                return _without_frames(error)

        def take(source: ImageSource) -> _Taken:
            """An array or a PIL image may be refilled or closed once the next is asked for."""
            if isinstance(source, str | os.PathLike | bytes):
                return source
            image = read(source)
            return image.shrunk() if isinstance(image, DecodedImage) else image

        def work(taken: _Taken) -> Result | ValueError:
            started_ms = now_ms()
            image = taken if isinstance(taken, DecodedImage | ImageError) else read(taken)
            return self.answer(image, started_ms) if isinstance(image, DecodedImage) else image

        return self.map(work, map(take, sources))

    def close(self) -> None:
        """Drops what has not started, and waits for the rest."""
        self._device.close()
        self._pool.close()
        trim_heap()


def _another_engine(loaded: Engine, bundle: BundleFolder, options: RuntimeOptions) -> Engine:
    try:
        engine = open_engine(bundle, loaded.name, 1, options.providers, only=set(loaded.models))
    except (BundleError, FileNotFoundError):  # The folder has got another model meanwhile.
        return loaded
    warm_up(engine, bundle.manifest)
    return engine


def _without_frames(error: ImageError) -> ImageError:
    """A traceback would keep the half-decoded picture for as long as the caller keeps the error."""
    link: BaseException | None = error
    while link:
        link.__traceback__, link = None, link.__context__
    return error


@dataclass(frozen=True)
class FileClassifier:
    """`answer` takes an image, and the time at which work on it began."""

    answer: Callable[[DecodedImage, float], Result]
    manifest: Manifest
    regions: Mapping[str, Region]
    clips: int = 10

    def __post_init__(self) -> None:
        if self.regions and self.manifest.takes_video:
            raise ValueError(f"A video model sees whole frames. Received: regions={self.regions}")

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
        whole = source if isinstance(source, np.ndarray) else load_image(source, min_side=side)
        for name, region in self.regions.items():
            result = self.answer(DecodedImage(whole, manifest, region), started_ms)
            results.append(replace(result, region=name))
            started_ms = now_ms()
        return results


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
        cost=sum(result.cost for result in results),
        late=any(result.late for result in results),
        bytes_sent=sum(result.bytes_sent for result in results),
        stages_ms=dict(stages),
        sure=None if usual.sure is None else all(result.sure for result in results),
    )

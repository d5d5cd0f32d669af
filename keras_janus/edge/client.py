"""The device's side of Janus: every frame is planned, and every frame gets an answer."""

import asyncio
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Self

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.watching import FolderWatch, read_consistently
from keras_janus.core.clock import check_deadline, now_ms
from keras_janus.core.network import Network
from keras_janus.core.profile import Profile
from keras_janus.core.threads import after_fork, resolve_threads, trim_heap
from keras_janus.edge import notices
from keras_janus.edge.batch import Batch
from keras_janus.edge.connection import Connections
from keras_janus.edge.device import Device, Model
from keras_janus.edge.events import HOLD_SECONDS, Event, EventFinder
from keras_janus.edge.options import Rules
from keras_janus.edge.remote import Remote, Transport
from keras_janus.edge.result import Result
from keras_janus.edge.streams import Stream, StreamOptions
from keras_janus.media.images import ENCODED, ImageSource
from keras_janus.media.preprocessing import check_region, check_regions
from keras_janus.media.streams import StreamSource
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.protocol import TOKEN_VARIABLE
from keras_janus.runtime.registry import RuntimeOptions
from keras_janus.teaching import teacher
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.learning import open_pool
from keras_janus.teaching.report import warn_of_lessons

logger = logging.getLogger("keras_janus")

PathLike = str | os.PathLike[str]


class Client:
    """Classifies on this device, with a server's help where that is better. Needs no TensorFlow.

    It is safe across threads and forks. A server that is down, slow or overloaded never raises. A
    wrong token or certificate raises a `ValueError`, as does a wrong model at the start. It
    follows its folder: each frame is answered by the model and the lessons that it then holds.
    A bundle from `create` runs its cascade, unless an argument such as `cost` says otherwise.

    Args:
        bundle: The folder of a bundle, or of its device copy.
        server: The URL of `keras-janus serve`. Without one, everything runs on the edge.
        deadline_ms: The time allowed from the call to its answer. Without one, nothing is pruned.
        policy: "adaptive" takes the most accurate plan that meets the deadline; "janus" takes the
            one with the least alpha, as the paper does.
        point: Forces the split point.
        alpha: Forces the paper's schedule at this level.
        fallback: With "race", the edge starts on a frame at the last moment at which it can still
            be in time. With "on_failure", only after an error or a long silence.
        min_agreement: Rules out plans that agree with the unpruned model on less than this share
            of images, even if the frame is then late. With `offload="unsure"` it is the
            agreement to reach, by default 0.96.
        allow_images: False rules out sending the image itself.
        token: The server's bearer token; by default `$KERAS_JANUS_TOKEN`.
        ca_file: The authority to trust for an https server, in place of the system's.
        threads: The runtime's threads; by default one a core, up to eight.
        codec: Forces the token codec: "quant", or the lossless "float32" or "lzw".
        cost: Takes the most accurate level that does at most this share of the unpruned work.
        offload: With "auto", a frame goes wherever its answer is best. With "unsure", the edge
            answers first, and only a frame that it is unsure of gets a second opinion.
        mean_cost: Runs the cascade with the best agreement whose mean work is at most this share
            of the unpruned model's. Where frames are harder than calibration's, only the least
            sure get a second opinion. It implies "unsure".
        runtime: "litert", "onnx", or "auto" for the faster of those that are installed.
        providers: ONNX Runtime's execution providers, the preferred first.
        known_share: The share of photos of the classes that are not called `unknown`, by default
            0.95. With 1, none is.
        allow_other_model: If the server has another model, warns and answers alone.
        load_engine: Stands in for `runtime.profiles.edge_engine`, to slow or to share an engine.
        transport: Stands in for the way to `server`. It is called for each model that is opened.

    >>> import tempfile
    >>> import keras_janus as kj, numpy as np
    >>> model = kj.ViT((32, 32, 3), 4, 4, 2, 16, num_classes=2, labels=["cat", "dog"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with Client(kj.export_bundle(model, folder), cost=0.5) as client:
    ...         result = client.classify(np.zeros((48, 64, 3), np.uint8))
    >>> result.label in ("cat", "dog"), result.answered_by, result.plan.cost <= 0.5
    (True, 'edge', True)
    """

    def __init__(
        self,
        bundle: PathLike,
        server: str | None = None,
        *,
        deadline_ms: float | None = None,
        policy: str = "adaptive",
        point: int | None = None,
        alpha: float | None = None,
        fallback: str = "race",
        min_agreement: float | None = None,
        allow_images: bool = True,
        token: str | None = None,
        ca_file: PathLike | None = None,
        threads: int | None = None,
        codec: str | None = None,
        cost: float | None = None,
        offload: str = "auto",
        runtime: str = "auto",
        providers: Sequence[str] = (),
        mean_cost: float | None = None,
        known_share: float | None = None,
        allow_other_model: bool = False,
        load_engine: Callable[..., tuple[Engine, Profile]] = edge_engine,
        transport: Callable[[Model], Transport] | None = None,
    ) -> None:
        self._deadline_ms = check_deadline(deadline_ms)
        providers = (providers,) if isinstance(providers, str) else tuple(providers)
        self._options = RuntimeOptions(runtime, resolve_threads(threads), providers)
        rules = Rules(
            policy,
            point,
            alpha,
            min_agreement,
            allow_images,
            codec,
            fallback,
            cost,
            offload,
            mean_cost,
        )
        self._read_model = functools.partial(Model, rules=rules, known_share=known_share)
        if server is not None:
            token = token or os.environ.get(TOKEN_VARIABLE)
            transport = functools.partial(_remote, server, token, ca_file)
        self._load_engine, self._transport = load_engine, transport
        self._watch, self._closed = FolderWatch(bundle), False
        self._opening = threading.Lock()
        self._streams: weakref.WeakSet[threading.Event] = weakref.WeakSet()
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        device = read_consistently(
            bundle, lambda x: self._open(self._read_model(x), strict=not allow_other_model)
        )
        self._device: Device | None = device
        self._model = device.model
        if not transport and point not in (None, self._model.manifest.geometry.edge_only):
            logger.warning("There is no server, so point=%s runs wholly on the edge", point)
        notices.warn_of_setup(self._model.bundle.folder, self._model.calibration, device.strategy)
        _clients.add(self)

    def classify(
        self,
        image: ImageSource,
        *,
        deadline_ms: float | None = None,
        region: Sequence[float] | None = None,
    ) -> Result:
        """Answers one frame.

        Args:
            image: A path, encoded bytes, a PIL image or a uint8 RGB array. A video model takes
                one clip: an array of frames, or a video, whose middle clip is used.
            deadline_ms: The deadline of this frame alone.
            region: The part to look at: left, top, right and bottom, as shares of the picture. It
                is stretched to the network's input, so that all of it is seen.
        """
        return self._classify(image, region, deadline_ms, now_ms())

    async def classify_async(
        self,
        image: ImageSource,
        *,
        deadline_ms: float | None = None,
        region: Sequence[float] | None = None,
    ) -> Result:
        """`classify`, in a worker thread, so that the event loop goes on meanwhile."""
        return await asyncio.to_thread(self._classify, image, region, deadline_ms, now_ms())

    def classify_many(
        self, paths: Iterable[ImageSource], *, region: Sequence[float] | None = None
    ) -> Generator[Result | ValueError, None, None]:
        """Yields what `classify` gives for each file, in order, working on one file a core.

        For a file that cannot be read it yields the exception, and goes on. The model of the time
        of the call answers all. Leaving the loop, or closing the client, frees the workers.

        Args:
            paths: Any iterable, which is read up to 32 items a thread ahead of the results.
            region: The part of each picture to look at, as in `classify`.

        >>> import keras_janus as kj
        >>> with kj.Client("bundle/") as client:
        ...     first, second = client.classify_many(["cat.jpg", "gone.jpg"])
        >>> isinstance(first, kj.Result), str(second)
        (True, 'Cannot read gone.jpg: No such file or directory')
        """
        if isinstance(paths, ENCODED) or not isinstance(paths, Iterable):
            raise ValueError(
                "`paths` must be an iterable of files, such as `Path(folder).rglob('*.jpg')`. "
                f"Received: paths={paths!r:.100}"
            )
        part = None if region is None else check_region(region)
        return self._batch().classify(paths, part)

    def teach(
        self, image: ImageSource, label: str, *, region: Sequence[float] | None = None
    ) -> None:
        """Stores a lesson in the bundle's folder, with a copy of the picture, and uses it at once.

        A new `label` adds a class after the others, and a known one corrects the answer for this
        picture and ones like it. `Bundle.teach` takes many photos, and `Bundle.forget` deletes.

        >>> import tempfile
        >>> import keras_janus as kj, numpy as np
        >>> dark, light = (np.full((32, 32, 3), value, np.uint8) for value in (0, 255))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with Client(kj.export_bundle(kj.ViT((32, 32, 3), 8, 1, 2, 16), folder)) as client:
        ...         client.teach(dark, "night")
        ...         client.teach(light, "day")
        ...         client.classify(dark).label
        'night'
        """
        device = self._current()

        def pool(bundle: BundleFolder, networks: Sequence[Network]) -> WorkerPool:
            loaded = {network.name for network in networks} <= device.engine.models.keys()
            if loaded and device.model.has_networks_of(bundle):
                return WorkerPool(device.engine)
            return open_pool(bundle, networks, self._options.threads)

        photo = teacher.Photo(image, label, None if region is None else check_region(region))
        warn_of_lessons(*teacher.teach(self._watch.folder, [photo], pool))
        self._watch.look_again()
        self._current()

    def stream(
        self,
        source: StreamSource,
        *,
        fps: float | None = None,
        skip_unchanged: bool = False,
        smooth_seconds: float = 0,
        live: bool | None = None,
        region: Sequence[float] | None = None,
        regions: Mapping[str, Sequence[float]] | None = None,
        collect: PathLike | None = None,
    ) -> Generator[Result, None, None]:
        """Yields a result a frame. Leaving the loop, or closing the client, releases the source.

        Args:
            source: A video, a camera's number or device, an RTSP or HTTP URL, "-" for standard
                input, a pipe, or an iterable of images or of `(seconds, image)`.
            fps: The most frames to take a second. For bare images that are not live, their rate.
            skip_unchanged: Reuses the last answer while the scene is still, for up to 5 seconds.
            smooth_seconds: Averages the scores over about this long.
            live: Whether to take only the newest frame, and drop the rest. By default cameras
                are live, and recordings and iterables are not.
            region: The part to look at, as in `classify`.
            regions: Several parts, by name. Each frame then gives a result for each, in order.
            collect: A folder in which to save distinct frames, to teach later: up to 1,000, and
                the unknown and unsure ones first.

        >>> import tempfile
        >>> import keras_janus as kj, numpy as np
        >>> model = kj.ViT((32, 32, 3), 8, 1, 2, 16, num_classes=2)
        >>> frames = np.zeros((3, 48, 64, 3), np.uint8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with Client(kj.export_bundle(model, folder)) as client:
        ...         results = list(client.stream(frames, fps=2, skip_unchanged=True))
        >>> [(result.seconds, result.reused) for result in results]
        [(0.0, False), (0.5, True), (1.0, True)]
        """
        parts = check_regions(regions, region)
        options = StreamOptions(parts, fps, skip_unchanged, smooth_seconds, live, collect)
        return self._stream(source, options).results()

    def events(
        self,
        source: StreamSource,
        *,
        region: Sequence[float] | None = None,
        regions: Mapping[str, Sequence[float]] | None = None,
        hold_seconds: float = HOLD_SECONDS,
        ignore: Iterable[str] = (),
        fps: float | None = None,
        skip_unchanged: bool = False,
        smooth_seconds: float = 0,
        live: bool | None = None,
        collect: PathLike | None = None,
        on_result: Callable[[Result], object] | None = None,
    ) -> Generator[Event, None, None]:
        """Yields a start and an end for each item, as `Event` shows. The rest is as in `stream`.

        A camera's outage ends what is open, as do the stream's end and closing the client.

        Args:
            hold_seconds: How long a label must hold to start an event, and be gone to end it.
            ignore: Labels that give no event, such as that of the empty scene.
            on_result: Is called with each result that `stream` would yield.
        """
        finder = EventFinder(self._heads, hold_seconds, ignore)
        parts = check_regions(regions, region)
        options = StreamOptions(parts, fps, skip_unchanged, smooth_seconds, live, collect)
        return finder.events(self._stream(source, options).news(), on_result)

    def close(self) -> None:
        """Frees the engine and the connections. Frames under way are finished on the edge."""
        for stop in list(self._streams):
            stop.set()
        with self._opening:
            self._closed, device, self._device = True, self._device, None
        for batch in list(self._batches):
            batch.close()
        if device:
            device.close()
            del device
            trim_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _classify(
        self,
        image: ImageSource,
        region: Sequence[float] | None,
        deadline_ms: float | None,
        started_ms: float,
    ) -> Result:
        deadline_ms = check_deadline(deadline_ms)
        part = None if region is None else check_region(region)
        device = self._current()
        decoded = DecodedImage(image, device.model.manifest, part)
        return device.answer(decoded, started_ms, deadline_ms or self._deadline_ms)

    def _stream(self, source: StreamSource, options: StreamOptions) -> Stream:
        stream = Stream(self._answer, self._heads, source, options)
        self._streams.add(stream.stop)
        return stream

    def _heads(self) -> Heads:
        return self._current().model.heads

    def _answer(self, image: DecodedImage, started_ms: float) -> Result:
        return self._current().answer(image, started_ms, self._deadline_ms)

    def _batch(self, workers: int | None = None) -> Batch:
        device = self._current()
        transport = self._transport(device.model) if self._transport else None
        batch = Batch(device, transport, self._options, self._deadline_ms, workers)
        self._batches.add(batch)
        return batch

    def _current(self) -> Device:
        """The device for the next frame. One that was replaced still finishes those that it has."""
        with self._opening:
            if self._closed:
                raise ValueError("This client is closed")
            self._watch.on_change(self._reload)
            self._device = self._device or self._open(self._model, strict=False)
            return self._device

    def _reload(self, bundle: BundleFolder) -> None:
        model, former = self._read_model(bundle), self._device
        theirs, ours = model.manifest, self._model.manifest
        inputs = {(x.image_shape, x.preprocessing) for x in (ours, theirs)}
        if len(inputs) > 1 and (ours.takes_video or theirs.takes_video):  # Clips are read resized.
            raise ValueError(f"The new one in {bundle.folder} takes other clips: restart")
        if not (former and former.take(model)):
            self._device = self._open(model, strict=False)
            if former:
                former.close()
                del former
                trim_heap()
            notices.warn_of_setup(bundle.folder, model.calibration, self._device.strategy)
        if model.heads.model_id != self._model.heads.model_id:
            logger.info("The model %s answers from now on", model.heads.model_id)
        self._model = model

    def _open(self, model: Model, *, strict: bool) -> Device:
        # First, since a network that lacks the lessons may be why no level is cheap enough.
        notices.warn_of_lessons(model.bundle, model.heads, model.known_share)
        transport = self._transport(model) if self._transport else None
        # With nothing to plan, a rough profile does for a frame that brings its own deadline.
        rough = not transport and self._deadline_ms is None
        only = None if transport else model.networks_alone()
        engine, profile = self._load_engine(model.bundle, *self._options, rough=rough, only=only)
        device = Device(model, engine, profile, transport)
        try:
            device.connect(strict=strict)
        except BaseException:
            device.close()
            raise
        return device


def _remote(url: str, token: str | None, ca_file: PathLike | None, model: Model) -> Remote:
    return Remote(Connections(url, token, ca_file), model.manifest)


def _reopen_on_next_use() -> None:
    """A forked child shares its parent's sockets, and lacks its threads."""
    for client in _clients:
        client._opening, client._device = threading.Lock(), None
        client._batches.clear()


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
after_fork(_reopen_on_next_use)

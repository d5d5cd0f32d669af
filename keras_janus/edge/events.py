"""From a stream's results to a start and an end for each item."""

import difflib
import logging
import statistics
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np
from PIL import Image

from keras_janus.core.checks import non_negative_number
from keras_janus.core.task import TASKS
from keras_janus.edge.result import Result
from keras_janus.edge.stillness import changed_share
from keras_janus.edge.streams import Answered, News
from keras_janus.teaching.heads import Heads

logger = logging.getLogger("keras_janus")

HOLD_SECONDS = 0.5
PAYLOAD_VERSION = 1
# An outage lasts this long at least, and this many times the usual step between frames.
OUTAGE_SECONDS, _OUTAGE_STEPS = 3.0, 4
# So that fifteen steps of 1/30 s, or of a container's whole milliseconds, make half a second.
_SLACK_SECONDS = 1e-3
_LEAST_ITEM = 0.01  # The share of an ignored scene that an unknown item changes.

Reason = Literal["gone", "outage", "stopped"]


@dataclass(frozen=True)
class Event:
    """An item's start or its end, as `Client.events` yields them.

    Attributes:
        id: Random, and so unique across devices and restarts. A start and its end share it.
        kind: "start" or "end".
        region: The region's name, or None without `regions`.
        label: None for an unknown item.
        seconds: The stream's time of the first frame with the item, or for an end, without it.
        time: When this was decided, in UTC.
        top: The five best classes over the time that the label held, as in `Result.top`.
        model: The hash of the model that gave `label`.
        reason: Why it ended: the item is "gone", the camera had an "outage", or the stream
            "stopped". None for a start.
        image: The region, as a PIL image, at the surest frame so far. An unknown item's is the
            frame least like what is known. None for a video model.

    >>> import tempfile
    >>> import keras_janus as kj, numpy as np
    >>> empty, plate = (np.full((32, 32, 3), value, np.uint8) for value in (0, 255))
    >>> frames = [empty] * 10 + [plate] * 20 + [empty] * 10
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with kj.Client(kj.export_bundle(kj.ViT((32, 32, 3), 8, 1, 2, 16), folder)) as client:
    ...         client.teach(empty, "empty")
    ...         client.teach(plate, "plate")
    ...         events = list(client.events(frames, fps=10, ignore=["empty"]))
    >>> [(x.kind, x.label, x.seconds) for x in events if isinstance(x, kj.Event)]
    [('start', 'plate', 1.0), ('end', 'plate', 3.0)]
    """

    id: str
    kind: Literal["start", "end"]
    region: str | None
    label: str | None
    seconds: float
    time: datetime
    top: list[dict[str, int | str | float]] = field(repr=False, hash=False)
    model: str
    reason: Reason | None = None
    image: Image.Image | None = field(default=None, repr=False, compare=False)


def payload(event: Event, device: str) -> dict[str, Any]:
    """What `watch --events` prints with `--json`, publishes and posts."""
    told = vars(event) | {"seconds": round(event.seconds, 4), "time": utc_text(event.time)}
    del told["image"]
    return {"version": PAYLOAD_VERSION, "device": device, **told}


def utc_text(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class EventFinder:
    """Serves one stream. `answering` gives the model that answers now."""

    def __init__(
        self, answering: Callable[[], Heads], hold_seconds: float, ignore: Iterable[str]
    ) -> None:
        self._hold = non_negative_number("hold_seconds", hold_seconds)
        several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
        given: list[Any] = list(ignore) if several else [ignore]
        heads = answering()
        if fault := _fault(heads, given):
            raise ValueError(fault)
        self._answering, self._model, self._ignore = answering, heads.model_id, given
        self._debouncers: dict[str | None, Debouncer] = {}
        self._steps: deque[float] = deque(maxlen=5)
        self._seconds = 0.0

    def events(
        self, news: News, on_result: Callable[[Result], object] | None = None
    ) -> Generator[Event, None, None]:
        """If the stream fails, what is open ends before the error is raised."""
        with closing(news):
            try:
                for item in news:
                    if isinstance(item, Answered):
                        if on_result:
                            on_result(item.result)
                        yield from self._take(*item)
                    elif self._is_outage(item):
                        yield from self._end_all("outage")
            except Exception:
                yield from self._end_all("stopped")
                raise
        yield from self._end_all("stopped")

    def _take(self, result: Result, image: Image.Image | None) -> Iterator[Event]:
        region, seconds = result.region, result.seconds or 0.0
        # Frames that were dropped did come, so a busy device is no outage.
        step, self._seconds = (seconds - self._seconds) / (1 + result.dropped), seconds
        if self._debouncers and step > 0:
            if self._is_outage(step):
                yield from self._end_all("outage")
            self._steps.append(step)
        if result.model != self._model:
            self._model = result.model
            if fault := _fault(self._answering(), self._ignore):
                logger.warning("The model has changed. %s", fault)
        if region not in self._debouncers:
            self._debouncers[region] = Debouncer(self._hold, frozenset(self._ignore))
        yield from self._debouncers[region].add(result, image, seconds)

    def _is_outage(self, seconds: float) -> bool:
        usual = statistics.median_low(self._steps or [OUTAGE_SECONDS])
        return seconds > max(OUTAGE_SECONDS, self._hold, _OUTAGE_STEPS * usual)

    def _end_all(self, reason: Reason) -> list[Event]:
        return [event for each in self._debouncers.values() for event in each.end_all(reason)]


@dataclass
class _Item:
    """A label that has been seen. Its event is open once it has a `start`.

    `lead` is the time for which it was seen, less the time for which it was not. `image` is its
    surest frame so far, which had this `figure`. `total` sums the scores of `count` frames.
    """

    since: float
    lead: float = 0.0
    figure: float = -np.inf
    image: Image.Image | None = None
    total: np.ndarray | float = 0.0
    count: int = 0
    start: Event | None = None
    missed_since: float | None = None


class Debouncer:
    """Follows one region, by the stream's time. The label None is "unknown".

    Only a sigmoid model can have several labels open at once.
    """

    def __init__(self, hold_seconds: float, ignore: Collection[str]) -> None:
        self._hold, self._ignore = hold_seconds, ignore
        self._items: dict[str | None, _Item] = {}
        self._background: Image.Image | None = None  # The last frame that was known, and ignored.
        self._first: Image.Image | None = None  # The first that was unknown, and nearest to such.
        self._seconds, self._free_since, self._model = 0.0, -np.inf, ""

    def add(self, result: Result, image: Image.Image | None, seconds: float) -> Iterator[Event]:
        step, self._seconds = seconds - self._seconds, seconds
        seen = self._labels_in(result, image)
        yield from self._follow_items(result, seen, step)
        for label, figure in seen.items():
            item = self._items.setdefault(label, _Item(seconds))
            if figure > item.figure:
                item.figure, item.image = figure, image
        self._add_scores(result)
        if result.output_kind == "sigmoid" or not any(x.start for x in self._items.values()):
            for label in seen:
                if not self._items[label].start and self._is_long(self._items[label].lead):
                    yield self._start(label, result)

    def end_all(self, reason: Reason) -> list[Event]:
        items, self._items = self._items.values(), {}
        return [self._end(item, reason) for item in items if item.start]

    def _follow_items(
        self, result: Result, seen: Collection[str | None], step: float
    ) -> Iterator[Event]:
        for label, item in list(self._items.items()):
            if label in seen:
                item.lead, item.missed_since = min(item.lead + step, self._hold), None
            elif item.start:
                if item.missed_since is None:
                    item.missed_since = self._seconds
                if self._is_long(self._seconds - item.missed_since):
                    self._free_since = item.missed_since
                    yield self._end(self._items.pop(label), "gone")
            # An item on the verge of unknown would otherwise hold as neither.
            elif not (result.unknown and result.label == label):
                item.lead -= step
                if item.lead < 0:
                    del self._items[label]

    def _labels_in(self, result: Result, image: Image.Image | None) -> dict[str | None, float]:
        """Each with a figure that is higher for a frame that shows it better."""
        if result.label is None or not np.isfinite(result.logits).all():
            return {}
        if result.unknown:
            return self._unknown_in(result, image)
        logits = result.logits
        if result.output_kind == "sigmoid":
            above = result.top(int((logits > 0).sum()))
            leads = {str(x["label"]): float(logits[int(x["index"])]) for x in above}
        else:
            leads = {result.label: _lead(logits)}
        if result.label in self._ignore and leads.keys() <= set(self._ignore):
            self._background = image
        return {label: lead for label, lead in leads.items() if label not in self._ignore}

    def _unknown_in(self, result: Result, image: Image.Image | None) -> dict[str | None, float]:
        """The ignored scene in another light is unknown too, but is no item."""
        if result.label in self._ignore and self._first is None:
            self._first = image
        if image is None or self._background is None:
            return {None: -_lead(result.logits)}
        changed = changed_share(self._background, image)
        return {} if changed < _LEAST_ITEM else {None: changed}

    def _add_scores(self, result: Result) -> None:
        waiting = [item for item in self._items.values() if not item.start]
        if waiting and np.isfinite(result.logits).all():
            scores = TASKS[result.output_kind].to_average(result.logits)
            for item in waiting:
                if result.model != self._model:  # Its classes may be others.
                    item.total, item.count = 0.0, 0
                item.total, item.count = item.total + scores, item.count + 1
            self._model = result.model

    def _start(self, label: str | None, result: Result) -> Event:
        item, task = self._items[label], TASKS[result.output_kind]
        top = replace(result, logits=task.from_average(np.asarray(item.total) / item.count)).top()
        since = item.since if result.output_kind == "sigmoid" else max(item.since, self._free_since)
        about = result.region, label, since, datetime.now(UTC), top, result.model
        item.start = Event(uuid.uuid4().hex, "start", *about, image=item.image)
        if label is not None and self._background is None:
            self._background = self._first  # Or that scene would start again after each item.
        return item.start

    def _end(self, item: _Item, reason: Reason) -> Event:
        """At the last frame, unless the label was missed before."""
        assert item.start is not None
        seconds = self._seconds if item.missed_since is None else item.missed_since
        ended = replace(item.start, kind="end", seconds=seconds, time=datetime.now(UTC))
        return replace(ended, reason=reason, image=item.image)

    def _is_long(self, seconds: float) -> bool:
        return seconds >= self._hold - _SLACK_SECONDS


def _lead(logits: np.ndarray) -> float:
    """Of the best class over the next. Probabilities would tie at 1."""
    return float(np.ptp(np.sort(logits)[-2:]))


def _fault(heads: Heads, ignore: list[Any]) -> str | None:
    if not (classes := heads.manifest.classes):
        return "Events need classes, and this is an embedding model: `keras-janus teach` adds some"
    for label in ignore:
        if label not in classes:
            alike = difflib.get_close_matches(str(label), classes) or classes[:3]
            return (
                f"`ignore` takes the model's classes, such as {', '.join(map(repr, alike))}. "
                f"Received: ignore={label!r:.100}"
            )
    return None

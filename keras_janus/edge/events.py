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
        self,
        news: News,
        on_result: Callable[[Result], object] | None = None,
    ) -> Generator[Event, None, None]:
        """If the stream fails, what is open ends before the error is raised."""
        with closing(news):
            try:
                for item in news:
                    if isinstance(item, Answered):
                        if on_result:
                            on_result(item.result)
                        yield from self._take(item)
                    elif self._is_outage(item.seconds):
                        yield from self._end_all("outage")
            except Exception:
                yield from self._end_all("stopped")
                raise
        yield from self._end_all("stopped")

    def _take(self, answered: Answered) -> Iterator[Event]:
        result = answered.result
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
        yield from self._debouncers[region].add(answered, seconds)

    def _is_outage(self, seconds: float) -> bool:
        usual = statistics.median_low(self._steps or [OUTAGE_SECONDS])
        return seconds > max(OUTAGE_SECONDS, self._hold, _OUTAGE_STEPS * usual)

    def _end_all(self, reason: Reason) -> list[Event]:
        return [event for each in self._debouncers.values() for event in each.end_all(reason)]


@dataclass
class _Candidate:
    """`lead` is the time for which its label was seen, less the time for which it was not."""

    since: float
    lead: float = 0.0
    total: np.ndarray | float = 0.0
    count: int = 0


class Debouncer:
    """Follows one region, by the stream's time. The label None is "unknown".

    Only a sigmoid model can have several labels open at once.
    """

    def __init__(self, hold_seconds: float, ignore: Collection[str]) -> None:
        self._hold, self._ignore = hold_seconds, ignore
        self._candidates: dict[str | None, _Candidate] = {}
        self._open: dict[str | None, Event] = {}
        self._missed_since: dict[str | None, float] = {}
        self._surest: dict[str | None, tuple[float, Image.Image | None]] = {}
        self._background: Image.Image | None = None  # The last frame that was known, and ignored.
        self._first: Image.Image | None = None  # The first that was unknown, and nearest to such.
        self._seconds, self._free_since, self._model = 0.0, -np.inf, ""

    def add(self, answered: Answered, seconds: float) -> Iterator[Event]:
        result = answered.result
        step, self._seconds = seconds - self._seconds, seconds
        if result.model != self._model:  # Its classes may be others, so scores cannot be mixed.
            self._model = result.model
            self._candidates = {k: _Candidate(x.since, x.lead) for k, x in self._candidates.items()}
        seen = self._labels_in(result, answered.image)
        for label in list(self._open):
            if label in seen:
                self._missed_since.pop(label, None)
            elif self._is_long(seconds - self._missed_since.setdefault(label, seconds)):
                self._free_since = self._missed_since[label]
                yield self._end(label, "gone")
        self._weigh(result, seen, step)
        self._keep_surest(seen, answered.image)
        if result.output_kind == "sigmoid" or not self._open:
            for label in seen:
                if label in self._candidates and self._is_long(self._candidates[label].lead):
                    yield self._start(label, result)

    def end_all(self, reason: Reason) -> list[Event]:
        ends = [self._end(label, reason) for label in list(self._open)]
        self._candidates, self._surest = {}, {}
        return ends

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

    def _keep_surest(self, seen: dict[str | None, float], image: Image.Image | None) -> None:
        for label, figure in seen.items():
            if label not in self._surest or figure > self._surest[label][0]:
                self._surest[label] = figure, image
        for label in self._surest.keys() - self._open.keys() - self._candidates.keys():
            del self._surest[label]

    def _weigh(self, result: Result, seen: Collection[str | None], step: float) -> None:
        for label, candidate in list(self._candidates.items()):
            if label in seen:
                candidate.lead = min(candidate.lead + step, self._hold)
            # An item on the verge of unknown would otherwise hold as neither.
            elif not (result.unknown and result.label == label):
                candidate.lead -= step
                if candidate.lead < 0:
                    del self._candidates[label]
        for label in seen:
            if label not in self._open:
                self._candidates.setdefault(label, _Candidate(self._seconds))
        if self._candidates and np.isfinite(result.logits).all():
            scores = TASKS[result.output_kind].to_average(result.logits)
            for candidate in self._candidates.values():
                candidate.total, candidate.count = candidate.total + scores, candidate.count + 1

    def _start(self, label: str | None, result: Result) -> Event:
        candidate, task = self._candidates.pop(label), TASKS[result.output_kind]
        logits = task.from_average(np.asarray(candidate.total) / candidate.count)
        top, since = replace(result, logits=logits).top(), candidate.since
        if result.output_kind != "sigmoid":
            since = max(since, self._free_since)
        about = result.region, label, since, datetime.now(UTC), top, result.model
        self._open[label] = Event(uuid.uuid4().hex, "start", *about, image=self._surest[label][1])
        if label is not None and self._background is None:
            self._background = self._first  # Or that scene would start again after each item.
        return self._open[label]

    def _end(self, label: str | None, reason: Reason) -> Event:
        """At the last frame, unless the label was missed before."""
        seconds, now = self._missed_since.pop(label, self._seconds), datetime.now(UTC)
        start, (_, image) = self._open.pop(label), self._surest.pop(label)
        return replace(start, kind="end", seconds=seconds, time=now, reason=reason, image=image)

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

"""From a stream's results to a start and an end for each item."""

import difflib
import logging
import statistics
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from keras_janus.core.checks import non_negative_number
from keras_janus.edge.holding import Gone, Held, Holder
from keras_janus.edge.result import Result
from keras_janus.edge.streams import Silence
from keras_janus.teaching.heads import Heads

logger = logging.getLogger("keras_janus")

HOLD_SECONDS = 0.5
PAYLOAD_VERSION = 1
# An outage lasts this long at least, and this many times the usual step between frames.
OUTAGE_SECONDS, _OUTAGE_STEPS = 3.0, 4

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


def payload(event: Event, device: str) -> dict[str, Any]:
    """What `watch --events` prints with `--json`, publishes and posts."""
    time = event.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    moment = {"seconds": round(event.seconds, 4), "time": time}
    return {"version": PAYLOAD_VERSION, "device": device, **vars(event), **moment}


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
        self._holders: dict[str | None, Holder] = {}
        self._open: dict[tuple[str | None, str | None], Event] = {}
        self._steps: deque[float] = deque(maxlen=5)
        self._seconds = 0.0

    def events(
        self,
        news: Generator[Result | Silence, None, None],
        on_result: Callable[[Result], object] | None = None,
    ) -> Generator[Event, None, None]:
        """If the stream fails, what is open ends before the error is raised."""
        with closing(news):
            try:
                for item in news:
                    if isinstance(item, Result):
                        if on_result:
                            on_result(item)
                        yield from self._take(item)
                    elif self._is_outage(item.seconds):
                        yield from self._end_all("outage")
            except Exception:
                yield from self._end_all("stopped")
                raise
        yield from self._end_all("stopped")

    def _take(self, result: Result) -> Iterator[Event]:
        region, seconds = result.region, result.seconds or 0.0
        # Frames that were dropped did come, so a busy device is no outage.
        step, self._seconds = (seconds - self._seconds) / (1 + result.dropped), seconds
        if self._holders and step > 0:
            if self._is_outage(step):
                yield from self._end_all("outage")
            self._steps.append(step)
        if result.model != self._model:
            self._model = result.model
            if fault := _fault(self._answering(), self._ignore):
                logger.warning("The model has changed. %s", fault)
        if region not in self._holders:
            self._holders[region] = Holder(self._hold, frozenset(self._ignore))
        for change in self._holders[region].add(result, seconds):
            yield self._start(change) if isinstance(change, Held) else self._end(region, change)

    def _is_outage(self, seconds: float) -> bool:
        usual = statistics.median_low(self._steps or [OUTAGE_SECONDS])
        return seconds > max(OUTAGE_SECONDS, self._hold, _OUTAGE_STEPS * usual)

    def _start(self, held: Held) -> Event:
        mean, now = held.mean, datetime.now(UTC)
        about = mean.region, held.label, held.seconds, now, mean.top(), mean.model
        event = self._open[mean.region, held.label] = Event(uuid.uuid4().hex, "start", *about)
        return event

    def _end(self, region: str | None, gone: Gone, reason: Reason = "gone") -> Event:
        start, now = self._open.pop((region, gone.label)), datetime.now(UTC)
        return replace(start, kind="end", seconds=gone.seconds, time=now, reason=reason)

    def _end_all(self, reason: Reason) -> Iterator[Event]:
        for region, holder in self._holders.items():
            yield from [self._end(region, gone, reason) for gone in holder.end()]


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

"""When a label has held, and when it has gone. Time is the stream's: there is no clock here."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from keras_janus.core.task import TASKS
from keras_janus.edge.result import Result

# So that fifteen steps of 1/30 s, or of a container's whole milliseconds, make half a second.
_SLACK_SECONDS = 1e-3


@dataclass(frozen=True)
class Held:
    """`mean` is the latest result, with the mean scores since `seconds`. None is "unknown"."""

    label: str | None
    seconds: float
    mean: Result


@dataclass(frozen=True)
class Gone:
    label: str | None
    seconds: float


@dataclass
class _Candidate:
    """`lead` is the time for which its label was seen, less the time for which it was not."""

    since: float
    lead: float = 0.0
    total: np.ndarray | float = 0.0
    count: int = 0


class Holder:
    """Follows one region. Only a sigmoid model can have several labels open at once."""

    def __init__(self, hold_seconds: float, ignore: Collection[str]) -> None:
        self._hold, self._ignore = hold_seconds, ignore
        self._candidates: dict[str | None, _Candidate] = {}
        self._missed_since: dict[str | None, float | None] = {}  # Has each label that is open.
        self._seconds, self._free_since, self._model = 0.0, -np.inf, ""

    def add(self, result: Result, seconds: float) -> list[Held | Gone]:
        step, self._seconds = seconds - self._seconds, seconds
        if result.model != self._model:  # Its classes may be others, so scores cannot be mixed.
            self._model = result.model
            self._candidates = {k: _Candidate(x.since, x.lead) for k, x in self._candidates.items()}
        seen = self._labels_in(result)
        gone = self._close_the_missed(seen)
        self._weigh(result, seen, step)
        return [*gone, *self._open_the_held(result, seen)]

    def end(self) -> list[Gone]:
        """Ends all that is open, at the last frame unless it was missed before."""
        missed, self._missed_since, self._candidates = self._missed_since, {}, {}
        return [Gone(label, self._seconds if x is None else x) for label, x in missed.items()]

    def _labels_in(self, result: Result) -> list[str | None]:
        if result.label is None or not np.isfinite(result.logits).all():
            return []
        if result.unknown:
            return [] if result.label in self._ignore else [None]
        labels = [result.label]
        if result.output_kind == "sigmoid":
            labels = [str(x["label"]) for x in result.top(int((result.logits > 0).sum()))]
        return [label for label in dict.fromkeys(labels) if label not in self._ignore]

    def _close_the_missed(self, seen: list[str | None]) -> list[Gone]:
        gone = []
        for label, since in list(self._missed_since.items()):
            since = self._seconds if since is None else since
            self._missed_since[label] = None if label in seen else since
            if label not in seen and self._is_long(self._seconds - since):
                del self._missed_since[label]
                gone.append(Gone(label, since))
                self._free_since = since
        return gone

    def _weigh(self, result: Result, seen: list[str | None], step: float) -> None:
        for label, candidate in list(self._candidates.items()):
            if label in seen:
                candidate.lead = min(candidate.lead + step, self._hold)
            # An item on the verge of unknown would otherwise hold as neither.
            elif not (result.unknown and result.label == label):
                candidate.lead -= step
                if candidate.lead < 0:
                    del self._candidates[label]
        for label in seen:
            if label not in self._missed_since:
                self._candidates.setdefault(label, _Candidate(self._seconds))
        if self._candidates and np.isfinite(result.logits).all():
            scores = TASKS[result.output_kind].to_average(result.logits)
            for candidate in self._candidates.values():
                candidate.total, candidate.count = candidate.total + scores, candidate.count + 1

    def _open_the_held(self, result: Result, seen: list[str | None]) -> list[Held]:
        alone, held = result.output_kind != "sigmoid", []
        for label in [] if alone and self._missed_since else seen:
            candidate = self._candidates.get(label)
            if candidate and self._is_long(candidate.lead):
                mean = np.asarray(candidate.total) / candidate.count
                logits = TASKS[result.output_kind].from_average(mean)
                since = max(candidate.since, self._free_since) if alone else candidate.since
                held.append(Held(label, since, replace(result, logits=logits)))
                self._missed_since[label] = None
                del self._candidates[label]
        return held

    def _is_long(self, seconds: float) -> bool:
        return seconds >= self._hold - _SLACK_SECONDS

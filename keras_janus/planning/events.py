"""What a driver tells a frame's state machine, and what it is told to do in return."""

from dataclasses import dataclass

from keras_janus.core.plan import Plan
from keras_janus.planning.estimates import Exchange
from keras_janus.planning.table import Choice


@dataclass(frozen=True)
class Ready:
    """The frame is decoded, and resizing it for its opening network took `resize_ms`."""

    resize_ms: float = 0.0


@dataclass(frozen=True)
class Computed:
    """A `Run` ended: with a packet of `size` bytes, or with an answer of this `margin`."""

    size: int = 0
    margin: float = 1.0


@dataclass(frozen=True)
class Replied:
    exchange: Exchange


@dataclass(frozen=True)
class Failed:
    """The server will not answer."""


@dataclass(frozen=True)
class TimeUp:
    """The timer's moment has come."""


@dataclass(frozen=True)
class Run:
    """Do the edge's part of `choice`, packing included. With `from_cut`, go on from the last.

    `stage` names its time in the result. Only a run that is `judged` needs its answer's margin.
    If its network needs other pixels than those at hand, they should take `resize_ms` more.
    """

    choice: Choice
    stage: str = "edge"
    from_cut: bool = False
    judged: bool = False
    resize_ms: float = 0.0


@dataclass(frozen=True)
class Send:
    """Send the packet. The server may drop it after `useful_ms`."""

    useful_ms: float


@dataclass(frozen=True)
class SetTimer:
    """Replaces any earlier timer."""

    at_ms: float


@dataclass(frozen=True)
class Cancel:
    """Give up the request, the run and the timer, whichever are under way."""


@dataclass(frozen=True)
class Probe:
    """Measure the link in the background, and tell the planner."""

    padding: int


@dataclass(frozen=True)
class Answer:
    """The frame set out on `first`, and ends with the output of `final`.

    When answering first, that output is sure if its margin is at least `sure_from`.
    """

    first: Plan
    final: Plan
    sure_from: float | None = None


Observation = Ready | Computed | Replied | Failed | TimeUp
Action = Run | Send | SetTimer | Cancel | Probe | Answer

"""One frame's state machine: events in, actions out. It has no clock, thread or socket.

State       Event     Next state
New         Ready     First pass if a small network or a cascade goes first; else Cutting, Finishing
First pass  Computed  After a small network: as from New, or as below if it was the plan.
                      In a cascade: Done if sure, or out of budget or time; else Cutting, Finishing
Cutting     Computed  Waiting; Covering if the small network has yet to run
Covering    Computed  Waiting, or as after its Failed if the server has failed meanwhile
Waiting     Time up   Racing. If that beats no answer at hand: Waiting, until the last moment.
                      At the last moment, and in a cascade: as after Failed
Waiting     Failed    Finishing, or Done if nothing in time beats the answer at hand
Racing      Failed    Finishing
Racing and Finishing are Done when Computed. Covering, Waiting and Racing are Done when Replied.
Once an answer is at hand, Time up ends First pass, Cutting, Racing and Finishing with that answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from keras_janus.core.network import Network
from keras_janus.core.plan import Plan
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.options import DEFAULT_THRESHOLD
from keras_janus.edge.planner import Planner
from keras_janus.edge.strategy import Choice, Strategy


@dataclass(frozen=True)
class Ready:
    """The frame is decoded, and resizing it for its opening network took `resize_ms`."""

    resize_ms: float = 0.0


@dataclass(frozen=True)
class Computed:
    """A `Run` ended: with a packet of `size` bytes, or with an answer of this `margin`.

    A `doubtful` answer is unsure whatever its margin: it is unknown, or may have missed a lesson.
    One that is `over_budget` gets no second opinion.
    """

    size: int = 0
    margin: float = 1.0
    doubtful: bool = False
    over_budget: bool = False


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

    When answering first, that output is sure if its margin is at least `sure_from`. `cost` is the
    work of all its passes, in which a server's second opinion counts as the cascade's own would.
    """

    first: Plan
    final: Plan
    sure_from: float | None = None
    cost: float = 0.0


Observation = Ready | Computed | Replied | Failed | TimeUp
Action = Run | Send | SetTimer | Cancel | Probe | Answer


class State(Enum):
    NEW = auto()
    FIRST_PASS = auto()  # A small network, or a cascade's first level, gives an answer to hold.
    CUTTING = auto()  # The edge runs to the cut, and packs.
    COVERING = auto()  # The server has the image, and a small network runs meanwhile.
    WAITING = auto()  # The server has the frame, and the edge is idle.
    RACING = auto()  # The fallback runs while the server still has the frame.
    FINISHING = auto()  # The edge runs to the end, and nothing else is under way.
    DONE = auto()


Step = tuple[State, list[Action]]


class FrameMachine:
    """Gives exactly one `Answer`, in whatever order events come. `due_ms` is on the same clock.

    Once an answer is at hand, a timer stops whatever is under way just before the deadline.
    """

    def __init__(self, planner: Planner, strategy: Strategy, due_ms: float | None) -> None:
        self._planner, self._strategy, self._due_ms = planner, strategy, due_ms
        self.state, self._opening = State.NEW, strategy.usual.plan.level.network
        self._sends_first = self._planned = self._failed = False
        self._held: Choice | None = None
        self._sure_from: float | None = None
        self._unfinished = False  # Whether `_running` is under way.
        self._cost = self._run_cost = 0.0
        self._resize_ms = 0.0  # What the first network with other pixels than its own will add.

    def open(self, now_ms: float) -> Network:
        """The network that is likely to need its pixels first. `Ready` says that it has them."""
        planner, strategy = self._planner, self._strategy
        left_ms = None if self._due_ms is None else self._due_ms - now_ms
        if left_ms is not None and (standby := planner.standby(strategy, left_ms)):
            first = planner.image_first(strategy, left_ms - planner.estimates.resize_ms)
            self._opening, self._sends_first = (first or standby).plan.level.network, bool(first)
        return self._opening

    def handle(self, now_ms: float, event: Observation) -> list[Action]:
        """An event that the table lacks for this state has been overtaken, and is ignored."""
        step = _TABLE.get((self.state, type(event)))
        if step is None:
            return []
        self._now_ms = now_ms
        if isinstance(event, Computed):
            self._planner.estimates.computed(self._running, now_ms - self._since_ms)
            self._cost, self._unfinished = self._cost + self._run_cost, False
        self.state, actions = step(self, event)
        return actions

    @property
    def _left_ms(self) -> float | None:
        return None if self._due_ms is None else self._due_ms - self._now_ms - self._resize_ms

    def _start(self, ready: Ready) -> Step:
        planner, strategy = self._planner, self._strategy
        planner.estimates.resize_ms, left_ms = ready.resize_ms, self._left_ms
        self._resize_ms = ready.resize_ms * (self._opening.is_separate or self._sends_first)
        if self._sends_first and (first := planner.image_first(strategy, left_ms or 0.0)):
            self._first, self._budget_ms = first, left_ms
            return State.CUTTING, self._run(first, "edge")
        self._sends_first = False
        if standby := planner.standby(strategy, left_ms):
            judged = strategy.rules.answers_first
            return State.FIRST_PASS, self._run(standby, "standby", judged=judged)
        return self._plan(Computed())

    def _hold(self, done: Computed) -> Step:
        self._held = self._running
        return self._judge(done) if self._planned else self._plan(done)

    def _plan(self, standby: Computed) -> Step:
        self._planned, self._budget_ms, held = True, self._left_ms, self._held
        self._first = choice = self._planner.choose(self._strategy, self._left_ms, held)
        sends, link_up = choice.plan.codec is not None, self._planner.estimates.link_up
        # While the link is up, sent and unsure frames decide later whether to measure it.
        probe = [] if link_up and (sends or choice.cascades) else self._probe()
        if held and choice.plan == held.plan:
            state, actions = self._judge(standby) if choice.cascades else self._answer(choice)
            return state, [*probe, *actions]
        state = State.FIRST_PASS if choice.cascades else State.CUTTING if sends else State.FINISHING
        return state, [*probe, *self._run(choice, "edge", judged=bool(choice.cascades))]

    def _send(self, packed: Computed) -> Step:
        self._sent, self._sent_ms = self._running, self._now_ms
        self._may_race = not self._first.cascades
        conditions, standby = self._planner.estimates.conditions(), self._strategy.standby
        self._reply_ms = conditions.reply_ms(packed.size, self._sent.cloud_ms)
        if self._sends_first and standby:
            return State.COVERING, [Send(self._budget_ms or 0.0), *self._run(standby, "standby")]
        if (wait_ms := self._wait_ms()) is None:  # Packing took the time that was left.
            return self._take_held()
        slowest_ms = float(self._strategy.fallback_ms[self._sent.row, -1])
        send = Send(max(wait_ms + 2 * slowest_ms, self._left_ms or 0.0))
        return State.WAITING, [send, SetTimer(self._now_ms + wait_ms)]

    def _wait_ms(self) -> float | None:
        """How much longer to wait for the server. None if the answer at hand is due already."""
        left_ms, reply_ms = self._left_ms, self._reply_ms - (self._now_ms - self._sent_ms)
        wait_ms = self._planner.wait_ms(self._strategy, self._sent, left_ms, max(reply_ms, 1e-3))
        if self._held is None or left_ms is None:
            return wait_ms
        last_ms = self._planner.last_moment_ms(None, left_ms)
        return min(wait_ms, last_ms) if last_ms > 0 else None

    def _note_failure(self, _: Failed) -> Step:
        self._failed = True
        return self.state, []

    def _covered(self, _: Computed) -> Step:
        self._held = self._running
        if self._failed or (wait_ms := self._wait_ms()) is None:
            return self._fall_back(Failed())
        return State.WAITING, [SetTimer(self._now_ms + wait_ms)]

    def _race(self, event: TimeUp) -> Step:
        if not self._may_race:
            return self._fall_back(event)
        if run := self._fallback():
            return State.RACING, run
        self._may_race = False
        last_ms = self._planner.last_moment_ms(None, self._left_ms or 0.0)
        return State.WAITING, [SetTimer(self._now_ms + last_ms)]

    def _fall_back(self, _: Failed | TimeUp) -> Step:
        self._give_up()
        run = self._fallback()
        return (State.FINISHING, [Cancel(), *run]) if run else self._take_held()

    def _fallback(self) -> list[Action]:
        """Nothing, if no way to finish that is in time beats the answer at hand."""
        held, sent = self._held, self._sent
        if self._first.cascades:
            second = self._planner.second_pass(self._strategy, self._first, self._left_ms)
            return self._run(second, "second_pass") if second else []
        way = self._planner.fallback(self._strategy, sent, self._left_ms, held)
        if held and way.error >= held.error:
            return []
        from_cut = sent.plan.point > 0 and way.plan.level.network == sent.plan.level.network
        return self._run(way, "fallback", from_cut)

    def _go_on_alone(self, _: Failed) -> Step:
        self._give_up()
        return State.FINISHING, []

    def _take_reply(self, reply: Replied) -> Step:
        self._planner.answered(self._now_ms, self._sent, self._reply_ms, reply.exchange)
        whole = self._first.cascades[-1].second if self._first.cascades else self._sent.plan
        self._cost += max(whole.cost - self._sent.edge_cost, 0.0)
        return self._answer(self._sent, *self._probe(self._sent.size))

    def _win_race(self, _: Computed) -> Step:
        self._give_up()
        return self._answer(self._running)

    def _take_own(self, _: Computed) -> Step:
        return self._answer(self._running)

    def _judge(self, first: Computed) -> Step:
        self._held, link_up = self._first, self._planner.estimates.link_up
        threshold = self._first.cascades[0 if link_up else -1].threshold
        # Where no frame needs a second opinion, a close call is still not sure.
        self._sure_from = threshold or DEFAULT_THRESHOLD
        if first.margin >= threshold and not first.doubtful:
            return self._answer(self._first)
        second = self._planner.second_opinion(self._strategy, self._first, self._left_ms)
        if second is None or first.over_budget:
            return self._take_held(*self._probe())
        if second.plan.codec:
            return State.CUTTING, self._run(second, "edge")
        return State.FINISHING, [*self._probe(), *self._run(second, "second_pass")]

    def _stop_running(self, _: TimeUp) -> Step:
        if self._held is None:  # No timer was set for this run.
            return self.state, []
        if self.state is State.RACING:
            self._give_up()
        if self._first.cascades and self._sure_from is None:
            self._sure_from = DEFAULT_THRESHOLD
        self._planner.estimates.stopped(self._running, self._now_ms - self._since_ms)
        return self._take_held()

    def _take_held(self, *before: Action) -> Step:
        assert self._held is not None
        return self._answer(self._held, *before)

    def _run(
        self, choice: Choice, stage: str, from_cut: bool = False, judged: bool = False
    ) -> list[Action]:
        resize_ms = 0.0
        if choice.plan.level.network != self._opening:
            resize_ms, self._resize_ms = self._resize_ms, 0.0
        self._running, self._since_ms, self._unfinished = choice, self._now_ms + resize_ms, True
        self._run_cost = choice.edge_cost - (self._sent.edge_cost if from_cut else 0.0)
        run, left_ms = Run(choice, stage, from_cut, judged, resize_ms), self._left_ms
        if self._held is None or left_ms is None:
            return [run]
        return [SetTimer(self._now_ms + self._planner.last_moment_ms(choice, left_ms)), run]

    def _give_up(self) -> None:
        self._planner.unanswered(self._now_ms, self._now_ms - self._sent_ms, self._reply_ms)

    def _probe(self, sent: float = 0) -> list[Action]:
        padding = self._planner.probe(self._strategy, self._now_ms, self._budget_ms, sent)
        return [] if padding is None else [Probe(padding)]

    def _answer(self, final: Choice, *before: Action) -> Step:
        if self._unfinished:  # It is stopped here, and has done about this share of its work.
            share = (self._now_ms - self._since_ms) / max(self._running.edge_ms, 1e-3)
            self._cost += self._run_cost * min(max(share, 0.0), 1.0)
        answer = Answer(self._first.plan, final.plan, self._sure_from, self._cost)
        return State.DONE, [Cancel(), *before, answer]


_TABLE: dict[tuple[State, type], Callable[[FrameMachine, Any], Step]] = {
    (State.NEW, Ready): FrameMachine._start,
    (State.FIRST_PASS, Computed): FrameMachine._hold,
    (State.FIRST_PASS, TimeUp): FrameMachine._stop_running,
    (State.FINISHING, Computed): FrameMachine._take_own,
    (State.FINISHING, TimeUp): FrameMachine._stop_running,
    (State.CUTTING, Computed): FrameMachine._send,
    (State.CUTTING, TimeUp): FrameMachine._stop_running,
    (State.COVERING, Replied): FrameMachine._take_reply,
    (State.COVERING, Failed): FrameMachine._note_failure,
    (State.COVERING, Computed): FrameMachine._covered,
    (State.WAITING, Replied): FrameMachine._take_reply,
    (State.WAITING, Failed): FrameMachine._fall_back,
    (State.WAITING, TimeUp): FrameMachine._race,
    (State.RACING, Replied): FrameMachine._take_reply,
    (State.RACING, Failed): FrameMachine._go_on_alone,
    (State.RACING, Computed): FrameMachine._win_race,
    (State.RACING, TimeUp): FrameMachine._stop_running,
}

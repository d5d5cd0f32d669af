"""One frame's state machine: events in, actions out. It has no clock, thread or socket."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from keras_janus.planning.events import (
    Action,
    Answer,
    Cancel,
    Computed,
    Event,
    Failed,
    Probe,
    Ready,
    Replied,
    Run,
    Send,
    SetTimer,
    TimeUp,
)
from keras_janus.planning.planner import Planner, Strategy
from keras_janus.planning.table import Choice
from keras_janus.planning.unsure import DEFAULT_MARGIN


class State(Enum):
    NEW = auto()
    FINISHING = auto()  # The edge runs to the end, and nothing else is under way.
    CUTTING = auto()  # The edge runs to the cut, and packs.
    WAITING = auto()  # The server has the frame, and the timer is the fallback's start.
    RACING = auto()  # The fallback runs while the server still has the frame.
    FIRST_PASS = auto()
    ASKING = auto()  # The server has an unsure frame, whose first answer stands by.
    SECOND_PASS = auto()
    DONE = auto()


Step = tuple[State, list[Action]]


class FrameMachine:
    """Gives exactly one `Answer`, in whatever order events come. `due_ms` is on the same clock."""

    def __init__(self, planner: Planner, strategy: Strategy, due_ms: float | None) -> None:
        self._planner, self._strategy, self._due_ms = planner, strategy, due_ms
        self.state = State.NEW
        self._sure_from: float | None = None

    def handle(self, now_ms: float, event: Event) -> list[Action]:
        """An event that the table lacks for this state has been overtaken, and is ignored."""
        step = _TABLE.get((self.state, type(event)))
        if step is None:
            return []
        self._now_ms = now_ms
        self._left_ms = None if self._due_ms is None else self._due_ms - now_ms
        if isinstance(event, Computed):
            self._planner.estimates.computed(self._running, now_ms - self._since_ms)
        self.state, actions = step(self, event)
        return actions

    def _plan(self, _: Ready) -> Step:
        self._budget_ms = self._left_ms
        self._first = choice = self._planner.choose(self._strategy, self._left_ms)
        sends, link_up = choice.plan.codec is not None, self._planner.estimates.link_up
        # While the link is up, sent and unsure frames decide later whether to measure it.
        probe = [] if link_up and (sends or self._strategy.margins) else self._probe()
        if self._strategy.margins:
            return State.FIRST_PASS, [*probe, self._run(choice, judged=True)]
        return State.CUTTING if sends else State.FINISHING, [*probe, self._run(choice)]

    def _send(self, packed: Computed) -> Step:
        planner, now_ms = self._planner, self._now_ms
        self._sent, self._sent_ms = self._running, now_ms
        self._reply_ms = planner.estimates.conditions().reply_ms(packed.size, self._sent.cloud_ms)
        wait_ms = planner.wait_ms(self._strategy, self._sent, self._left_ms, self._reply_ms)
        if self._strategy.margins and wait_ms <= 0:  # Packing took the time that was left.
            return self._answer(self._first)
        slowest_ms = float(self._strategy.table.fallback_ms[self._sent.row, -1])
        send = Send(max(wait_ms + 2 * slowest_ms, self._left_ms or 0.0))
        state = State.ASKING if self._strategy.margins else State.WAITING
        return state, [send, SetTimer(now_ms + wait_ms)]

    def _race(self, _: TimeUp | Failed) -> Step:
        fallback = self._planner.fallback(self._strategy, self._sent, self._left_ms)
        from_cut = self._sent.plan.point > 0 and not fallback.plan.variant
        return State.RACING, [self._run(fallback, from_cut)]

    def _fall_back(self, failed: Failed) -> Step:
        self._give_up()
        return State.FINISHING, [Cancel(), *self._race(failed)[1]]

    def _go_on_alone(self, _: Failed) -> Step:
        self._give_up()
        return State.FINISHING, []

    def _take_reply(self, reply: Replied) -> Step:
        self._planner.answered(self._now_ms, self._sent, self._reply_ms, reply.exchange)
        return self._answer(self._sent, *self._probe(self._sent.size))

    def _win_race(self, _: Computed) -> Step:
        self._give_up()
        return self._answer(self._running)

    def _take_own(self, _: Computed) -> Step:
        return self._answer(self._running)

    def _judge(self, first: Computed) -> Step:
        margins, planner = self._strategy.margins, self._planner
        assert margins is not None
        server = margins.server if planner.estimates.link_up else None
        self._sure_from = (server or margins.edge).under
        if self._first is not self._strategy.table.local.choices[0]:
            # The deadline forced a cheaper level than the margins were measured for.
            self._sure_from = max(self._sure_from, DEFAULT_MARGIN)
        if first.margin >= self._sure_from:
            return self._answer(self._first)
        if planner.can_ask(self._strategy, self._left_ms):
            return State.CUTTING, [self._run(self._strategy.table.remote.choices[0])]
        return self._pass_again(*self._probe())

    def _stop_asking(self, _: Failed | TimeUp) -> Step:
        self._give_up()
        return self._pass_again(Cancel())

    def _keep_first(self, _: TimeUp) -> Step:
        self._planner.estimates.computed(self._running, self._now_ms - self._since_ms)
        return self._answer(self._first)

    def _pass_again(self, *before: Action) -> Step:
        better = self._planner.second_pass(self._strategy, self._first, self._left_ms)
        if better is None:
            return self._answer(self._first, *before)
        timer = [] if self._due_ms is None else [SetTimer(self._due_ms - better.edge_ms / 16)]
        return State.SECOND_PASS, [*before, *timer, self._run(better)]

    def _run(self, choice: Choice, from_cut: bool = False, judged: bool = False) -> Run:
        self._running, self._since_ms = choice, self._now_ms
        return Run(choice, from_cut, judged)

    def _give_up(self) -> None:
        self._planner.unanswered(self._now_ms, self._now_ms - self._sent_ms, self._reply_ms)

    def _probe(self, sent: float = 0) -> list[Action]:
        padding = self._planner.probe(self._strategy, self._now_ms, self._budget_ms, sent)
        return [] if padding is None else [Probe(padding)]

    def _answer(self, final: Choice, *before: Action) -> Step:
        answer = Answer(self._first.option, final.option, self._sure_from)
        return State.DONE, [Cancel(), *before, answer]


_TABLE: dict[tuple[State, type], Callable[[FrameMachine, Any], Step]] = {
    (State.NEW, Ready): FrameMachine._plan,
    (State.FINISHING, Computed): FrameMachine._take_own,
    (State.CUTTING, Computed): FrameMachine._send,
    (State.WAITING, Replied): FrameMachine._take_reply,
    (State.WAITING, Failed): FrameMachine._fall_back,
    (State.WAITING, TimeUp): FrameMachine._race,
    (State.RACING, Replied): FrameMachine._take_reply,
    (State.RACING, Failed): FrameMachine._go_on_alone,
    (State.RACING, Computed): FrameMachine._win_race,
    (State.FIRST_PASS, Computed): FrameMachine._judge,
    (State.ASKING, Replied): FrameMachine._take_reply,
    (State.ASKING, Failed): FrameMachine._stop_asking,
    (State.ASKING, TimeUp): FrameMachine._stop_asking,
    (State.SECOND_PASS, Computed): FrameMachine._take_own,
    (State.SECOND_PASS, TimeUp): FrameMachine._keep_first,
}

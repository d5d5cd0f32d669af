"""One frame's state machine: events in, actions out. It has no clock, thread or socket.

Its states are the places at which `FrameMachine._steps` waits, so a frame's way reads from top to
bottom. Under a tight deadline a small network runs first, so that an answer is at hand. Then the
frame runs on the edge, or goes to the server with a fallback, or goes through a cascade.
"""

from collections.abc import Generator
from typing import Any

from msgspec import Struct

from keras_janus.core.network import Network
from keras_janus.core.plan import Plan
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.options import DEFAULT_THRESHOLD
from keras_janus.edge.planner import Planner
from keras_janus.edge.strategy import Choice, Strategy


class Ready(Struct, frozen=True):
    """The frame is decoded, and resizing it for its opening network took `resize_ms`."""

    resize_ms: float = 0.0


class Computed(Struct, frozen=True):
    """A `Run` ended: with a packet of `size` bytes, or with an answer of this `margin`.

    The margin is negative, and so under every threshold, if the answer is unknown or may have
    missed a lesson. An answer that is `over_budget` gets no second opinion.
    """

    size: int = 0
    margin: float = 1.0
    over_budget: bool = False


class Replied(Struct, frozen=True):
    exchange: Exchange


class Failed(Struct, frozen=True):
    """The server will not answer."""


class TimeUp(Struct, frozen=True):
    """The timer's moment has come."""


class Run(Struct, frozen=True):
    """Do the edge's part of `choice`, packing included. With `from_cut`, go on from the last.

    `stage` names its time in the result. Only a run that is `judged` needs its answer's margin.
    If its network needs other pixels than those at hand, they should take `resize_ms` more.
    """

    choice: Choice
    stage: str
    from_cut: bool
    judged: bool
    resize_ms: float


class Send(Struct, frozen=True):
    """Send the packet. The server may drop it after `useful_ms`."""

    useful_ms: float


class SetTimer(Struct, frozen=True):
    """Replaces any earlier timer."""

    at_ms: float


class Cancel(Struct, frozen=True):
    """Give up the request, the run and the timer, whichever are under way."""


class Probe(Struct, frozen=True):
    """Measure the link in the background, and tell the planner."""

    padding: int


class Answer(Struct, frozen=True):
    """The frame set out on `first`, and ends with the output of `final`.

    When answering first, that output is sure if its margin is at least `sure_from`. `cost` is the
    work of all its passes, in which a server's second opinion counts as the cascade's own would.
    """

    first: Plan
    final: Plan
    sure_from: float | None
    cost: float


Observation = Ready | Computed | Replied | Failed | TimeUp
Action = Run | Send | SetTimer | Cancel | Probe | Answer
Awaited = tuple[type, ...]
# They yield the kinds of event that they wait for, and are sent the first such event.
Steps = Generator[Awaited, Any, None]


class FrameMachine:
    """Gives exactly one `Answer`, in whatever order events come. `due_ms` is on the same clock.

    Once an answer is at hand, a timer stops whatever is under way just before the deadline.
    """

    def __init__(self, planner: Planner, strategy: Strategy, due_ms: float | None) -> None:
        self._planner, self._strategy, self._due_ms = planner, strategy, due_ms
        self._opening, self._sends_first = strategy.usual.plan.level.network, False
        self._resize_ms = 0.0  # What the first network with other pixels than those will add.
        self._held: Choice | None = None  # The latest answer, which the frame ends with.
        self._running: Choice | None = None
        self._sure_from: float | None = None
        self._cost = 0.0
        self._state = self._steps()
        self._awaited = next(self._state)

    def open(self, now_ms: float) -> Network:
        """The network that is likely to need its pixels first. `Ready` says that it has them."""
        planner, strategy = self._planner, self._strategy
        self._now_ms = now_ms
        if (left_ms := self._left_ms) is not None and (small := planner.standby(strategy, left_ms)):
            first = planner.image_first(strategy, left_ms - planner.estimates.resize_ms)
            self._opening, self._sends_first = (first or small).plan.level.network, bool(first)
        return self._opening

    def handle(self, now_ms: float, event: Observation) -> list[Action]:
        """An event that the frame is not waiting for has been overtaken, and is ignored."""
        if not isinstance(event, self._awaited):
            return []
        self._now_ms, self._actions = now_ms, list[Action]()
        if self._running and not isinstance(event, Failed):  # A fallback outlasts the request.
            self._end_run(self._running, event)
        try:
            self._awaited = self._state.send(event)
        except StopIteration:
            assert self._held is not None
            answer = Answer(self._first.plan, self._held.plan, self._sure_from, self._cost)
            self._awaited, self._actions = (), [*self._actions, Cancel(), answer]
        return self._actions

    def _steps(self) -> Steps:
        planner, strategy = self._planner, self._strategy
        ready = yield (Ready,)
        planner.estimates.resize_ms, self._budget_ms = ready.resize_ms, self._left_ms
        self._resize_ms = ready.resize_ms * (self._opening.is_separate or self._sends_first)
        if self._sends_first and (first := planner.image_first(strategy, self._budget_ms or 0.0)):
            self._first = first
            yield from self._ask_server(first, meanwhile=strategy.standby)
            return
        if standby := planner.standby(strategy, self._budget_ms):
            done = yield self._run(standby, "standby", judged=strategy.rules.answers_first)

        self._budget_ms = self._left_ms
        self._first = first = planner.choose(strategy, self._left_ms, standby)
        self._sure_from = DEFAULT_THRESHOLD if first.cascades else None
        # While the link is up, sent and unsure frames decide later whether to measure it.
        if not (planner.estimates.link_up and (first.plan.codec or first.cascades)):
            self._probe()
        if first.plan.codec:
            yield from self._ask_server(first)
            return
        if not (standby and standby.plan == first.plan):
            done = yield self._run(first, "edge", judged=bool(first.cascades))
        if first.cascades and isinstance(done, Computed):
            yield from self._second_opinion(done)

    def _second_opinion(self, done: Computed) -> Steps:
        self._held = first = self._first
        threshold = first.cascades[0 if self._planner.estimates.link_up else -1].threshold
        # Where no frame needs a second opinion, a close call is still not sure.
        self._sure_from = threshold or DEFAULT_THRESHOLD
        if done.margin >= threshold:
            return
        second = self._planner.second_opinion(self._strategy, first, self._left_ms)
        if second is None or done.over_budget:
            self._probe()
        elif second.plan.codec:
            yield from self._ask_server(second)
        else:
            self._probe()
            yield self._run(second, "second_pass")

    def _ask_server(self, sent: Choice, meanwhile: Choice | None = None) -> Steps:
        """The small network `meanwhile` runs while the image is on its way."""
        packed = yield self._run(sent, "edge")
        if isinstance(packed, TimeUp):
            return
        self._sent, self._sent_ms = sent, self._now_ms
        self._reply_ms = self._planner.estimates.reply_ms(packed.size, sent.cloud_ms)
        if meanwhile:
            self._actions.append(Send(self._budget_ms or 0.0))
            event = yield *self._run(meanwhile, "standby"), Replied, Failed
            if isinstance(event, Failed):
                yield (Computed,)
            elif isinstance(event, Computed) and (wait_ms := self._wait_ms()) is not None:
                event = yield self._wait(wait_ms)
        elif (wait_ms := self._wait_ms()) is not None:
            slowest_ms = float(self._strategy.fallback_ms[sent.row, -1])
            self._actions.append(Send(max(wait_ms + 2 * slowest_ms, self._left_ms or 0.0)))
            event = yield self._wait(wait_ms)
        else:  # Packing took the time that was left.
            return
        yield from self._reply_or_fallback(event)

    def _reply_or_fallback(self, event: Observation) -> Steps:
        """A reply that is overdue is raced, or else awaited until the last moment."""
        planner, sent, race = self._planner, self._sent, None
        if isinstance(event, TimeUp) and not self._first.cascades:
            if race := self._fallback():
                event = yield *self._run(*race), Replied, Failed
            else:
                event = yield self._wait(planner.last_moment_ms(None, self._left_ms or 0.0))
        if isinstance(event, Replied):
            planner.answered(self._now_ms, sent, self._reply_ms, event.exchange)
            whole = self._first.cascades[-1].second if self._first.cascades else sent.plan
            self._cost += max(whole.cost - sent.edge_cost, 0.0)
            self._held = sent
            self._probe(sent.size)
            return
        planner.unanswered(self._now_ms, self._now_ms - self._sent_ms, self._reply_ms)
        if self._running:  # The server failed during the race.
            yield self._run_ends
        elif not race and (fallback := self._fallback()):
            self._actions.append(Cancel())
            yield self._run(*fallback)

    def _fallback(self) -> tuple[Choice, str, bool] | None:
        """What to `_run`, unless no way to finish that is in time beats the answer at hand."""
        held, sent = self._held, self._sent
        if self._first.cascades:
            second = self._planner.second_pass(self._strategy, self._first, self._left_ms)
            return (second, "second_pass", False) if second else None
        way = self._planner.fallback(self._strategy, sent, self._left_ms, held)
        from_cut = sent.plan.point > 0 and way.plan.level.network == sent.plan.level.network
        return None if held and way.error >= held.error else (way, "fallback", from_cut)

    def _run(
        self, choice: Choice, stage: str, from_cut: bool = False, judged: bool = False
    ) -> Awaited:
        """Starts it, with a timer if an answer is at hand. `handle` notes how it ends."""
        resize_ms = 0.0
        if self._resize_ms and choice.plan.level.network != self._opening:
            resize_ms, self._resize_ms = self._resize_ms, 0.0
        self._running, self._since_ms = choice, self._now_ms + resize_ms
        self._run_cost = choice.edge_cost - (self._sent.edge_cost if from_cut else 0.0)
        self._run_ends: Awaited = (Computed,)
        if self._held and (left_ms := self._left_ms) is not None:
            self._wait(self._planner.last_moment_ms(choice, left_ms))
            self._run_ends = Computed, TimeUp
        self._actions.append(Run(choice, stage, from_cut, judged, resize_ms))
        return self._run_ends

    def _end_run(self, run: Choice, event: Observation) -> None:
        """One that is stopped by the timer, or by the reply, counts for as far as it came."""
        estimates, took_ms = self._planner.estimates, self._now_ms - self._since_ms
        share = min(max(took_ms / max(run.edge_ms, 1e-3), 0.0), 1.0)
        if isinstance(event, Computed):
            estimates.computed(run, took_ms)
            share = 1.0
            if not run.plan.codec:  # A packet is no answer.
                self._held = run
        elif isinstance(event, TimeUp):
            estimates.stopped(run, took_ms)
        self._cost += share * self._run_cost
        self._running = None

    def _wait(self, wait_ms: float) -> Awaited:
        self._actions.append(SetTimer(self._now_ms + wait_ms))
        return Replied, Failed, TimeUp

    def _wait_ms(self) -> float | None:
        """How much longer to wait for the server. None if the answer at hand is due already."""
        left_ms, reply_ms = self._left_ms, self._reply_ms - (self._now_ms - self._sent_ms)
        wait_ms = self._planner.wait_ms(self._strategy, self._sent, left_ms, max(reply_ms, 1e-3))
        if self._held is None or left_ms is None:
            return wait_ms
        last_ms = self._planner.last_moment_ms(None, left_ms)
        return min(wait_ms, last_ms) if last_ms > 0 else None

    def _probe(self, sent: float = 0) -> None:
        padding = self._planner.probe(self._strategy, self._now_ms, self._budget_ms, sent)
        if padding is not None:
            self._actions.append(Probe(padding))

    @property
    def _left_ms(self) -> float | None:
        return None if self._due_ms is None else self._due_ms - self._now_ms - self._resize_ms

"""One device's decisions over time. It reads no clock, does no I/O, and takes no lock."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from keras_janus.core.calibration import Calibration
from keras_janus.core.profile import Profile
from keras_janus.planning import least_alpha, least_loss
from keras_janus.planning.cascades import cascade_plans
from keras_janus.planning.estimates import Conditions, Estimates, Exchange
from keras_janus.planning.options import Rules, allowed_plans
from keras_janus.planning.probing import LEAST_PADDING, MOST_PADDING, Probing
from keras_janus.planning.table import Choice, PlanTable

# What is held back from a deadline for waking a thread and handing over the result.
_RESERVE_MS = 1.5
# The paper's rule counts a plan as in time if it is late on no more than this share of frames.
_PAPER_LATE_CHANCE = 0.1
# With this many times the time that the best edge plan takes, no answer needs to stand by.
_AMPLE = 4.0
# A run can be stopped only between two stages, of which the last take this share of it at most.
_STAGE_SHARE = 1 / 12
# An image goes before the standby only if this many times the time of that is then left.
_COVER = 1.5
_BYTE_PRICE = 1e-7


@dataclass(frozen=True)
class Strategy:
    """What a device may do with one server."""

    rules: Rules
    table: PlanTable

    @classmethod
    def of(
        cls,
        calibration: Calibration,
        rules: Rules,
        edge: Profile,
        cloud: Profile,
        codecs: Collection[str] | None,
    ) -> "Strategy":
        """`codecs` are those that the server reads, or None if there is no server."""
        if codecs is not None:
            ours, theirs = ({*side.image_codecs, *side.token_codecs} for side in (edge, cloud))
            codecs = ours & theirs & set(codecs)
        if rules.answers_first:
            allowed, cascades = cascade_plans(calibration, rules, codecs, edge)
            return cls(rules, PlanTable(allowed, edge, cloud, cascades))
        allowed = allowed_plans(calibration, rules, codecs)
        if not allowed.local and not allowed.remote:  # The server lacks the forced codec.
            allowed = allowed_plans(calibration, rules, None)
        return cls(rules, PlanTable(allowed, edge, cloud))

    @property
    def usual(self) -> Choice:
        """What the edge runs when time is no concern."""
        return (self.table.local.choices or self.table.restarts)[0]


class Planner:
    """Decides by a `Strategy` and what has been observed. Times left are None without a deadline.

    Each decision takes the strategy, so that a frame keeps its own when the server changes.
    """

    def __init__(self) -> None:
        self.estimates, self._probing = Estimates(), Probing()

    def standby(self, strategy: Strategy, left_ms: float | None) -> Choice | None:
        """What to run before a frame is planned, so that an answer is at hand."""
        if left_ms is None or strategy.table.standby is None:
            return None
        usual_ms = strategy.usual.edge_ms * self.estimates.conditions().edge_slowdown
        return strategy.table.standby if left_ms < _AMPLE * usual_ms else None

    def image_first(self, strategy: Strategy, left_ms: float) -> Choice | None:
        """The frame's plan, if that sends the image and the standby can safely run after it.

        The two then overlap, which leaves the server more of the time.
        """
        table, estimates = strategy.table, self.estimates
        if strategy.rules.answers_first or not (
            table.standby and table.remote and estimates.link_up
        ):
            return None
        choice, now = self.choose(strategy, left_ms, table.standby), estimates.conditions()
        room_ms = left_ms - choice.edge_ms * now.edge_slowdown - estimates.resize_ms
        return (
            choice
            if choice.plan.point == 0 and _is_safe(table.standby, now, room_ms / _COVER)
            else None
        )

    def choose(
        self, strategy: Strategy, left_ms: float | None, held: Choice | None = None
    ) -> Choice:
        """What a frame sets out on. The answer of `held` is at hand."""
        now, local = self.estimates.conditions(held), strategy.table.local
        if held and left_ms:  # What is not done by the last moment is stopped.
            left_ms /= 1 + _STAGE_SHARE
        if not strategy.rules.answers_first:
            return _choose(strategy, now, left_ms)
        if left_ms is None or _is_safe(strategy.usual, now, left_ms):
            return strategy.usual
        return least_loss.best_on_edge(local, now, left_ms - _RESERVE_MS)

    def last_moment_ms(self, running: Choice | None, left_ms: float) -> float:
        """How long a run, or else a wait, may go on before the answer at hand must be given."""
        if running is None:
            return 0.97 * left_ms - _RESERVE_MS
        slowdown = self.estimates.conditions().edge_slowdown
        return left_ms - _RESERVE_MS - _STAGE_SHARE * running.edge_ms * slowdown

    def wait_ms(
        self, strategy: Strategy, sent: Choice, left_ms: float | None, reply_ms: float
    ) -> float:
        """How long to wait for the server, which is expected to take `reply_ms`."""
        longest_ms = least_loss.wait_without_deadline_ms(reply_ms)
        if left_ms is None:
            return longest_ms
        if strategy.rules.answers_first:
            return min(self.last_moment_ms(None, left_ms), longest_ms)
        now, race = self.estimates.conditions(), strategy.rules.fallback == "race"
        room_ms = left_ms - _RESERVE_MS
        return least_loss.wait_ms(strategy.table, now, sent.row, room_ms, reply_ms, race)

    def fallback(
        self, strategy: Strategy, sent: Choice, left_ms: float | None, held: Choice | None = None
    ) -> Choice:
        """The best way for the edge to finish a frame that was sent."""
        ways, now = strategy.table.fallbacks[sent.row], self.estimates.conditions(held)
        if left_ms is None:
            return ways.choices[-1]
        return least_loss.best_on_edge(ways, now, left_ms - _RESERVE_MS)

    def second_opinion(
        self, strategy: Strategy, first: Choice, left_ms: float | None
    ) -> Choice | None:
        """The server's if it is safely in time. Otherwise the better of that and a second pass."""
        now, table = self.estimates.conditions(), strategy.table
        own = self.second_pass(strategy, first, left_ms)
        if not (table.remote and now.link_up):
            return own
        late = np.zeros(len(table.remote))
        if left_ms is not None:
            room_ms = left_ms - _RESERVE_MS - table.remote.edge_ms * now.edge_slowdown
            late = now.link.beyond(room_ms / now.replies_ms(table))
        errors = table.remote.error + late * np.maximum(first.error - table.remote.error, 0)
        best = int((errors + _BYTE_PRICE * table.remote.size + (late >= 0.5)).argmin())
        if late[best] <= least_loss.SAFE or (late[best] < 0.5 and not own):
            return table.remote.choices[best]
        return table.remote.choices[best] if own and errors[best] < own.error else own

    def second_pass(
        self, strategy: Strategy, first: Choice, left_ms: float | None
    ) -> Choice | None:
        """The cascade's own level if it is safely in time, or else the best cheaper one that is,
        and that has under half of the first one's errors.
        """
        if not first.cascades:
            return None
        now, wanted = self.estimates.conditions(), first.cascades[-1].second
        in_time = [
            x
            for x in strategy.table.restarts
            if x.plan.cost <= wanted.cost and (left_ms is None or _is_safe(x, now, left_ms))
            if x.error < first.error / (1 if x.plan == wanted else 2)
        ]
        return min(in_time, key=lambda x: (x.plan != wanted, x.error), default=None)

    def answered(self, now_ms: float, sent: Choice, expected_ms: float, by: Exchange) -> None:
        self.estimates.answered(now_ms, sent, expected_ms, by)
        self._probing.frame_answered()

    def unanswered(self, now_ms: float, waited_ms: float, expected_ms: float) -> None:
        """The server failed a frame, or lost the race."""
        self.estimates.unanswered(waited_ms, expected_ms)
        self._probing.frame_unanswered(now_ms)

    def probe(
        self, strategy: Strategy, now_ms: float, budget_ms: float | None, sent: float = 0
    ) -> int | None:
        """The padding of a probe to start now, if any. `probed` or `probe_failed` must follow.

        A frame that had `budget_ms` has `sent` this many bytes, or stays on the edge.
        """
        link_up = self.estimates.link_up
        if not strategy.table.remote or not self._probing.due(now_ms, link_up and sent > 0):
            return None
        padding = self._padding(strategy, budget_ms, sent) if link_up else LEAST_PADDING
        if padding is None:
            self._probing.put_off(now_ms)
        else:
            self._probing.started()
        return padding

    def probed(self, now_ms: float, ping: Exchange, padded: Exchange | None) -> None:
        self.estimates.probed(now_ms, ping, padded)
        self._probing.succeeded(now_ms, padded, self.estimates.link)
        if not self.estimates.link_up:  # A frame failed meanwhile, and a ping is no proof.
            self._probing.put_off(now_ms)

    def probe_failed(self, now_ms: float) -> None:
        self.estimates.link_up = False
        self._probing.put_off(now_ms)

    def _padding(self, strategy: Strategy, budget_ms: float | None, sent: float) -> int | None:
        """Measures what holds frames back: the rate, only the round trip, or neither."""
        if sent and (strategy.rules.answers_first or not self.estimates.link.may_be_faster):
            return 0
        if strategy.rules.answers_first:
            return self._probing.padding
        fast = replace(self.estimates.conditions(), bytes_per_ms=math.inf, cloud_slowdown=1.0)
        if (wished := _choose(strategy, fast, budget_ms).size) > sent:
            padding = min(max(self._probing.padding, 2 * sent), 2 * wished, MOST_PADDING)
            return max(round(padding), LEAST_PADDING)
        near = replace(fast, rtt_ms=0.0, queue_ms=0.0)
        return 0 if sent or _choose(strategy, near, budget_ms).size else None


def _choose(strategy: Strategy, now: Conditions, left_ms: float | None) -> Choice:
    rules, budget_ms = strategy.rules, None if left_ms is None else left_ms - _RESERVE_MS
    if budget_ms is None or rules.policy == "janus":
        return least_alpha.choose(strategy.table, now, budget_ms, _PAPER_LATE_CHANCE)
    return least_loss.choose(strategy.table, now, budget_ms, rules.fallback == "race")


def _is_safe(choice: Choice, now: Conditions, left_ms: float) -> bool:
    ratio = (left_ms - _RESERVE_MS) / (choice.edge_ms * now.edge_slowdown)
    return bool(now.edge.beyond(ratio) <= least_loss.SAFE)

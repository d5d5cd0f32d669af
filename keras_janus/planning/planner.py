"""One device's decisions over time. It reads no clock, does no I/O, and takes no lock."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from keras_janus.core.geometry import Geometry
from keras_janus.core.profile import Profile
from keras_janus.core.quality import Accuracy
from keras_janus.planning import least_alpha, least_loss
from keras_janus.planning.estimates import Conditions, Estimates, Exchange
from keras_janus.planning.options import Allowed, Rules, allowed_options
from keras_janus.planning.probing import LEAST_PADDING, MOST_PADDING, Probing
from keras_janus.planning.table import Choice, Columns, PlanTable
from keras_janus.planning.unsure import Margins, unsure_options

# What is held back from a deadline for waking a thread and handing over the result.
_RESERVE_MS = 1.5
# The paper's rule counts a plan as in time if it is late on no more than this share of frames.
_PAPER_LATE_CHANCE = 0.1


@dataclass(frozen=True)
class Strategy:
    """What a device may do with one server. `margins` and `passes` are for answering first."""

    rules: Rules
    table: PlanTable
    margins: Margins | None = None
    passes: Columns | None = None

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        accuracy: Accuracy,
        rules: Rules,
        edge: Profile,
        cloud: Profile,
        codecs: Collection[str] | None,
    ) -> "Strategy":
        """`codecs` are those that the server reads, or None if there is no server."""
        if codecs is not None:
            ours, theirs = ({*side.image_codecs, *side.token_codecs} for side in (edge, cloud))
            codecs = ours & theirs & set(codecs)
        if rules.offload != "unsure":
            allowed = allowed_options(geometry, accuracy, rules, codecs)
            if not allowed.local and not allowed.remote:  # The server lacks the forced codec.
                allowed = allowed_options(geometry, accuracy, rules, None)
            return cls(rules, PlanTable(geometry, allowed, edge, cloud))
        allowed, margins = unsure_options(geometry, accuracy, rules, codecs, edge)
        passes = PlanTable(geometry, Allowed(allowed.fallbacks, (), ()), edge, cloud).local
        return cls(rules, PlanTable(geometry, allowed, edge, cloud), margins, passes)


class Planner:
    """Decides by a `Strategy` and what has been observed. Times left are None without a deadline.

    Each decision takes the strategy, so that a frame keeps its own when the server changes.
    """

    def __init__(self) -> None:
        self.estimates, self._probing = Estimates(), Probing()

    def choose(self, strategy: Strategy, left_ms: float | None) -> Choice:
        """The option that a frame sets out on."""
        now, local = self.estimates.conditions(), strategy.table.local
        if not strategy.margins:
            return _choose(strategy, now, left_ms)
        if left_ms is None or _is_safe(local.choices[0], now, left_ms):
            return local.choices[0]
        return least_loss.best_on_edge(local, now, left_ms - _RESERVE_MS)

    def wait_ms(
        self, strategy: Strategy, sent: Choice, left_ms: float | None, reply_ms: float
    ) -> float:
        """How long to wait for the server, which is expected to take `reply_ms`."""
        longest_ms = least_loss.wait_without_deadline_ms(reply_ms)
        if left_ms is None:
            return longest_ms
        if strategy.margins:
            return min(0.97 * left_ms - _RESERVE_MS, longest_ms)
        now, race = self.estimates.conditions(), strategy.rules.fallback == "race"
        room_ms = left_ms - _RESERVE_MS
        return least_loss.wait_ms(strategy.table, now, sent.row, room_ms, reply_ms, race)

    def fallback(self, strategy: Strategy, sent: Choice, left_ms: float | None) -> Choice:
        """The best way for the edge to finish a frame that was sent."""
        ways = strategy.table.fallbacks[sent.row]
        if left_ms is None:
            return ways.choices[-1]
        return least_loss.best_on_edge(ways, self.estimates.conditions(), left_ms - _RESERVE_MS)

    def can_ask(self, strategy: Strategy, left_ms: float | None) -> bool:
        """Whether the server's opinion of an unsure frame is more likely in time than not."""
        now, table = self.estimates.conditions(), strategy.table
        if not (table.remote and now.link_up) or left_ms is None:
            return bool(table.remote) and now.link_up
        room_ms = left_ms - _RESERVE_MS - table.remote.edge_ms[0] * now.edge_slowdown
        return bool(now.link.beyond(room_ms / now.replies_ms(table)[0]) < 0.5)

    def second_pass(
        self, strategy: Strategy, first: Choice, left_ms: float | None
    ) -> Choice | None:
        """The best level that is safely in time, if it has under half of the first one's errors."""
        now, passes = self.estimates.conditions(), strategy.passes
        better = [x for x in (passes.choices if passes else ()) if x.error < first.error / 2]
        in_time = [x for x in better if left_ms is None or _is_safe(x, now, left_ms)]
        return min(in_time, key=lambda choice: choice.error, default=None)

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
        if sent and (strategy.margins or not self.estimates.link.may_be_faster):
            return 0
        if strategy.margins:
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

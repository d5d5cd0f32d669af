"""One device's decisions over time. It reads no clock, does no I/O, and takes no lock.

Two pure rules choose a frame's plan: `least_alpha` is the Janus paper's, and `least_loss` the
default.
"""

import math
from dataclasses import replace

import numpy as np

from keras_janus.edge.estimates import LEAST_PADDING, MOST_PADDING, Conditions, Exchange
from keras_janus.edge.strategy import Choice, Columns, Strategy

# What is held back from a deadline for waking a thread and handing over the result.
_RESERVE_MS = 1.5
# The paper's rule counts a plan as in time if it is late on no more than this share of frames.
_PAPER_LATE_CHANCE = 0.1
# With this many times the time that the best edge plan takes, no small network runs first.
_AMPLE = 4.0
# A run can be stopped only between two stages, of which the last take this share of it at most.
_STAGE_SHARE = 1 / 12
# An image goes before the standby only if this many times the time of that is then left.
_COVER = 1.5
_SECOND_OPINION_BYTE_PRICE = 1e-7
# A plan that is late on fewer than this share of frames is called safe.
_SAFE = 0.05
# Small prices settle near ties: of a whole budget spent, of a byte, and of a whole budget of
# fallback work that the reply may make needless.
_TIME_PRICE, _BYTE_PRICE, _WORK_PRICE = 1e-4, 1e-8, 6e-3
# A link that has failed is given even odds, and a frame is sent into it only for a large gain.
_DOWN_CHANCE, _DOWN_PRICE = 0.5, 0.125
# A racing fallback may start at each of `share * the time left - multiple * its own time`.
_SHARES, _MULTIPLES = np.array([[1.0, 1.0, 0.98, 0.9], [1.05, 1.15, 1.3, 1.6]])
# Otherwise it starts once the reply has taken this multiple of its prediction, and a grace.
_PATIENCE, _GRACE_MS, _GRACE_WITHOUT_DEADLINE_MS = 2.5, 100.0, 2000.0
_SHORTLIST = 8
_PROBE_INTERVAL_MS = 1000.0


class Planner:
    """Decides by a `Strategy` and what has been observed. Times left are None without a deadline.

    Each decision takes the strategy, so that a frame keeps its own when the server changes.
    """

    def __init__(self) -> None:
        self.estimates = Conditions(link_up=False)
        self._next_probe_ms = -math.inf  # Infinite while one is under way.
        self._least_padding, self._failures = LEAST_PADDING, 0

    def standby(self, strategy: Strategy, left_ms: float | None) -> Choice | None:
        """What to run before a frame is planned, so that an answer is at hand."""
        if left_ms is None or strategy.standby is None:
            return None
        usual_ms = strategy.usual.edge_ms * self.estimates.edge_slowdown
        return strategy.standby if left_ms < _AMPLE * usual_ms else None

    def image_first(self, strategy: Strategy, left_ms: float) -> Choice | None:
        """The frame's plan, if that sends the image and the standby can safely run after it.

        The two then overlap, which leaves the server more of the time.
        """
        now = self.estimates
        can_send = strategy.remote and now.link_up and not strategy.rules.answers_first
        if not (can_send and strategy.standby):
            return None
        choice = self.choose(strategy, left_ms, strategy.standby)
        room_ms = left_ms - choice.edge_ms * now.edge_slowdown - now.resize_ms
        covered = _is_safe(strategy.standby, now, room_ms / _COVER)
        return choice if choice.plan.point == 0 and covered else None

    def choose(
        self, strategy: Strategy, left_ms: float | None, held: Choice | None = None
    ) -> Choice:
        """What a frame sets out on. The answer of `held` is at hand."""
        now, local = self.estimates.conditions(held), strategy.local
        if held and left_ms:  # What is not done by the last moment is stopped.
            left_ms /= 1 + _STAGE_SHARE
        if not strategy.rules.answers_first:
            return _choose(strategy, now, left_ms)
        if left_ms is None or _is_safe(strategy.usual, now, left_ms):
            return strategy.usual
        return _best_on_edge(local, now, left_ms - _RESERVE_MS)

    def last_moment_ms(self, running: Choice | None, left_ms: float) -> float:
        """How long a run, or else a wait, may go on before the answer at hand must be given."""
        if running is None:
            return 0.97 * left_ms - _RESERVE_MS
        return left_ms - _RESERVE_MS - _STAGE_SHARE * running.edge_ms * self.estimates.edge_slowdown

    def wait_ms(
        self, strategy: Strategy, sent: Choice, left_ms: float | None, reply_ms: float
    ) -> float:
        """How long to wait for the server, which is expected to take `reply_ms`."""
        longest_ms = _PATIENCE * reply_ms + _GRACE_WITHOUT_DEADLINE_MS
        if left_ms is None:
            return longest_ms
        if strategy.rules.answers_first:
            return min(self.last_moment_ms(None, left_ms), longest_ms)
        now, race = self.estimates, strategy.rules.fallback == "race"
        rows, room_ms = np.array([sent.row]), np.array([left_ms - _RESERVE_MS])
        losses, starts = _sending(strategy, now, rows, room_ms, np.array([reply_ms]), race)
        return float(starts.flat[losses.argmin()])

    def fallback(
        self, strategy: Strategy, sent: Choice, left_ms: float | None, held: Choice | None = None
    ) -> Choice:
        """The best way for the edge to finish a frame that was sent."""
        ways, now = strategy.fallbacks[sent.row], self.estimates.conditions(held)
        if left_ms is None:
            return ways.choices[-1]
        return _best_on_edge(ways, now, left_ms - _RESERVE_MS)

    def second_opinion(
        self, strategy: Strategy, first: Choice, left_ms: float | None
    ) -> Choice | None:
        """The server's if it is safely in time. Otherwise the better of that and a second pass."""
        now, remote = self.estimates, strategy.remote
        own = self.second_pass(strategy, first, left_ms)
        if not (remote and now.link_up):
            return own
        late = np.zeros(len(remote))
        if left_ms is not None:
            room_ms = left_ms - _RESERVE_MS - remote.edge_ms * now.edge_slowdown
            late = now.link.beyond(room_ms / now.replies_ms(strategy))
        errors = remote.error + late * np.maximum(first.error - remote.error, 0)
        prices = _SECOND_OPINION_BYTE_PRICE * remote.size
        best = int((errors + prices + (late >= 0.5)).argmin())
        if late[best] <= _SAFE or (late[best] < 0.5 and not own):
            return remote.choices[best]
        return remote.choices[best] if own and errors[best] < own.error else own

    def second_pass(
        self, strategy: Strategy, first: Choice, left_ms: float | None
    ) -> Choice | None:
        """The cascade's own level if it is safely in time, or else the best cheaper one that is,
        and that has under half of the first one's errors.

        A measured second level helps on the unsure frames, even if it is worse on the others.
        """
        cascade, now = first.cascades[-1], self.estimates
        wanted, most_error = cascade.second, math.inf if cascade.share else first.error
        in_time = [
            x
            for x in strategy.restarts
            if x.plan.cost <= wanted.cost and (left_ms is None or _is_safe(x, now, left_ms))
            if x.error < (most_error if x.plan == wanted else first.error / 2)
        ]
        return min(in_time, key=lambda x: (x.plan != wanted, x.error), default=None)

    def answered(self, now_ms: float, sent: Choice, expected_ms: float, by: Exchange) -> None:
        now, codec = self.estimates, sent.plan.codec
        self._failures = 0
        if now.link_up:
            now.link.observe((by.network_ms + by.server_ms) / expected_ms)
        factor = now.size_factors.get(codec, 1.0)
        now.size_factors[codec] = 0.75 * factor + 0.25 * by.size / max(sent.size, 1)
        now.exchanged(now_ms, by, by.compute_ms / max(sent.cloud_ms, 1e-3))

    def unanswered(self, now_ms: float, waited_ms: float, expected_ms: float) -> None:
        """The server failed a frame, or lost the race."""
        if self.estimates.link_up:
            self.estimates.link.observe_at_least(waited_ms / expected_ms)
        if self._next_probe_ms < math.inf:
            # A server that answers probes but not frames is tried less and less often.
            self._next_probe_ms = now_ms + min(50.0 * (2 ** min(self._failures, 6) - 1), 2000.0)
        self.estimates.link_up, self._failures = False, self._failures + 1

    def probe(
        self, strategy: Strategy, now_ms: float, budget_ms: float | None, sent: float = 0
    ) -> int | None:
        """The padding of a probe to start now, if any. `probed` or `probe_failed` must follow.

        A probe is an empty round trip, and then a padded one unless the padding is 0. A frame that
        had `budget_ms` has `sent` this many bytes, or stays on the edge.
        """
        link_up = self.estimates.link_up
        # Frames that are sent measure all but the round trip, so fewer probes are needed.
        due_ms = self._next_probe_ms + _PROBE_INTERVAL_MS * (link_up and sent > 0)
        if not strategy.remote or now_ms < due_ms:
            return None
        padding = self._padding(strategy, budget_ms, sent) if link_up else LEAST_PADDING
        self._next_probe_ms = now_ms + _PROBE_INTERVAL_MS / 4 if padding is None else math.inf
        return padding

    def probed(self, now_ms: float, ping: Exchange, padded: Exchange | None) -> None:
        now = self.estimates
        now.pinged(ping.network_ms)
        now.queue_ms = ping.queue_ms
        if padded:
            now.exchanged(now_ms, padded)
            # Padding that is lost in the jitter cannot show how fast the link is.
            jitters = (padded.network_ms - now.rtt_ms) / now.jitter_ms
            wanted = padded.size * (2 if jitters <= 1 else 1 if jitters <= 4 else 0)
            self._least_padding = min(max(wanted, LEAST_PADDING), MOST_PADDING)
        # If a frame has failed meanwhile, a ping is no proof that the link is up.
        self._next_probe_ms = now_ms + _PROBE_INTERVAL_MS / (1 if now.link_up else 4)

    def probe_failed(self, now_ms: float) -> None:
        self.estimates.link_up, self._next_probe_ms = False, now_ms + _PROBE_INTERVAL_MS / 4

    def _padding(self, strategy: Strategy, budget_ms: float | None, sent: float) -> int | None:
        """Measures what holds frames back: the rate, only the round trip, or neither."""
        if sent and (strategy.rules.answers_first or not self.estimates.may_be_faster):
            return 0
        if strategy.rules.answers_first:
            return self._least_padding
        fast = replace(self.estimates, bytes_per_ms=math.inf, cloud_slowdown=1.0)
        if (wished := _choose(strategy, fast, budget_ms).size) > sent:
            padding = min(max(self._least_padding, 2 * sent), 2 * wished, MOST_PADDING)
            return max(round(padding), LEAST_PADDING)
        near = replace(fast, rtt_ms=0.0, queue_ms=0.0)
        return 0 if sent or _choose(strategy, near, budget_ms).size else None


def _choose(strategy: Strategy, now: Conditions, left_ms: float | None) -> Choice:
    rules, budget_ms = strategy.rules, None if left_ms is None else left_ms - _RESERVE_MS
    if budget_ms is None or rules.policy == "janus":
        return least_alpha(strategy, now, budget_ms, _PAPER_LATE_CHANCE)
    return least_loss(strategy, now, budget_ms, rules.fallback == "race")


def _is_safe(choice: Choice, now: Conditions, left_ms: float) -> bool:
    ratio = (left_ms - _RESERVE_MS) / (choice.edge_ms * now.edge_slowdown)
    return bool(now.edge.beyond(ratio) <= _SAFE)


def least_alpha(
    strategy: Strategy, now: Conditions, budget_ms: float | None, late_chance: float = 0.5
) -> Choice:
    """The paper's rule: the least alpha that has a plan in time, and then the fastest plan.

    A plan is in time if it is late no more often than `late_chance`. If none is, the fastest is
    taken. With no budget, the fastest of the relaxed ones is.
    """
    local, remote = strategy.local, strategy.remote
    edge_ms = np.concatenate([local.edge_ms, remote.edge_ms]) * now.edge_slowdown
    reply_ms = np.concatenate([np.zeros(len(local)), now.replies_ms(strategy)])
    total_ms = edge_ms + reply_ms
    reachable = now.link_up | (reply_ms == 0) | (not local)
    if budget_ms is None:
        pool = reachable & np.concatenate([local.relaxed, remote.relaxed])
    else:
        edge, link = (spread.exceeded_by(late_chance) for spread in (now.edge, now.link))
        pool = reachable & (edge_ms * edge + reply_ms * link <= budget_ms)
        alpha = np.concatenate([local.alpha, remote.alpha])
        pool = pool & (alpha == alpha[pool].min()) if pool.any() else reachable
        if not now.link_up and total_ms[pool].min() > budget_ms >= total_ms.min():
            pool = total_ms <= budget_ms  # The edge is sure to be late, so sending risks nothing.
    best = int(np.where(pool, total_ms, np.inf).argmin())
    return local.choices[best] if best < len(local) else remote.choices[best - len(local)]


def least_loss(strategy: Strategy, now: Conditions, budget_ms: float, race: bool) -> Choice:
    """The least expected loss over a plan, its fallback and when that starts.

    A frame's loss is its plan's `error` if it is in time, and 1 if it is late with no answer at
    hand.
    """
    local, remote = strategy.local, strategy.remote
    if not remote:
        return _best_on_edge(local, now, budget_ms)
    reply_ms, cut_ms = now.replies_ms(strategy), remote.edge_ms * now.edge_slowdown
    room_ms = budget_ms - cut_ms * now.edge.exceeded_by(0.01)
    scale_ms = max(budget_ms, strategy.fallback_ms[0, 0] * now.edge_slowdown)
    total_ms = cut_ms + np.minimum(reply_ms, 2 * scale_ms)  # A fallback ends a longer wait.
    prices = total_ms * (_TIME_PRICE / scale_ms) + remote.size * _BYTE_PRICE
    prices += now.edge.beyond(budget_ms / (cut_ms + 1e-3))  # The cut itself may be late.
    late = now.edge.beyond(room_ms / (strategy.fallback_ms[:, 0] * now.edge_slowdown))
    missed = _missed(now, room_ms / reply_ms)
    if local and _late_on_edge(local, now, budget_ms).min() <= _SAFE:
        # A deadline that the edge can keep is never staked on the link, nor bytes sent in vain.
        prices += (race & (late > _SAFE)) | (missed >= 0.5)
    # Each plan is first judged with its fastest fallback, and only the best with all of theirs.
    instead = _with_lateness(strategy.fallback_error[:, 0], late if race else 1.0)
    rough = remote.error + missed * np.maximum(instead - remote.error, 0) + prices
    rows = rough.argpartition(min(_SHORTLIST, len(rough)) - 1)[:_SHORTLIST]
    losses, _ = _sending(strategy, now, rows, room_ms[rows], reply_ms[rows], race)
    losses = losses.min(axis=(1, 2)) + prices[rows] + _DOWN_PRICE * (not now.link_up)
    if local and (staying := _staying(local, now, budget_ms, scale_ms)).min() <= losses.min():
        return local.choices[int(staying.argmin())]
    return remote.choices[int(rows[losses.argmin()])]


def _best_on_edge(ways: Columns, now: Conditions, budget_ms: float) -> Choice:
    losses = _staying(ways, now, budget_ms, max(budget_ms, ways.edge_ms[0]))
    return ways.choices[int(losses.argmin())]


def _late_on_edge(ways: Columns, now: Conditions, budget_ms: float) -> np.ndarray:
    return now.edge.beyond(budget_ms / now.edge_slowdown / ways.edge_ms)


def _staying(ways: Columns, now: Conditions, budget_ms: float, scale_ms: float) -> np.ndarray:
    time = ways.edge_ms * (now.edge_slowdown * _TIME_PRICE / scale_ms)
    late = _late_on_edge(ways, now, budget_ms)
    # With an answer at hand a run may be risked, if it can be stopped and more likely need not be.
    if_late = np.where(
        (ways.stoppable & (late < 0.5)) | (ways.error >= now.late_loss), now.late_loss, 1.0
    )
    return ways.error + late * np.maximum(if_late - ways.error, 0) + time


def _sending(
    strategy: Strategy,
    now: Conditions,
    rows: np.ndarray,
    room_ms: np.ndarray,
    reply_ms: np.ndarray,
    race: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The losses, and the fallback's starts, by plan, fallback and start."""
    room, reply = room_ms[:, None, None], reply_ms[:, None, None]
    error, work = strategy.remote.error[rows, None, None], strategy.fallback_ms[rows, :, None]
    work = work * now.edge_slowdown
    fastest, patient = work[:, :1], _PATIENCE * reply + _GRACE_MS
    if strategy.local:  # Waiting is pointless if the edge would be first anyway.
        patient = patient * (now.link_up & (reply <= np.maximum(room, fastest)))
    starts = np.broadcast_to(patient, work.shape)
    if race:
        racing = np.maximum(room * _SHARES - work * _MULTIPLES, 0.0)
        starts = np.where(fastest <= room, racing, starts)
    missed = _missed(now, np.minimum(starts + work, room) / reply)
    late = now.edge.beyond((room - starts) / work)
    instead = _with_lateness(np.maximum(strategy.fallback_error[rows, :, None], error), late)
    wasted = (now.link.beyond(starts / reply) - missed).clip(0) * work / np.maximum(room, work)
    return error + missed * (instead - error) + _WORK_PRICE * wasted, starts


def _missed(now: Conditions, ratios: np.ndarray) -> np.ndarray:
    beyond = now.link.beyond(ratios)
    return beyond if now.link_up else _DOWN_CHANCE + (1 - _DOWN_CHANCE) * beyond


def _with_lateness(error: np.ndarray, late: np.ndarray | float) -> np.ndarray:
    return error + late * (1 - error)

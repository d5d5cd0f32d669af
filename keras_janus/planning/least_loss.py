"""The default rule: the least expected loss over a plan, its fallback and when that starts.

A frame's loss is its plan's `error` if it is in time, and 1 if it is late, unless an answer stands
by. Pure: the same conditions and budget always give the same choice.
"""

import numpy as np

from keras_janus.planning.estimates import Conditions
from keras_janus.planning.table import Choice, Columns, PlanTable

# A plan that is late on fewer than this share of frames is called safe.
SAFE = 0.05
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


def choose(table: PlanTable, now: Conditions, budget_ms: float, race: bool) -> Choice:
    """The best choice for a frame that has `budget_ms` left."""
    local, remote = table.local, table.remote
    if not remote:
        return best_on_edge(local, now, budget_ms)
    reply_ms, cut_ms = now.replies_ms(table), remote.edge_ms * now.edge_slowdown
    room_ms = budget_ms - cut_ms * now.edge.exceeded_by(0.01)
    scale_ms = max(budget_ms, table.fallback_ms[0, 0] * now.edge_slowdown)
    total_ms = cut_ms + np.minimum(reply_ms, 2 * scale_ms)  # A fallback ends a longer wait.
    prices = total_ms * (_TIME_PRICE / scale_ms) + remote.size * _BYTE_PRICE
    prices += now.edge.beyond(budget_ms / (cut_ms + 1e-3))  # The cut itself may be late.
    late = now.edge.beyond(room_ms / (table.fallback_ms[:, 0] * now.edge_slowdown))
    missed = _missed(now, room_ms / reply_ms)
    if local and late_on_edge(local, now, budget_ms).min() <= SAFE:
        # A deadline that the edge can keep is never staked on the link, nor bytes sent in vain.
        prices += (race & (late > SAFE)) | (missed >= 0.5)
    # Each plan is first judged with its fastest fallback, and only the best with all of theirs.
    instead = _with_lateness(table.fallback_error[:, 0], late if race else 1.0)
    rough = remote.error + missed * np.maximum(instead - remote.error, 0) + prices
    rows = rough.argpartition(min(_SHORTLIST, len(rough)) - 1)[:_SHORTLIST]
    losses, _ = _sending(table, now, rows, room_ms[rows], reply_ms[rows], race)
    losses = losses.min(axis=(1, 2)) + prices[rows] + _DOWN_PRICE * (not now.link_up)
    if local and (staying := _staying(local, now, budget_ms, scale_ms)).min() <= losses.min():
        return local.choices[int(staying.argmin())]
    return remote.choices[int(rows[losses.argmin()])]


def wait_ms(
    table: PlanTable, now: Conditions, row: int, room_ms: float, reply_ms: float, race: bool
) -> float:
    """How long after the send the fallback starts, with `room_ms` left of the budget."""
    rows, rooms, replies = np.array([row]), np.array([room_ms]), np.array([reply_ms])
    losses, starts = _sending(table, now, rows, rooms, replies, race)
    return float(starts.flat[losses.argmin()])


def wait_without_deadline_ms(reply_ms: float) -> float:
    return _PATIENCE * reply_ms + _GRACE_WITHOUT_DEADLINE_MS


def best_on_edge(ways: Columns, now: Conditions, budget_ms: float) -> Choice:
    losses = _staying(ways, now, budget_ms, max(budget_ms, ways.edge_ms[0]))
    return ways.choices[int(losses.argmin())]


def late_on_edge(ways: Columns, now: Conditions, budget_ms: float) -> np.ndarray:
    return now.edge.beyond(budget_ms / now.edge_slowdown / ways.edge_ms)


def _staying(ways: Columns, now: Conditions, budget_ms: float, scale_ms: float) -> np.ndarray:
    time = ways.edge_ms * (now.edge_slowdown * _TIME_PRICE / scale_ms)
    late = late_on_edge(ways, now, budget_ms)
    # With an answer at hand a run may be risked, if it can be stopped and more likely need not be.
    if_late = np.where(
        (ways.stoppable & (late < 0.5)) | (ways.error >= now.late_loss), now.late_loss, 1.0
    )
    return ways.error + late * np.maximum(if_late - ways.error, 0) + time


def _sending(
    table: PlanTable,
    now: Conditions,
    rows: np.ndarray,
    room_ms: np.ndarray,
    reply_ms: np.ndarray,
    race: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The losses, and the fallback's starts, by plan, fallback and start."""
    room, reply = room_ms[:, None, None], reply_ms[:, None, None]
    error, work = table.remote.error[rows, None, None], table.fallback_ms[rows, :, None]
    work = work * now.edge_slowdown
    fastest, patient = work[:, :1], _PATIENCE * reply + _GRACE_MS
    if table.local:  # Waiting is pointless if the edge would be first anyway.
        patient = patient * (now.link_up & (reply <= np.maximum(room, fastest)))
    starts = np.broadcast_to(patient, work.shape)
    if race:
        racing = np.maximum(room * _SHARES - work * _MULTIPLES, 0.0)
        starts = np.where(fastest <= room, racing, starts)
    missed = _missed(now, np.minimum(starts + work, room) / reply)
    late = now.edge.beyond((room - starts) / work)
    instead = _with_lateness(np.maximum(table.fallback_error[rows, :, None], error), late)
    wasted = (now.link.beyond(starts / reply) - missed).clip(0) * work / np.maximum(room, work)
    return error + missed * (instead - error) + _WORK_PRICE * wasted, starts


def _missed(now: Conditions, ratios: np.ndarray) -> np.ndarray:
    beyond = now.link.beyond(ratios)
    return beyond if now.link_up else _DOWN_CHANCE + (1 - _DOWN_CHANCE) * beyond


def _with_lateness(error: np.ndarray, late: np.ndarray | float) -> np.ndarray:
    return error + late * (1 - error)

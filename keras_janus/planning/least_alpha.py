"""The Janus paper's rule: the least alpha that has a plan in time, and then the fastest plan."""

import numpy as np

from keras_janus.planning.estimates import Conditions
from keras_janus.planning.table import Choice, PlanTable


def choose(
    table: PlanTable, now: Conditions, budget_ms: float | None, late_chance: float = 0.5
) -> Choice:
    """A plan is in time if it is late no more often than `late_chance`.

    If none is, the fastest is taken. With no budget, the fastest of the relaxed ones is.
    """
    local, remote = table.local, table.remote
    edge_ms = np.concatenate([local.edge_ms, remote.edge_ms]) * now.edge_slowdown
    reply_ms = np.concatenate([np.zeros(len(local)), now.replies_ms(table)])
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

"""Dropping and merging one frame's tokens in NumPy: the twin of `layers/token_pruning.py`."""

from typing import NamedTuple

import numpy as np


class Moves(NamedTuple):
    """Tokens `kept` stay, in that order; token `merged[i]` joins the one at `partners[i]` of them."""

    kept: np.ndarray
    merged: np.ndarray
    partners: np.ndarray


def choose_moves(
    keys: np.ndarray, importance: np.ndarray, special: int, merge: int, drop: int
) -> Moves:
    """Picks the tokens to drop and merge. The counts must be capped already."""
    alive = np.arange(len(keys))
    if drop:
        alive = np.delete(alive, special + importance[special:].argsort(kind="stable")[:drop])
    if not merge:
        return Moves(alive, alive[:0], alive[:0])
    even, odd = alive[special + special % 2 :: 2], alive[special + 1 - special % 2 :: 2]
    unit = keys / np.sqrt(np.einsum("td,td->t", keys, keys) + 1e-12)[:, None]
    similarity = unit[even] @ unit[odd].T
    best = similarity.argmax(axis=1)
    order = (-similarity[np.arange(len(even)), best]).argsort(kind="stable")
    chosen, survivors = order[:merge], np.sort(order[merge:])
    kept = np.concatenate([alive[:special], even[survivors], odd])
    return Moves(kept, even[chosen], best[chosen] + (len(kept) - len(odd)))


def apply_moves(
    tokens: np.ndarray, sizes: np.ndarray, moves: Moves
) -> tuple[np.ndarray, np.ndarray]:
    """The remaining tokens and their sizes. A merge is the size-weighted mean."""
    kept, merged, partners = moves
    result, totals = tokens.take(kept, axis=0), sizes[kept]
    if len(merged):
        # Row i is the whole mean for merged[i]'s partner, so a shared partner is written twice
        # with the same values. That beats finding the distinct partners.
        weights = (partners[:, None] == partners) * sizes[merged]
        own = totals[partners]
        joint = own + weights.sum(axis=1)
        means = (weights / joint[:, None]) @ tokens[merged]
        means += result[partners] * (own / joint)[:, None]
        result[partners], totals[partners] = means, joint
    return result, totals

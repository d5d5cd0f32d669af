"""Dropping and merging one frame's tokens in NumPy: the twin of `models/token_pruning.py`."""

import functools
from typing import NamedTuple

import numpy as np


class Evidence(NamedTuple):
    """What attention found out about each token."""

    keys: np.ndarray
    importance: np.ndarray
    sizes: np.ndarray


class Moves(NamedTuple):
    """Tokens `kept` stay, in that order, and token `merged[i]` joins `kept[partners[i]]`."""

    kept: np.ndarray
    merged: np.ndarray
    partners: np.ndarray


def choose_moves(evidence: Evidence, special: int, merge: int, drop: int, method: str) -> Moves:
    """Picks the tokens to drop and merge. The counts must be capped already."""
    if drop:
        dropped = special + evidence.importance[special:].argsort(kind="stable")[:drop]
        alive = np.delete(np.arange(len(evidence.keys)), dropped)
        if not merge:
            return Moves(alive, alive[:0], alive[:0])
        rest = Evidence(*(values[alive] for values in evidence))
        kept, merged, partners = choose_moves(rest, special, merge, 0, method)
        return Moves(alive[kept], alive[merged], partners)
    keys = evidence.keys
    unit = keys / np.sqrt(np.vecdot(keys, keys) + 1e-12)[:, None]
    if method == "bipartite":
        return _bipartite(unit, special, merge)
    return _weighted(unit, np.sqrt(evidence.importance) * evidence.sizes, special, merge)


def _bipartite(unit: np.ndarray, special: int, count: int) -> Moves:
    index = np.arange(len(unit))
    even, odd = index[special + special % 2 :: 2], index[special + 1 - special % 2 :: 2]
    similarity = unit[even] @ unit[odd].T
    best = similarity.argmax(axis=1)
    order = (-similarity[index[: len(even)], best]).argsort(kind="stable")
    chosen, survivors = order[:count], np.sort(order[count:])
    kept = np.concatenate([index[:special], even[survivors], odd])
    return Moves(kept, even[chosen], best[chosen] + (len(kept) - len(odd)))


def _weighted(unit: np.ndarray, weights: np.ndarray, special: int, count: int) -> Moves:
    # With the heaviest token first, those that outweigh a token are the rows above it.
    order = special + (-weights[special:]).argsort(kind="stable")
    ranked = unit.take(order, axis=0)
    columns = ranked.T.copy()  # The copy avoids BLAS's slower symmetric routine.
    similarity = ranked @ columns
    similarity += _lighter_penalty(len(order))
    chosen = ((1 - similarity.max(axis=0)) * weights[order]).argsort(kind="stable")[:count]
    options = ranked.take(chosen, axis=0) @ columns
    options[:, chosen] = -np.inf
    merged = order[chosen]
    goes = np.zeros(len(unit), bool)
    goes[merged] = True
    kept = (~goes).nonzero()[0]
    return Moves(kept, merged, kept.searchsorted(order[options.argmax(axis=1)]))


def _lighter_penalty(count: int) -> np.ndarray:
    return _penalties(1 << count.bit_length())[:count, :count]


@functools.cache
def _penalties(side: int) -> np.ndarray:
    return np.tri(side, dtype=np.float32) * -4  # Takes any cosine below -1.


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
        means = (weights / joint[:, None]) @ tokens.take(merged, axis=0)
        means += result[partners] * (own / joint)[:, None]
        result[partners], totals[partners] = means, joint
    return result, totals

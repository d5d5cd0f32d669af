"""Dropping and merging a fixed number of tokens, by arithmetic alone.

Mobile accelerators lack sorting, indexing and booleans. Here a token's rank is a sum of pairwise
comparisons, and one product with a matrix of zeros and ones moves all the tokens. The choices are
those of `vit/token_pruning.py`. Values with an entry for each token are columns.
"""

from dataclasses import dataclass

import numpy as np

from keras_janus.export.graph import Value, binary, concatenate, constant, matmul
from keras_janus.export.portable.lowering import repeated, unit_rows


@dataclass(frozen=True)
class Tokens:
    """`carried` are the tensors that merge as size-weighted means, with a row for each token."""

    carried: dict[str, Value]
    sizes: Value
    keys: Value
    importance: Value


def drop_tokens(tokens: Tokens, count: int, special: int) -> Tokens:
    """Removes the `count` least important patches, and keeps the order of the rest."""
    ranks = _ranks(_spaced(tokens.importance.slice(special)))
    kept = _clip(ranks - (count - 1), 0, 1)
    nowhere = kept.shape[0]
    places = (_places(kept, np.arange(nowhere)) - nowhere) * kept + nowhere
    moves = _moves(places, special, count)
    carried = {name: matmul(moves, x) for name, x in tokens.carried.items()}
    rest = tokens.sizes, tokens.keys, tokens.importance
    return Tokens(carried, *(matmul(moves, x) for x in rest))


def merge_tokens(
    tokens: Tokens, count: int, special: int, method: str
) -> tuple[dict[str, Value], Value]:
    """Merges `count` patches into their partners. Returns what is carried, and the sizes."""
    unit = unit_rows(tokens.keys.slice(special))
    similarity = matmul(unit, unit, transposed=True)
    if method == "bipartite":
        places = _bipartite_places(similarity, count, special)
    else:
        weights = (tokens.importance.apply("sqrt") * tokens.sizes).slice(special)
        places = _weighted_places(similarity, weights, count)
    moves = _moves(places, special, count) * _row(tokens.sizes)
    # A GPU may round one score in two ways, and so leave a place empty. That must not give NaN.
    sizes = binary("maximum", moves.reduce("sum", 1), 1)
    shares = moves / sizes
    return {name: matmul(shares, x) for name, x in tokens.carried.items()}, sizes


def _bipartite_places(similarity: Value, count: int, special: int) -> Value:
    """Even tokens merge into odd ones. The even survivors come first, then all the odd."""
    index = np.arange(similarity.shape[0])
    odd = (index + special) % 2
    options = similarity - 4 * (1 - odd)
    costs = _distance(options) + 4 * odd[:, None]
    return _merged_places(options, _cheapest(costs, count), index + odd * len(index))


def _weighted_places(similarity: Value, weights: Value, count: int) -> Value:
    """The tokens with the least weight x distance to a heavier one merge."""
    order = _ranks(_spaced(weights) * -1)
    # 0 where the column's token is heavier than the row's, and otherwise -4.
    barred = _clip(_differences(order) - 1, -1, 0) * 4
    merged = _cheapest(_distance(similarity + barred) * weights, count)
    return _merged_places(similarity - _row(merged * 4), merged, np.arange(order.shape[0]))


def _distance(similarity: Value) -> Value:
    return (similarity.reduce("max", 1) * -1 + 1).apply("relu")


def _cheapest(costs: Value, count: int) -> Value:
    """1 for the `count` lowest costs, and 0 for the others."""
    return _clip(_ranks(_spaced(costs)) * -1 + count, 0, 1)


def _merged_places(options: Value, merged: Value, layout: np.ndarray) -> Value:
    """A survivor's own place, and a merged token's first best option's."""
    own, total = _places(merged * -1 + 1, layout), len(layout)
    best = _negative(options - options.reduce("max", 1)) + 1
    # Counted back from the end, the first place is the greatest, and any is above 0.
    partner = (best * _row(own * -1 + total)).reduce("max", 1) * -1 + total
    return own + (partner - own) * merged


def _places(kept: Value, layout: np.ndarray) -> Value:
    """For each token, how many of those kept come before it in `layout`."""
    return matmul(_row(kept), constant(layout[:, None] < layout)).reshape(-1, 1)


def _moves(places: Value, special: int, removed: int) -> Value:
    """A row for each token that leaves, with a 1 for each that goes there."""
    if special:
        places = concatenate([constant(np.arange(-special, 0)[:, None]), places])
    slots = np.arange(places.shape[0] - removed) - special
    misses = (repeated(places, len(slots)) - slots).apply("abs")
    return (misses * -1 + 1).apply("relu").transpose(1, 0)


def _ranks(scores: Value) -> Value:
    """For each score, how many are lower. Of two equals the earlier counts as lower."""
    index = np.arange(scores.shape[0])
    earlier = constant(np.sign(index[:, None] - index))
    # A token starts at its index, and moves by one for each pair that is out of order.
    swaps = _negative(_differences(scores) * earlier) * earlier
    return swaps.reduce("sum", 1) + index[:, None]


def _spaced(scores: Value) -> Value:
    """Scores of at least 0, in the same order, of which no two differ by a subnormal float16.

    GPUs flush those to zero. Two such ties among three unequal scores would give a rank twice.
    """
    return scores * 32 + 1 / 16


def _differences(column: Value) -> Value:
    """`column[i] - column[j]` at `[i, j]`."""
    return repeated(column, column.shape[0]) - _row(column)


def _negative(x: Value) -> Value:
    """-1 where `x` is below 0, and 0 elsewhere."""
    return _clip(x, -1, 0).apply("floor")


def _clip(x: Value, low: float, high: float) -> Value:
    return binary("minimum", binary("maximum", x, low), high)


def _row(column: Value) -> Value:
    return column.reshape(1, -1)

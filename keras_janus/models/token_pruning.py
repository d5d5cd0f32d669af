"""Dropping and merging tokens inside a graph.

Both steps give every token a destination and move all of them with one matrix product. That needs
no gather or sort, has a gradient, converts to TFLite builtins, and takes its counts as tensors.
`runtime/reduction.py` is the NumPy twin.
"""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_janus.core.checks import positive_integer
from keras_janus.core.schedule import Schedule, cap_counts
from keras_janus.models.layers import Tensor

_OUT_OF_REACH = 1e6  # Far beyond any attention weight or token position.


class Tokens(NamedTuple):
    """A batch of tokens with what attention found out about them, all float32."""

    values: Tensor
    sizes: Tensor
    keys: Tensor
    importance: Tensor


@keras.saving.register_keras_serializable(package="keras_janus")
class TokenPruning(keras.layers.Layer):
    """Drops the least attended tokens, then merges the most similar ones.

    Args:
        merge: Tokens to merge, capped at half of the patch tokens.
        drop: Tokens to drop first, capped so that one patch token stays.
        num_special: Leading tokens (class, distillation, registers) that stay as they are.
        method: "bipartite" or "weighted". See `Schedule`.

    Call arguments:
        tokens: `(batch, count, width)`. The count must be static.
        sizes: `(batch, count)`, the number of patches that each token stands for.
        keys: `(batch, count, any width)`, whose cosine is the similarity. Defaults to `tokens`.
        importance: `(batch, count)`, needed for dropping and for the weighted method.
        positions: `(batch, count, 2)`, each token's place in the image.

    Returns:
        The remaining `(tokens, sizes)`, then their `positions` if any were given. A merged token
        lies at the size-weighted mean of its members.

    >>> import numpy as np
    >>> tokens, sizes = TokenPruning(merge=2)(np.random.rand(1, 9, 4), np.ones((1, 9)))
    >>> tuple(tokens.shape), float(ops.sum(sizes))
    ((1, 7, 4), 9.0)
    """

    def __init__(
        self,
        merge: int = 0,
        drop: int = 0,
        num_special: int = 1,
        method: str = "bipartite",
        **kwargs: Any,
    ) -> None:
        # Sizes are counts, which half precision would round.
        super().__init__(**{**kwargs, "autocast": False})
        counts = Schedule([merge], [drop], method)
        self.merge, self.drop = counts.merge[0], counts.drop[0]
        self.num_special = int(num_special)
        self.method = method

    @classmethod
    def from_alpha(cls, alpha: float, block: int, num_blocks: int, **kwargs: Any) -> "TokenPruning":
        """The Janus paper's layer, which merges `floor(2 ** (alpha * (num_blocks - block)))`.

        Blocks count from 1, and an `alpha` of 0 merges nothing. `kwargs` are the constructor's.

        >>> TokenPruning.from_alpha(0.3, block=1, num_blocks=12).merge
        9
        """
        num_blocks = positive_integer("num_blocks", num_blocks)
        block = positive_integer("block", block, most=num_blocks)
        return cls(Schedule.from_alpha(alpha, num_blocks).merge[block - 1], **kwargs)

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor,
        keys: Tensor | None = None,
        importance: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        merge, drop = self._counts(tokens.shape[1])
        if importance is None and (drop or self.method == "weighted"):
            raise ValueError(
                "Dropping tokens, and the weighted method, need `importance`. "
                f"Received: drop={self.drop}, method={self.method!r}, importance=None"
            )
        keys = tokens if keys is None else keys
        importance = sizes if importance is None else importance
        state = Tokens(*(ops.cast(x, "float32") for x in (tokens, sizes, keys, importance)))
        if positions is not None:  # They move as two more channels.
            joined = ops.concatenate([state.values, ops.cast(positions, "float32")], axis=2)
            state = state._replace(values=joined)
        if drop:
            state = drop_tokens(state, drop, self.num_special)
        values, sizes = state[:2]
        if merge:
            values, sizes = merge_tokens(state, merge, self.num_special, self.method)
        if positions is None:
            return ops.cast(values, tokens.dtype), sizes
        return ops.cast(values[:, :, :-2], tokens.dtype), sizes, values[:, :, -2:]

    def _counts(self, count: int | None) -> tuple[int, int]:
        if count is None:
            raise ValueError("`TokenPruning` needs a static token count. Received: None")
        return cap_counts(count, self.num_special, self.merge, self.drop)

    def compute_output_spec(
        self,
        tokens: Tensor,
        sizes: Tensor,
        keys: Tensor | None = None,
        importance: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        batch, count, width = tokens.shape
        count -= sum(self._counts(count))
        return (
            keras.KerasTensor((batch, count, width), tokens.dtype),
            keras.KerasTensor((batch, count), "float32"),
            keras.KerasTensor((batch, count, 2), "float32"),
        )[: 2 if positions is None else 3]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "merge": self.merge,
            "drop": self.drop,
            "num_special": self.num_special,
            "method": self.method,
        }


def drop_tokens(tokens: Tokens, count: Tensor, special: int) -> Tokens:
    """Removes the `count` least important patch tokens, keeping the order of the rest."""
    shield = _OUT_OF_REACH * ops.cast(_positions(tokens.sizes) < special, "float32")
    kept = 1 - _highest(-tokens.importance - shield, count)
    moves = _moves(kept * ops.cumsum(kept, axis=1) - 1, ops.shape(kept)[1] - count)
    return Tokens(
        ops.matmul(moves, tokens.values),
        ops.sum(moves * ops.expand_dims(tokens.sizes, 1), axis=2),
        ops.matmul(moves, tokens.keys),
        ops.sum(moves * ops.expand_dims(tokens.importance, 1), axis=2),
    )


def merge_tokens(tokens: Tokens, count: Tensor, special: int, method: str) -> tuple[Tensor, Tensor]:
    """Merges `count` patch tokens into their partners, and returns the new values and sizes."""
    values, sizes = tokens.values, tokens.sizes
    keys = ops.stop_gradient(tokens.keys)
    unit = keys * ops.rsqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-12)
    if method == "bipartite":
        # Patches only. With one special token, the first patch sits at an odd position.
        even, odd = slice(special + special % 2, None, 2), slice(special + 1 - special % 2, None, 2)
        places = _bipartite_places(unit[:, even], unit[:, odd], count)
        values, sizes = (
            ops.concatenate([x[:, :special], x[:, even], x[:, odd]], axis=1)
            for x in (values, sizes)
        )
    else:
        weights = ops.stop_gradient(ops.sqrt(tokens.importance) * sizes)
        places = _weighted_places(unit[:, special:], weights[:, special:], count)
    if special:
        places = ops.concatenate([_positions(sizes[:, :special]), special + places], axis=1)
    moves = _moves(places, ops.shape(sizes)[1] - count) * ops.expand_dims(sizes, 1)
    sizes = ops.sum(moves, axis=2)
    return ops.matmul(moves / ops.expand_dims(sizes, 2), values), sizes


def _bipartite_places(even: Tensor, odd: Tensor, count: Tensor) -> Tensor:
    """Where the even tokens go, then the odd ones: even survivors first, then all the odd."""
    similarity = ops.matmul(even, ops.transpose(odd, (0, 2, 1)))
    merged = _highest(ops.max(similarity, axis=2), count)
    odd_places = _positions(odd[:, :, 0]) + ops.cast(ops.shape(even)[1] - count, "float32")
    own = ops.cumsum(1 - merged, axis=1) - 1
    even_places = merged * _best_place(similarity, odd_places) + (1 - merged) * own
    return ops.concatenate([even_places, odd_places], axis=1)


def _weighted_places(unit: Tensor, weights: Tensor, count: Tensor) -> Tensor:
    """Where each token goes. Those with the least weight x distance to a heavier one merge."""
    similarity = ops.matmul(unit, ops.transpose(unit, (0, 2, 1)))
    closest = ops.max(similarity - 4 * (1 - _ahead(weights)), axis=2)
    merged = _highest((closest - 1) * weights, count)
    own = ops.cumsum(1 - merged, axis=1) - 1
    partner = _best_place(similarity - 4 * ops.expand_dims(merged, 1), own)
    return merged * partner + (1 - merged) * own


def _best_place(similarity: Tensor, places: Tensor) -> Tensor:
    # The place of each row's first best match. `ops.argmax` does not convert to TFLite builtins.
    passed_over = ops.cast(similarity < ops.max(similarity, axis=2, keepdims=True), "float32")
    return ops.min(ops.expand_dims(places, 1) + _OUT_OF_REACH * passed_over, axis=2)


def _positions(x: Tensor) -> Tensor:
    return ops.zeros_like(x) + ops.cast(ops.arange(ops.shape(x)[1]), "float32")


def _ahead(scores: Tensor) -> Tensor:
    """1 at `[b, i, j]` if j outscores i. The earlier of two equals wins."""
    index = _positions(scores)
    mine, theirs = ops.expand_dims(scores, 2), ops.expand_dims(scores, 1)
    earlier = ops.expand_dims(index, 1) < ops.expand_dims(index, 2)
    return ops.cast(
        ops.logical_or(theirs > mine, ops.logical_and(theirs >= mine, earlier)), "float32"
    )


def _highest(scores: Tensor, count: Tensor) -> Tensor:
    """1 for each row's `count` highest scores and 0 elsewhere."""
    return ops.cast(ops.sum(_ahead(scores), axis=2) < ops.cast(count, "float32"), "float32")


def _moves(destinations: Tensor, count: Tensor) -> Tensor:
    """The `(batch, count, tokens)` matrix with a 1 where a token goes; -1 goes nowhere."""
    slots = ops.expand_dims(ops.cast(ops.arange(count), "float32"), 1)
    return ops.cast(ops.equal(ops.expand_dims(destinations, 1), slots), "float32")

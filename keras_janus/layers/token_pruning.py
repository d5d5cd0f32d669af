"""Dropping and merging tokens inside a graph.

Both steps give every token a destination and move all of them with one matrix product. That needs
no gather or sort, has a gradient, converts to TFLite builtins, and takes its counts as tensors.
`edge/reduction.py` is the NumPy twin.
"""

from typing import Any

import keras
from keras import ops

from keras_janus.layers.shapes import Tensor
from keras_janus.planning.schedule import Schedule, cap_counts

_OUT_OF_REACH = 1e6  # Far beyond any attention weight or token position.


@keras.saving.register_keras_serializable(package="keras_janus")
class TokenPruning(keras.layers.Layer):
    """Drops the least attended tokens, then merges the most similar ones.

    Args:
        merge: Tokens to merge, capped at half of the patch tokens.
        drop: Tokens to drop first, capped so that one patch token stays.
        num_special: Leading tokens (class, distillation) that stay as they are.

    Call arguments:
        tokens: `(batch, count, width)`. The count must be static.
        sizes: `(batch, count)`, the number of patches that each token stands for.
        keys: `(batch, count, any width)`, whose cosine is the similarity. Defaults to `tokens`.
        importance: `(batch, count)`, needed for dropping.

    Returns:
        The remaining `(tokens, sizes)`.
    """

    def __init__(self, merge: int = 0, drop: int = 0, num_special: int = 1, **kwargs: Any) -> None:
        # Sizes are counts, which half precision would round.
        super().__init__(**{**kwargs, "autocast": False})
        counts = Schedule([merge], [drop])
        self.merge, self.drop = counts.merge[0], counts.drop[0]
        self.num_special = num_special

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor,
        keys: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        merge, drop = self._counts(tokens.shape[1])
        if drop and importance is None:
            raise ValueError(f"Dropping tokens needs `importance`. Received: drop={self.drop}")
        dtype = tokens.dtype
        keys = tokens if keys is None else keys
        tokens, sizes, keys = (ops.cast(x, "float32") for x in (tokens, sizes, keys))
        if drop:
            importance = ops.cast(importance, "float32")
            tokens, sizes, keys = drop_tokens(
                tokens, sizes, keys, importance, drop, self.num_special
            )
        if merge:
            tokens, sizes = merge_tokens(tokens, sizes, keys, merge, self.num_special)
        return ops.cast(tokens, dtype), sizes

    def _counts(self, count: int | None) -> tuple[int, int]:
        if count is None:
            raise ValueError("`TokenPruning` needs a static token count. Received: None")
        return cap_counts(count, self.num_special, self.merge, self.drop)

    def compute_output_spec(self, tokens: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        batch, count, width = tokens.shape
        count -= sum(self._counts(count))
        return (
            keras.KerasTensor((batch, count, width), tokens.dtype),
            keras.KerasTensor((batch, count), "float32"),
        )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "merge": self.merge,
            "drop": self.drop,
            "num_special": self.num_special,
        }


def drop_tokens(
    tokens: Tensor, sizes: Tensor, keys: Tensor, importance: Tensor, count: Tensor, special: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Removes the `count` least important patch tokens, keeping the order of the rest."""
    kept = 1 - _highest(-importance - _shield(importance, special), count)
    moves = _moves(kept * ops.cumsum(kept, axis=1) - 1, ops.shape(tokens)[1] - count)
    sizes = ops.sum(moves * ops.expand_dims(sizes, 1), axis=2)
    return ops.matmul(moves, tokens), sizes, ops.matmul(moves, keys)


def merge_tokens(
    tokens: Tensor, sizes: Tensor, keys: Tensor, count: Tensor, special: int
) -> tuple[Tensor, Tensor]:
    """Merges the `count` best-matched tokens at even positions into partners at odd ones."""
    keys = ops.stop_gradient(keys)
    keys = keys * ops.rsqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-12)
    # Patches only. With one special token, the first patch sits at an odd position.
    even, odd = slice(special + special % 2, None, 2), slice(special + 1 - special % 2, None, 2)
    similarity = ops.matmul(keys[:, even], ops.transpose(keys[:, odd], (0, 2, 1)))
    best = ops.max(similarity, axis=2, keepdims=True)
    merged = _highest(best[:, :, 0], count)
    remaining = ops.shape(tokens)[1] - count
    first_odd = ops.cast(remaining - ops.shape(similarity)[2], "float32")
    odd_places = first_odd + _positions(sizes[:, odd])
    # The first of the best matches. `ops.argmax` does not convert to TFLite builtins.
    passed_over = _OUT_OF_REACH * ops.cast(similarity < best, "float32")
    partner = ops.min(ops.expand_dims(odd_places, 1) + passed_over, axis=2)
    survivor = special - 1 + ops.cumsum(1 - merged, axis=1)
    destinations = [
        _positions(sizes[:, :special]),
        merged * partner + (1 - merged) * survivor,
        odd_places,
    ]

    def regroup(x: Tensor) -> Tensor:
        return ops.concatenate([x[:, :special], x[:, even], x[:, odd]], axis=1)

    moves = _moves(ops.concatenate(destinations, axis=1), remaining)
    moves = moves * ops.expand_dims(regroup(sizes), 1)
    sizes = ops.sum(moves, axis=2)
    return ops.matmul(moves / ops.expand_dims(sizes, 2), regroup(tokens)), sizes


def _positions(x: Tensor) -> Tensor:
    return ops.zeros_like(x) + ops.cast(ops.arange(ops.shape(x)[1]), "float32")


def _shield(x: Tensor, special: int) -> Tensor:
    return _OUT_OF_REACH * ops.cast(_positions(x) < special, "float32")


def _highest(scores: Tensor, count: Tensor) -> Tensor:
    """1 for each row's `count` highest scores and 0 elsewhere. The earlier of two equals wins."""
    index = _positions(scores)
    mine, theirs = ops.expand_dims(scores, 2), ops.expand_dims(scores, 1)
    earlier = ops.expand_dims(index, 1) < ops.expand_dims(index, 2)
    ahead = ops.logical_or(theirs > mine, ops.logical_and(theirs >= mine, earlier))
    rank = ops.sum(ops.cast(ahead, "float32"), axis=2)
    return ops.cast(rank < ops.cast(count, "float32"), "float32")


def _moves(destinations: Tensor, count: Tensor) -> Tensor:
    """The `(batch, count, tokens)` matrix with a 1 where a token goes; -1 goes nowhere."""
    slots = ops.expand_dims(ops.cast(ops.arange(count), "float32"), 1)
    return ops.cast(ops.equal(ops.expand_dims(destinations, 1), slots), "float32")

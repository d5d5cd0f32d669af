"""Finishing any plan with the bundle's float32 Keras model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_janus.bundle.folder import Bundle
from keras_janus.core.activations import Activations
from keras_janus.core.schedule import METHODS, Schedule
from keras_janus.vit.model import parts_of
from keras_janus.vit.token_pruning import Tokens, drop_tokens, merge_tokens


class CloudEngine:
    """Runs one graph a stage. Batch size, token count and pruning counts are all inputs of those
    graphs, so each is traced once and serves every plan.
    """

    def __init__(self, bundle: Bundle) -> None:
        if keras.backend.backend() != "tensorflow":
            raise ValueError(
                "The cloud engine needs KERAS_BACKEND=tensorflow. "
                f"Received: {keras.backend.backend()}"
            )
        model = keras.saving.load_model(bundle.file("cloud"), compile=False)
        self.geometry = geometry = model.geometry
        self.name = "keras-gpu" if tf.config.list_logical_devices("GPU") else "keras"
        parts, special = parts_of(model), geometry.num_special
        tokens = tf.TensorSpec((None, None, model.hidden_dim))
        keys = tf.TensorSpec((None, None, model.hidden_dim // model.num_heads))
        sizes, count = tf.TensorSpec((None, None)), tf.TensorSpec((), tf.int32)
        state = Tokens(tokens, sizes, keys, sizes)
        attentions: list[Any] = list(parts.attentions)
        if not geometry.pools_patches:
            attentions[-1] = partial(attentions[-1], num_queries=special)

        self._embed = _trace(parts.embedding, tf.TensorSpec((None, *model.image_shape)))
        self._attend = [_trace(layer, tokens, sizes) for layer in attentions]
        self._mlp = [_trace(layer, tokens) for layer in parts.mlps]
        self._head = _trace(parts.head, tokens, sizes)
        self._drop = _trace(partial(drop_tokens, special=special), state, count)
        self._merge = {
            method: _trace(partial(merge_tokens, special=special, method=method), state, count)
            for method in METHODS
        }

    def finish(
        self,
        states: Sequence[Activations],
        schedule: Schedule,
        on_stage: Callable[[str, int], None] | None = None,
    ) -> np.ndarray:
        """The logits of frames that were cut at one point under one capped schedule."""
        geometry, start = self.geometry, states[0].point
        values = np.stack([state.values for state in states])
        if start == geometry.edge_only:
            return values

        def done(kind: str, count: int) -> None:
            if on_stage:
                tf.test.experimental.sync_devices()
                on_stage(kind, count)

        if start == 0:
            tokens, sizes = self._embed(tf.constant(values))
            done("embed", tokens.shape[1])
        else:
            tokens, sizes = tf.constant(values), tf.constant(np.stack([s.sizes for s in states]))
        for block in range(start, geometry.num_layers):
            count = tokens.shape[1]
            tokens, keys, importance = self._attend[block](tokens, sizes)
            merge, drop = schedule.merge[block], schedule.drop[block]
            special_only = block == geometry.num_layers - 1 and not geometry.pools_patches
            done("last_attend" if special_only else "attend", count)
            if special_only:
                sizes = sizes[:, : geometry.num_special]
            elif merge or drop:
                state = Tokens(tokens, sizes, keys, importance)
                if drop:
                    state = self._drop(state, tf.constant(drop))
                tokens, sizes = state[:2]
                if merge:
                    tokens, sizes = self._merge[schedule.method](state, tf.constant(merge))
                done("prune", count)
            tokens = self._mlp[block](tokens)
            done("last_mlp" if special_only else "mlp", tokens.shape[1])
        logits = self._head(tokens, sizes).numpy()
        done("head", tokens.shape[1])
        return logits


def _trace(function: Callable[..., Any], *specs: Any) -> Any:
    # A concrete function cannot retrace: an input that it does not fit is an error.
    return tf.function(lambda *args: function(*args), autograph=False).get_concrete_function(*specs)

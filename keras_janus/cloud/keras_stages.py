"""The bundle's float32 Keras model as stages, on the CPU or a GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.geometry import Activations
from keras_janus.core.schedule import METHODS
from keras_janus.models.token_pruning import Tokens, drop_tokens, merge_tokens
from keras_janus.models.vit import ViT, parts_of
from keras_janus.runtime.engine import Engine


def keras_engine(bundle: BundleFolder) -> Engine:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"The Keras engine needs KERAS_BACKEND=tensorflow. Received: {keras.backend.backend()}"
        )
    for gpu in tf.config.list_physical_devices("GPU"):
        with suppress(RuntimeError, ValueError):  # The program has set its GPUs up itself.
            tf.config.experimental.set_memory_growth(gpu, True)
    model = keras.saving.load_model(bundle.file("cloud"), compile=False)
    name = "keras-gpu" if tf.config.list_logical_devices("GPU") else "keras"
    return Engine(name, {None: (KerasStages(model), model.geometry)})


class KerasStages:
    """One graph a stage. Batch size, token count and pruning counts are all inputs of those
    graphs, so each is traced once and serves every plan. Rotary positions ride as two more
    channels of the tokens, so that pruning moves both alike.
    """

    shared = True

    def __init__(self, model: ViT) -> None:
        parts, special = parts_of(model), model.geometry.num_special
        self._width = width = model.hidden_dim
        self._rotary = rotary = model.geometry.rotary
        tokens = tf.TensorSpec((None, None, width + 2 * rotary))
        keys = tf.TensorSpec((None, None, parts.attentions[0].head_dim))
        sizes, count = tf.TensorSpec((None, None)), tf.TensorSpec((), tf.int32)
        state = Tokens(tokens, sizes, keys, sizes)
        attentions: list[Any] = list(parts.attentions)
        if not model.geometry.pools_patches:
            attentions[-1] = partial(attentions[-1], num_queries=special)

        def joined(values: Any, places: Any) -> Any:
            return tf.concat([values, places], axis=2) if rotary else values

        def bare(values: Any) -> Any:
            return values[:, :, :width] if rotary else values

        def embed(images: Any) -> Any:
            values, sizes, *places = parts.embedding(images)
            return joined(values, places and places[0]), sizes

        def attend(layer: Any, given: Any, sizes: Any) -> Any:
            placed = {"positions": given[:, :, width:]} if rotary else {}
            values, *evidence = layer(bare(given), sizes, **placed)
            return joined(values, rotary and given[:, : tf.shape(values)[1], width:]), *evidence

        def mlp(layer: Any, given: Any) -> Any:
            return joined(layer(bare(given)), rotary and given[:, :, width:])

        def head(given: Any, sizes: Any) -> Any:
            features = parts.head.features(bare(given), sizes)
            return (parts.head.classifier(features), features) if model.num_classes else (features,)

        self._embed = _trace(embed, tf.TensorSpec((None, *model.image_shape)))
        self._attend = [_trace(partial(attend, layer), tokens, sizes) for layer in attentions]
        self._mlp = [_trace(partial(mlp, layer), tokens) for layer in parts.mlps]
        self._head = _trace(head, tokens, sizes)
        self._drop = _trace(partial(drop_tokens, special=special), state, count)
        self._merge = {
            method: _trace(partial(merge_tokens, special=special, method=method), state, count)
            for method in METHODS
        }

    def load(self, frames: Sequence[Activations]) -> Tokens:
        values, sizes = np.stack([x.values for x in frames]), np.stack([x.sizes for x in frames])
        if places := [x.positions for x in frames if x.positions is not None]:
            values = np.concatenate([values, np.stack(places)], axis=2)
        return Tokens(tf.constant(values), tf.constant(sizes), None, None)

    def embed(self, state: Tokens, network: str | None) -> Tokens:
        values, sizes = self._embed(state.values)
        return Tokens(values, sizes, None, None)

    def attend(self, state: Tokens, block: int) -> Tokens:
        values, keys, importance = self._attend[block - 1](state.values, state.sizes)
        fewer = values.shape[1] < state.sizes.shape[1]
        sizes = state.sizes[:, : values.shape[1]] if fewer else state.sizes
        return Tokens(values, sizes, keys, importance)

    def prune(self, state: Tokens, merge: int, drop: int, method: str) -> Tokens:
        if drop:
            state = self._drop(state, tf.constant(drop))
        values, sizes = self._merge[method](state, tf.constant(merge)) if merge else state[:2]
        return Tokens(values, sizes, None, None)

    def mlp(self, state: Tokens, block: int) -> Tokens:
        return state._replace(values=self._mlp[block - 1](state.values))

    def head(self, state: Tokens) -> tuple[Any, ...]:
        return self._head(state.values, state.sizes)

    def unload(self, state: tuple[Any, ...], point: int) -> list[Activations]:
        if not isinstance(state, Tokens):  # The head's logits, and a classifier's features.
            logits, *features = (x.numpy() for x in state)
            pairs = zip_longest(logits, features[0] if features else [])
            return [Activations(point, x, features=read) for x, read in pairs]
        width, rows = self._width, zip(state.values.numpy(), state.sizes.numpy(), strict=True)
        return [
            Activations(point, x[:, :width], sizes, x[:, width:] if self._rotary else None)
            for x, sizes in rows
        ]

    def wait(self) -> None:
        tf.test.experimental.sync_devices()


def _trace(function: Callable[..., Any], *specs: Any) -> Any:
    # A concrete function cannot retrace: an input that it does not fit is an error.
    return tf.function(lambda *args: function(*args), autograph=False).get_concrete_function(*specs)

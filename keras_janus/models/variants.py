"""Models made from a ViT: pruned, split, resized, or with other arguments or another head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_janus.core.config import FIELDS, count_classes
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.grids import resize_positions
from keras_janus.core.plan import Cut
from keras_janus.core.schedule import Schedule
from keras_janus.models.layers import PatchEmbedding
from keras_janus.models.parts import State, ViTHalf, make_parts, named_weights, parts_of
from keras_janus.models.presets import reset_classifier
from keras_janus.models.vit import ViT, rebuilt

# What each edge half was cut from. As an attribute, Keras would save the whole model with it.
ORIGINS: WeakKeyDictionary[keras.Model, tuple[ViT, Cut]] = WeakKeyDictionary()
# Bilinear shrinking blurs. Taking this share of each neighbour off a pixel undoes that, and lowers
# ViT-B's divergence at 160 pixels by a tenth, as a Lanczos filter would at several times the work.
_SHARPENING = 0.14
_INPUT_FIELDS = {"image_shape", "resize_to"}


def prune(
    model: keras.Model,
    alpha: float | None = None,
    *,
    schedule: Schedule | None = None,
    cost: float | None = None,
) -> ViT:
    """Returns a ViT that removes tokens as it goes, and shares `model`'s weights.

    Args:
        model: The ViT. It keeps its own schedule; training either model trains both. Any other
            Keras model is first copied by `ViT.from_keras`.
        alpha: The Janus paper's pruning level, from 0 (none) to a limit set by the model's size.
        schedule: Explicit counts.
        cost: The most work to do, as a share of the unpruned model's. For the same work it loses
            less accuracy than `alpha`. Give one of the three, or none for the model's own schedule.

    >>> prune(ViT((32, 32, 3), 4, 2, 2, 8), alpha=1).schedule.merge
    (2, 1)
    """
    model = as_vit(model)
    return rebuilt(model, parts_of(model), schedule=_resolve(model, alpha, schedule, cost))


def split(
    model: keras.Model,
    point: int,
    alpha: float | None = None,
    *,
    schedule: Schedule | None = None,
    cost: float | None = None,
) -> tuple[ViTHalf, ViTHalf]:
    """Cuts a ViT into `(edge, cloud)`, so that `cloud(edge(images))` gives the logits.

    `edge.preprocess` makes `images` of files, and `cloud.labels` names the logits. Both are saved
    with the halves.

    Args:
        model: The ViT. The halves share its weights and leave it unchanged. Any other Keras
            model is first copied by `ViT.from_keras`.
        point: The last block on the edge. The edge then gives `{"tokens", "sizes"}`, and with
            rotary positions also `"positions"`. At 0 it gives `{"images"}`, and at
            `num_layers + 1` it gives `{"logits"}`.
        alpha: As for `prune`.
        schedule: As for `prune`.
        cost: As for `prune`.

    >>> edge, cloud = split(ViT((32, 32, 3), 4, 2, 2, 8), 1, alpha=1)
    >>> edge.output["tokens"].shape
    (None, 63, 8)
    """
    model = as_vit(model)
    point = model.geometry.check_point(point)
    schedule = _resolve(model, alpha, schedule, cost)
    parts = parts_of(model)

    images = keras.Input(model.image_shape, dtype="float32", name="images")
    cut = parts.connect({"images": images}, schedule, 0, point)
    received = {name: keras.Input(x.shape[1:], dtype=x.dtype, name=name) for name, x in cut.items()}
    finished = parts.connect(received, schedule, point, model.geometry.edge_only)
    edge = ViTHalf(images, _as_outputs(cut) if point == 0 else cut, name="edge")
    ORIGINS[edge] = model, Cut(point, schedule)
    logits = (_as_outputs(finished) if finished is received else finished)["logits"]
    cloud = ViTHalf(received, logits, name="cloud")
    whole = model._preprocessing, model.labels, model.output_kind, model.image_shape
    return edge.described(*whole), cloud.described(*whole)


def as_vit(model: keras.Model) -> ViT:
    """Returns `model` if it is a `ViT`, and a converted copy if it is another Keras model."""
    return model if isinstance(model, ViT) else ViT.from_keras(model)


def _resolve(
    model: ViT, alpha: float | None, schedule: Schedule | None, cost: float | None
) -> Schedule:
    prunes = alpha or cost not in (None, 1) or getattr(schedule, "prunes", False)
    if prunes and model.pooling == "flatten":
        raise ValueError(
            "A head that flattens the tokens reads each by its place, so none can be pruned: train "
            "the model with a mean or a class token instead. Received: pooling='flatten'"
        )
    return resolve_schedule(model.geometry, alpha, schedule, model.schedule, cost)


def _as_outputs(inputs: State) -> State:
    # A half with nothing to compute still needs a layer between its input and its output.
    return {
        name: keras.layers.Identity(dtype=x.dtype, name="unchanged")(x)
        for name, x in inputs.items()
    }


def altered(model: ViT, *, share: bool = False, **changes: Any) -> ViT:
    """A ViT with `model`'s blocks, and with the `changes` to its input or to its head.

    Weights that keep their name and shape are copied, and the others are random. With `share`,
    layers that the changes leave alone are `model`'s own.
    """
    if changes.keys() & {"labels", "num_classes"}:
        changes = {"labels": None, "output_kind": None} | changes
        changes["num_classes"] = count_classes(changes["labels"], changes.get("num_classes"))
    config = replace(model.config, **{name: changes[name] for name in FIELDS if name in changes})
    changed = {name for name in FIELDS if getattr(config, name) != getattr(model.config, name)}
    old = parts_of(model)
    parts = make_parts(config, old.embedding.dtype_policy.name)
    if share:
        embedding = parts.embedding if changed & _INPUT_FIELDS else old.embedding
        head = parts.head if changed - _INPUT_FIELDS else old.head
        parts = replace(old, embedding=embedding, head=head)
    copy, sources = rebuilt(model, parts, **changes), named_weights(old)
    copy._class_features = None  # They were another model's.
    for name, weight in named_weights(parts).items():
        source = sources.get(name, weight)
        if source is not weight and source.shape == weight.shape:
            weight.assign(keras.ops.cast(source, weight.dtype))
    return copy


def resized(
    model: ViT,
    size: int | Sequence[int],
    *,
    share: bool = False,
    sharpen: bool = False,
    **changes: Any,
) -> ViT:
    """`model` for inputs of another `size`: a side, or `(height, width)`.

    The position embedding is interpolated, and the preprocessing and the schedule are scaled. With
    `sharpen`, the patches' kernel makes up for the blur of a bilinear shrink.
    """
    height, width = np.broadcast_to(size, 2).tolist()
    old = model.config
    shape = (*old.image_shape[:-3], height, width, old.image_shape[-1])
    new = replace(old, image_shape=shape, resize_to=None)
    if old.pooling == "flatten" and new.grid != old.grid:
        raise ValueError(
            f"A head that flattens the tokens needs its {old.grid} patches. Received: size={size!r}"
        )
    ratio, own = np.prod(new.grid) / np.prod(old.grid), model.schedule
    totals = (np.cumsum([own.merge, own.drop], axis=1) * ratio).round().astype(int)
    merge, drop = np.diff(totals, prepend=0)
    scaled = {
        "image_shape": shape,
        "resize_to": None,
        "preprocessing": model.preprocessing.for_size((height, width)).get_config(),
        "schedule": Schedule(merge, drop, own.method),
    }
    copy = altered(model, share=share, **scaled | changes)
    if old.rotary_base is None and new.grid != old.grid:
        table = keras.ops.convert_to_numpy(parts_of(model).embedding.positions)
        parts_of(copy).embedding.positions.assign(
            resize_positions(table, old.num_learned_tokens, old.grid, new.grid)
        )
    if sharpen and ratio < 1 and model.preprocessing.interpolation == "bilinear":
        _sharpen(parts_of(copy).embedding)
    return copy


def _sharpen(layer: PatchEmbedding) -> None:
    if layer.stem:
        return
    side, kernel = layer.patch_size, keras.ops.convert_to_numpy(layer.projection.kernel)
    neighbours = np.eye(side, k=1) + np.eye(side, k=-1)
    line = np.eye(side) + _SHARPENING * (np.diag(neighbours.sum(axis=1)) - neighbours)
    patches = kernel.astype(np.float32).reshape(layer.tubelet_size, side, side, -1)
    sharper = np.einsum("ay,bx,tyxd->tabd", line, line, patches, optimize=True)
    layer.projection.kernel.assign(sharper.reshape(kernel.shape))


def with_new_head(model: ViT, labels: Sequence[str], *, share: bool = False) -> ViT:
    """`model`'s backbone under an untrained classifier for `labels`."""
    copy = altered(features_of(model), share=share, labels=labels, normalize_features=False)
    reset_classifier(copy)
    return copy


def features_of(model: ViT) -> ViT:
    """A model that gives what `model`'s classifier reads.

    It shares the embedding and the blocks. The head's other weights, such as its norm, are copies.
    """
    return altered(model, share=True, num_classes=None)

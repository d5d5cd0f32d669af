"""Pruned and split views of a ViT. They share its layers, and so its weights."""

from weakref import WeakKeyDictionary

import keras

from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.plan import Cut
from keras_janus.core.schedule import Schedule
from keras_janus.models.parts import State, ViTHalf, parts_of
from keras_janus.models.vit import ViT, arguments_of

# What each edge half was cut from. As an attribute, Keras would save the whole model with it.
ORIGINS: WeakKeyDictionary[keras.Model, tuple[ViT, Cut]] = WeakKeyDictionary()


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
    arguments = arguments_of(model)
    arguments["schedule"] = _resolve(model, alpha, schedule, cost)
    return ViT(**arguments, _parts=parts_of(model))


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

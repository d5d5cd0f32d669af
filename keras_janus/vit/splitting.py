"""Pruned and split views of a ViT. They share its layers, and so its weights."""

import keras

from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.schedule import Schedule
from keras_janus.vit.graph import State
from keras_janus.vit.model import ViT, architecture_of, parts_of


def prune(
    model: keras.Model,
    alpha: float | None = None,
    *,
    schedule: Schedule | None = None,
    cost: float | None = None,
) -> ViT:
    """Returns a ViT that removes tokens as it goes, and shares `model`'s weights.

    Args:
        model: The ViT. It keeps its own schedule; training either model trains both. A KerasHub
            or KerasCV model is first copied by `ViT.from_keras`.
        alpha: The Janus paper's pruning level, from 0 (none) to a limit set by the model's size.
        schedule: Explicit counts.
        cost: The most work to do, as a share of the unpruned model's. For the same work it loses
            less accuracy than `alpha`. Give one of the three, or none for the model's own schedule.
    """
    model = as_vit(model)
    return ViT(
        **architecture_of(model),
        labels=model.labels,
        preprocessing=model.preprocessing.get_config(),
        schedule=resolve_schedule(model.geometry, alpha, schedule, model.schedule, cost),
        name=model.name,
        _parts=parts_of(model),
    )


def split(
    model: keras.Model,
    point: int,
    alpha: float | None = None,
    *,
    schedule: Schedule | None = None,
    cost: float | None = None,
) -> tuple[keras.Model, keras.Model]:
    """Cuts a ViT into `(edge, cloud)`, so that `cloud(edge(images))` gives the logits.

    Args:
        model: The ViT. The halves share its weights and leave it unchanged. A KerasHub or KerasCV
            model is first copied by `ViT.from_keras`.
        point: The last block on the edge. The edge then gives `{"tokens", "sizes"}`. At 0 it
            gives `{"images"}`, and at `num_layers + 1` it gives `{"logits"}`.
        alpha: As for `prune`.
        schedule: As for `prune`.
        cost: As for `prune`.
    """
    model = as_vit(model)
    point = model.geometry.check_point(point)
    schedule = resolve_schedule(model.geometry, alpha, schedule, model.schedule, cost)
    parts = parts_of(model)

    images = keras.Input(model.image_shape, dtype="float32", name="images")
    cut = parts.connect({"images": images}, schedule, 0, point)
    received = {name: keras.Input(x.shape[1:], dtype=x.dtype, name=name) for name, x in cut.items()}
    finished = parts.connect(received, schedule, point, model.geometry.edge_only)
    return (
        keras.Model(images, _as_outputs(cut) if point == 0 else cut, name="edge"),
        keras.Model(
            received,
            (_as_outputs(finished) if finished is received else finished)["logits"],
            name="cloud",
        ),
    )


def as_vit(model: keras.Model) -> ViT:
    """Returns `model` if it is a `ViT`, and a converted copy if it is KerasHub's or KerasCV's."""
    return model if isinstance(model, ViT) else ViT.from_keras(model)


def _as_outputs(inputs: State) -> State:
    # A half with nothing to compute still needs a layer between its input and its output.
    return {
        name: keras.layers.Identity(dtype=x.dtype, name="unchanged")(x)
        for name, x in inputs.items()
    }

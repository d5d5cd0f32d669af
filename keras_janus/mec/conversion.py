"""Copying a model with its `Conv2D` layers replaced by `MECConv2D`."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_janus.mec.layer import MECConv2D


def convert_to_mec(
    model: keras.Model,
    *,
    algorithm: str = "auto",
    threshold: int = 100,
    max_workspace_bytes: int | None = None,
) -> keras.Model:
    """Returns a copy of `model`, weights included, with a `MECConv2D` for every `Conv2D`.

    Layers inside nested models, wrappers and custom layers are converted too; subclasses of
    `Conv2D` are not. Layers are copied through their configs. A compiled model's copy is compiled
    alike, with a fresh optimizer.

    Args:
        model: A built Keras model. It is left as it is.
        algorithm: As for `MECConv2D`.
        threshold: As for `MECConv2D`.
        max_workspace_bytes: As for `MECConv2D`; the limit of each layer.

    Example:

    >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
    >>> [type(layer).__name__ for layer in convert_to_mec(model).layers]
    ['MECConv2D']
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")
    if not model.built:
        raise ValueError(
            "`model` must be built, so that its layers and weights exist: call it once first. "
            f"Received: model={model!r}"
        )
    # Checks the options even for a model with no convolution.
    template = MECConv2D(
        1, 1, algorithm=algorithm, threshold=threshold, max_workspace_bytes=max_workspace_bytes
    )
    options = {
        name: getattr(template, name) for name in ("algorithm", "threshold", "max_workspace_bytes")
    }

    originals = _layers(model)
    with keras.saving.custom_object_scope(_custom_objects(originals)):
        copy = _copy(model, options, {})
    copies = _layers(copy)
    same_weights = [w.shape for w in copy.weights] == [w.shape for w in model.weights]
    if not same_weights or len(copies) != len(originals):
        raise ValueError(
            "The model's configs must rebuild the same layers and weights. "
            f"Received: model={model!r} with {len(originals)} layers and {len(model.weights)} "
            f"weights, rebuilt with {len(copies)} and {len(copy.weights)}"
        )

    for original, layer in zip(originals, copies, strict=True):
        layer.trainable = original.trainable
        if type(layer) is keras.layers.Conv2D:
            # A custom layer made this one in its own code, and Keras has no public way to take a
            # sublayer out. The copy is ours, and MECConv2D adds no state but its options.
            layer.__class__ = MECConv2D
            vars(layer).update(options)
    for source, target in zip(model.weights, copy.weights, strict=True):
        target.assign(source)
        target.trainable = source.trainable
    return copy


def _copy(layer: Any, options: dict[str, Any], done: dict[int, Any]) -> Any:
    """Copies a model, layer or operation; `done` keeps those that are shared, shared."""
    if id(layer) in done:
        return done[id(layer)]
    if type(layer) is keras.layers.Conv2D:
        copy = MECConv2D.from_config({**layer.get_config(), **options})
    elif isinstance(layer, keras.layers.Lambda):
        copy = layer  # It has no state, and its config would lose the function's globals.
    elif _is_plain_graph(layer):
        copy = keras.models.clone_model(layer, clone_function=lambda x: _copy(x, options, done))
    else:
        copy = type(layer).from_config(layer.get_config())
        if isinstance(layer, keras.Model):
            _build_and_compile_alike(copy, layer)
    done[id(layer)] = copy
    return copy


def _is_plain_graph(layer: Any) -> bool:
    """Whether this is a Sequential or functional model that is no more than its graph."""
    is_graph = isinstance(layer, keras.Sequential | keras.Function)
    return is_graph and type(layer).__module__.startswith("keras.")


def _build_and_compile_alike(copy: keras.Model, model: keras.Model) -> None:
    if not copy.built and (build_config := model.get_build_config()):
        copy.build_from_config(build_config)
    if model.compiled:
        copy.compile_from_config(model.get_compile_config())


def _custom_objects(layers: list[keras.Layer]) -> dict[str, Any]:
    """The model's own classes and activations, which a config may name though not registered."""
    activations: list[Any] = [getattr(layer, "activation", None) for layer in layers]
    return {
        item.__name__: item
        for item in [*map(type, layers), *activations]
        if hasattr(item, "__name__") and not item.__module__.startswith("keras.")
    }


def _layers(model: keras.Model) -> list[keras.Layer]:
    """The model and every layer in it, once each, parents first. Inputs are left out."""
    found: dict[int, keras.Layer] = {}

    def visit(layer: keras.Layer) -> None:
        if id(layer) not in found and not isinstance(layer, keras.layers.InputLayer):
            found[id(layer)] = layer
            for child in layer.layers if _is_plain_graph(layer) else _held_layers(vars(layer)):
                visit(child)

    visit(model)
    return list(found.values())


def _held_layers(value: object) -> Iterator[keras.Layer]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held_layers(item)

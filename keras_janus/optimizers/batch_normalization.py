"""The warning that a model's batch statistics keep accumulation from equalling the large batch."""

import gc
import warnings
from collections.abc import Sequence

import keras


def warn_if_trained(weights: Sequence[keras.Variable]) -> bool:
    """Warn if any of the weights is a trainable `BatchNormalization`'s, and tell whether one is."""
    if not any(weight.name in ("gamma", "beta", "moving_mean") for weight in weights):
        return False
    given = set(map(id, weights))
    names = sorted(
        layer.name
        for layer in _instances(keras.layers.BatchNormalization)
        if layer.built and layer.trainable and given.intersection(map(id, layer.weights))
    )
    if names:
        warnings.warn(
            f"The model trains {len(names)} BatchNormalization layer(s), such as {names[0]!r}. "
            "They normalize each micro-batch by itself, so accumulation will not equal the large "
            "batch. Freeze them, or use GroupNormalization or LayerNormalization.",
            stacklevel=2,
        )
    return bool(names)


def _instances(cls: type) -> list[keras.Layer]:
    """Return the live instances of a layer class.

    An optimizer sees only variables, and a variable does not know its layer. Names cannot stand
    in: `LayerNormalization` has a `gamma` too, and a layer may be called anything.
    """
    classes = [cls]
    for each in classes:
        classes.extend(each.__subclasses__())
    holders = gc.get_referrers(*classes)
    # A constructor that raised leaves an instance with no attributes.
    return [holder for holder in holders if type(holder) in classes and hasattr(holder, "built")]

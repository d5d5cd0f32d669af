"""Making a `Classifier` of a user's Keras model, and checking that the two agree."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_janus.cnn.classifier import Classifier
from keras_janus.cnn.copying import copy_as_logits
from keras_janus.cnn.recipes import CHOICES, Recipe, recipe_fields
from keras_janus.cnn.work import kernel_size
from keras_janus.core.task import default_kind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.vit.ecosystem.conversion import output_kind_of
from keras_janus.vit.ecosystem.reading import to_numpy
from keras_janus.vit.ecosystem.tracing import sublayers, trace

# By how its name starts, the recipe of a model of `keras.applications` that does not rescale.
_APPLICATIONS = {
    "tf": (
        "mobilenet",
        "inception",
        "xception",
        "nasnet",
        "resnet50v2",
        "resnet101v2",
        "resnet152v2",
    ),
    "torch": ("densenet",),
    "caffe": ("resnet", "vgg"),
}
# The one model of `keras.applications` that leaves its size open even with its own head.
_MOBILENET_V3, _MOBILENET_V3_SIZE = "mobilenetv3", (224, 224)
# Pixels that differ by less than this between black and white have been scaled down.
_SCALED_RANGE = 25.5
_TOLERANCE, _MIXED_TOLERANCE = 3e-3, 0.1


def wrap(model: keras.Model, labels: list[str] | None, recipe: Recipe | None) -> Classifier:
    """A `Classifier` with a copy of `model`, which stays as it is."""
    *own_size, channels = _input_shape(model)
    given, bgr = recipe_fields(recipe, channels or 3)
    size = _size(model, tuple(own_size), given)
    shape = (*size, channels or len(given.get("mean", "rgb")))
    try:
        copy, activation = copy_as_logits(model, shape, bgr)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"Each layer of {model.name!r} must be one that Keras can rebuild from its "
            f"`get_config`. Received: {str(error).strip()[:300]}"
        ) from error
    rescales = _rescales(copy)
    if rescales and not given.keys() & {"scale", "mean", "std"}:
        given = recipe_fields("raw", shape[-1])[0] | given
    elif not {"mean", "std"} <= given.keys():
        raise _no_recipe(model, recipe)
    given["size"] = size
    preprocessing = Preprocessing(**given)
    if rescales and 255 * preprocessing.scale / min(preprocessing.std) < _SCALED_RANGE:
        warnings.warn(
            f"{model.name!r} scales its pixels down itself, and `preprocessing` does so again. "
            "Unless it was trained that way, give 'raw'.",
            stacklevel=3,
        )
    kind = output_kind_of(model, activation) or default_kind(copy.output_shape[-1])
    classifier = Classifier(copy, preprocessing, labels, kind, model.name)
    _check(classifier, model, activation, bgr)
    return classifier


def _input_shape(model: keras.Model) -> tuple[int | None, ...]:
    if not model.built:
        raise ValueError(f"The model must be built or trained. Received: {model.name!r}, unbuilt")
    shapes = [x.shape for x in getattr(model, "inputs", None) or ()]
    # A subclass has no inputs, but remembers the shape that it was first called on.
    shapes = shapes or [(model.get_build_config() or {}).get("input_shape") or (None,) * 4]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][-1] not in (1, 3, None):
        raise ValueError(
            "A classifier must take one batch of images, with 1 or 3 channels on the last axis. "
            f"Received: inputs of {shapes} in {model.name!r}"
        )
    return tuple(shapes[0][1:])


def _size(
    model: keras.Model, own: tuple[int | None, ...], given: dict[str, Any]
) -> tuple[int, ...]:
    resizings = [x for x in sublayers(model) if isinstance(x, keras.layers.Resizing)]
    if "size" in given:
        size = tuple(np.broadcast_to(given["size"], 2).tolist())
    elif None in own and len(resizings) == 1:
        size = resizings[0].height, resizings[0].width
    elif None in own and model.name.lower().startswith(_MOBILENET_V3):
        size = _MOBILENET_V3_SIZE
    else:
        size = own
    if None in size:
        raise ValueError(
            f"{model.name!r} takes any size, so `preprocessing` must give the one that it was "
            f"trained at, as in 'raw:224' or {{'size': (224, 224)}}. Received: size={own}"
        )
    if any(fixed not in (None, side) for fixed, side in zip(own, size, strict=True)):
        raise ValueError(f"{model.name!r} takes images of {own}. Received: size={size}")
    return size


def _rescales(model: keras.Model) -> bool:
    """Whether the first layer that multiplies sees 0 to 255 as a far smaller range."""
    ends = np.zeros((2, *model.input_shape[1:]), np.float32)
    ends[1] = 255
    calls = (call for call in trace(model, ends) if call.layer.name != "to_bgr")
    seen = next((call.input for call in calls if kernel_size(call.layer)), ends)
    return bool(np.abs(seen[1] - seen[0]).max() < _SCALED_RANGE)


def _no_recipe(model: keras.Model, recipe: Recipe | None) -> ValueError:
    hints = (
        f" The {part.name} of `keras.applications` takes {name!r}."
        for part in (model, *sublayers(model))
        for name, starts in _APPLICATIONS.items()
        if isinstance(part, keras.Model) and part.name.lower().startswith(starts)
    )
    return ValueError(
        f"{model.name!r} does not say how its pixels are scaled, so give `preprocessing` as in "
        f"its training: {CHOICES}, or a dict with `mean` and `std`.{next(hints, '')} "
        f"Received: preprocessing={recipe!r}"
    )


def _check(classifier: Classifier, model: keras.Model, activation: str, bgr: bool) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (2, *classifier.image_shape), np.uint8)
    probe = classifier.preprocessing.normalize(pixels)
    got = to_numpy(keras.activations.get(activation)(classifier.model(probe, training=False)))
    outputs = model(probe[..., ::-1] if bgr else probe, training=False)
    expected = to_numpy(keras.tree.flatten(outputs)[0]).reshape(got.shape)
    error = np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-12)
    mixed = any(layer.compute_dtype != "float32" for layer in sublayers(model))
    if not error <= (tolerance := _MIXED_TOLERANCE if mixed else _TOLERANCE):
        raise ValueError(
            f"A copy of {model.name!r} from its layers' configs must agree with it within "
            f"{tolerance}. Received: relative_error={error:.3g}"
        )

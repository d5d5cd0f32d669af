"""Any network that can go into a bundle, from wherever it is kept."""

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.task import default_kind, plain_name
from keras_janus.datasets.prompts import read_labels
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.classifier import H5_SUFFIXES, Classifier, kernel_size, load_keras_file
from keras_janus.models.conversion import output_kind_of
from keras_janus.models.copying import as_input, check_copy, input_shapes
from keras_janus.models.logits import copy_as_logits
from keras_janus.models.mobilenet import is_mobilenet, read_mobilenet
from keras_janus.models.parts import parts_of
from keras_janus.models.tracing import sublayers, to_numpy, trace
from keras_janus.models.variants import altered
from keras_janus.models.vit import ViT

Source: TypeAlias = str | os.PathLike[str] | keras.Model | Classifier
Recipe = Preprocessing | dict[str, Any] | str

# "tf", "torch" and "caffe" are the modes of `preprocess_input` in `keras.applications`.
RECIPES: dict[str, dict[str, Any]] = {
    "raw": {"scale": 1.0, "mean": (0.0,) * 3, "std": (1.0,) * 3},
    "unit": {"scale": 1 / 255, "mean": (0.0,) * 3, "std": (1.0,) * 3},
    "tf": {"scale": 1 / 255, "mean": (0.5,) * 3, "std": (0.5,) * 3},
    "torch": {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "caffe": {"scale": 1.0, "mean": (123.68, 116.779, 103.939), "std": (1.0,) * 3},
}
CHOICES = (
    "'raw' (0 to 255), 'unit' (0 to 1), 'tf' (-1 to 1), 'torch' (ImageNet's mean and deviation) "
    "or 'caffe' (BGR, less ImageNet's mean)"
)
_NAMED = re.compile(rf"({'|'.join(RECIPES)})(?::([1-9]\d*)(?:x([1-9]\d*))?)?")
# By how its name starts, the recipe of a model of `keras.applications` that does not rescale.
_APPLICATIONS = {
    "tf": r"mobilenet|inception|xception|nasnet|resnet\d+v2",
    "torch": "densenet",
    "caffe": "resnet|vgg",
}
# The one model of `keras.applications` that leaves its size open even with its own head.
_MOBILENET_V3, _MOBILENET_V3_SIZE = "mobilenetv3", (224, 224)
# Pixels that differ by less than this between black and white have been scaled down.
_SCALED_RANGE = 25.5
# Files that hold a model in a form from which Keras cannot get its layers back.
_FROZEN = {".tflite": "a TFLite file", ".onnx": "an ONNX file", ".pb": "a TensorFlow graph"}


def load_network(
    source: Source,
    *,
    labels: Sequence[str] | str | os.PathLike[str] | None = None,
    preprocessing: Recipe | None = None,
    manifest: Manifest | None = None,
) -> ViT | Classifier:
    """A `ViT` if `source` can be read as one, and otherwise a `Classifier`.

    Args:
        source: A hub id, a checkpoint folder, a `.keras` or `.h5` file, or a Keras model. It is
            not changed.
        labels: Names for its outputs, or a text file with one a line.
        preprocessing: A `Preprocessing`, a dict of the fields to set, or a name in `RECIPES`. A
            Keras model needs it unless it preprocesses its pixels itself.
        manifest: That of the bundle whose classes it is to have. It settles whether a number at
            the start of a label belongs to it, and whether one sigmoid stands for two classes.
    """
    classes = (manifest and manifest.labels) or ()
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(Path(labels), classes)
    names = None if labels is None else [str(label) for label in labels]
    network = _read(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(network, ViT | Classifier):
        network = _with_preprocessing(network, preprocessing)
    elif isinstance(network, keras.Model):
        network = _as_vit(network, preprocessing) or _wrap(network, preprocessing)
    else:
        raise ValueError(
            "A network must be a hub id, a checkpoint folder, a .keras file or a Keras model. "
            f"Received: {type(network).__name__}"
        )
    outputs = network.num_outputs if isinstance(network, Classifier) else network.num_classes
    if network.output_kind == "sigmoid" and outputs == 1:
        pair = manifest and (manifest.num_outputs, manifest.output_kind) == (2, "softmax")
        if pair or len(names or ()) == 2:
            names = _both_classes(names or network.labels, classes)
            network = _with_two_logits(network)
    if names is None:
        return network
    if isinstance(network, Classifier):
        return replace(network, labels=names)
    return ViT.from_keras(network, labels=names)


def load_file(source: str | os.PathLike[str]) -> keras.Model | Classifier | None:
    """The model in a file, or None if `source` is to be read as a checkpoint or a hub id."""
    path = Path(source).expanduser()
    if path.suffix.lower() in (".keras", *H5_SUFFIXES):
        return load_keras_file(path)
    kind = (
        "a SavedModel" if (path / "saved_model.pb").exists() else _FROZEN.get(path.suffix.lower())
    )
    if kind and path.exists():
        raise ValueError(
            "A model's file must hold its Keras layers: write the model that this one was made "
            f"from with `model.save('model.keras')`. Received: {path}, {kind}"
        )
    return None


def _read(source: str | os.PathLike[str]) -> keras.Model | Classifier:
    if (model := load_file(source)) is not None:
        return model
    checkpoint = Checkpoint(source)
    if not is_mobilenet(checkpoint):
        return ViT.from_preset(source)
    with checkpoint.parsing():
        return read_mobilenet(checkpoint)


def _as_vit(model: keras.Model, recipe: Recipe | None) -> ViT | None:
    """None for a model that must run whole, or whose recipe `_wrap` has to ask for."""
    with contextlib.suppress(ValueError):
        vit = _with_preprocessing(ViT.from_keras(model), recipe)
        if isinstance(vit, ViT) and hasattr(vit, "preprocessing"):
            return vit
    return None


def _with_preprocessing(network: ViT | Classifier, recipe: Recipe | None) -> ViT | Classifier:
    if recipe is None:
        return network
    given, bgr = recipe_fields(recipe, 1 if network.image_shape[-1] == 1 else 3)
    size = network.image_shape[-3:-1]
    if bgr or given.get("size", size) != size:
        raise ValueError(
            f"{network.name} takes RGB images of {size}. Received: preprocessing={recipe!r}"
        )
    if isinstance(network, Classifier):
        return replace(network, preprocessing=replace(network.preprocessing, **given))
    return ViT.from_keras(network, preprocessing=given)


def _both_classes(names: list[str] | None, classes: Sequence[str]) -> list[str] | None:
    """One name is that of the class whose probability the sigmoid gives, which comes second."""
    if not names or len(names) != 1:
        return names
    others = [name for name in classes if plain_name(name) != plain_name(names[0])]
    return [*others[:1], *names] if classes else None


def _with_two_logits(network: ViT | Classifier) -> ViT | Classifier:
    """The softmax of 0 and a logit is 1 - p and p, where p is the sigmoid of that logit."""
    copy: ViT | Classifier
    if isinstance(network, ViT):
        copy = altered(network, num_classes=2)
        old, head = (parts_of(x).head.classifier for x in (network, copy))
    else:
        old = network.head
        head = keras.layers.Dense(2, dtype="float32", name="two_classes")
        logits = head(network.model.outputs[0] if old is None else old.input)
        model = keras.Model(network.model.inputs[0], logits, name=network.model.name)
        copy = replace(network, model=model, labels=None, output_kind="softmax")
    kernel = np.ones((1, 1)) if old is None else to_numpy(old.kernel)
    bias = np.zeros(1) if old is None or old.bias is None else to_numpy(old.bias)
    head.set_weights([kernel * [0, 1], bias * [0, 1]])
    return copy


def recipe_fields(recipe: Recipe | None, channels: int) -> tuple[dict[str, Any], bool]:
    """The fields of `Preprocessing` that `recipe` sets, and whether the model reads BGR.

    A name may end in a size, as in "tf:160" or "tf:120x160", the height first.
    """
    if isinstance(recipe, Preprocessing):
        return asdict(recipe), False
    if isinstance(recipe, dict | None):
        given, known = dict(recipe or {}), [field.name for field in fields(Preprocessing)]
        if unknown := sorted(given.keys() - set(known)):
            raise ValueError(f"`preprocessing` has the fields {known}. Received: {unknown}")
        if "size" in given:
            given["size"] = tuple(np.broadcast_to(given["size"], 2).tolist())
        return given, False
    if (match := _NAMED.fullmatch(str(recipe).strip().lower())) is None:
        raise ValueError(
            f"`preprocessing` must be a dict, or {CHOICES}, with a size if need be, as in "
            f"'tf:224'. Received: preprocessing={recipe!r}"
        )
    name, height, width = match.groups()
    given = dict(RECIPES[name])
    if channels == 1 and len(set(given["mean"])) > 1:
        raise ValueError(f"A grey model needs a grey recipe. Received: preprocessing={recipe!r}")
    given |= {key: given[key][:channels] for key in ("mean", "std")}
    size = {"size": (int(height), int(width or height))} if height else {}
    return given | size, name == "caffe"


def _wrap(model: keras.Model, recipe: Recipe | None) -> Classifier:
    """A `Classifier` with a copy of `model`, which stays as it is."""
    *own_size, channels = _input_shape(model)
    given, bgr = recipe_fields(recipe, channels or 3)
    size = _size(model, tuple(own_size), given)
    shape = (*size, channels or len(given.get("mean", "rgb")))
    copy, activation = copy_as_logits(model, shape, bgr)
    preprocesses, raw = _preprocesses(copy), recipe_fields("raw", shape[-1])[0]
    if preprocesses and not given.keys() & raw.keys():
        given = raw | given
    elif not {"mean", "std"} <= given.keys():
        raise _no_recipe(model, recipe)
    given["size"] = size
    preprocessing = Preprocessing(**given)
    if preprocesses and replace(preprocessing, **raw) != preprocessing:
        warnings.warn(
            f"{model.name!r} preprocesses its pixels itself, and `preprocessing` does so again. "
            "Unless it was trained that way, give 'raw'.",
            stacklevel=3,
        )
    kind = output_kind_of(model, activation) or default_kind(copy.output_shape[-1])
    classifier = Classifier(copy, preprocessing, None, kind, model.name)
    probe = classifier.probe()
    got = keras.activations.get(activation)(copy(probe, training=False))
    check_copy(model, [as_input(model, probe[..., ::-1] if bgr else probe)], lambda _: got)
    return classifier


def _input_shape(model: keras.Model) -> tuple[int | None, ...]:
    if not model.built:
        raise ValueError(f"The model must be built or trained. Received: {model.name!r}, unbuilt")
    shapes = input_shapes(model) or [(None,) * 4]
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
        size = given["size"]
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


def _preprocesses(model: keras.Model) -> bool:
    """Whether the first layer that multiplies sees 0 to 255 as a far smaller range, or centred.

    `preprocess_input` does the one or the other in each of its modes.
    """
    ends = np.zeros((2, *model.input_shape[1:]), np.float32)
    ends[1] = 255
    calls = (call for call in trace(model, ends) if call.layer.name != "to_bgr")
    seen = next((call.input for call in calls if kernel_size(call.layer)), ends)
    black, white = seen
    centred = np.allclose(white - black, 255, atol=1) and (black < -_SCALED_RANGE).all()
    return bool(centred or np.abs(white - black).max() < _SCALED_RANGE)


def _no_recipe(model: keras.Model, recipe: Recipe | None) -> ValueError:
    hints = (
        f" The {part.name} of `keras.applications` takes {name!r}."
        for part in (model, *sublayers(model))
        for name, start in _APPLICATIONS.items()
        if isinstance(part, keras.Model) and re.match(start, part.name.lower())
    )
    return ValueError(
        f"{model.name!r} does not say how its pixels are scaled, so give `preprocessing` as in "
        f"its training: {CHOICES}, or a dict with `mean` and `std`.{next(hints, '')} "
        f"Received: preprocessing={recipe!r}"
    )

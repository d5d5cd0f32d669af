"""Any network that can go into a bundle, from wherever it is kept."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import keras

from keras_janus.checkpoints.source import Checkpoint
from keras_janus.cnn.classifier import Classifier, load_keras_file
from keras_janus.cnn.mobilenet import is_mobilenet, read_mobilenet
from keras_janus.cnn.recipes import Recipe, recipe_fields
from keras_janus.cnn.wrapping import wrap
from keras_janus.datasets.label_files import read_labels
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.vit.ecosystem import cv, hub, stock
from keras_janus.vit.model import ViT, arguments_of
from keras_janus.vit.parts import parts_of

Source: TypeAlias = str | os.PathLike[str] | keras.Model | Classifier


def load_network(
    source: Source,
    *,
    labels: Sequence[str] | str | os.PathLike[str] | None = None,
    preprocessing: Recipe | None = None,
) -> ViT | Classifier:
    """A `ViT` if `source` can be read as one, and otherwise a `Classifier`.

    Args:
        source: A hub id, a checkpoint folder, a `.keras` file or a Keras model. It is not changed.
        labels: Names for its outputs, or a text file with one a line.
        preprocessing: A `Preprocessing`, a dict of the fields to set, or a name in `RECIPES`. A
            Keras model needs it unless it rescales its pixels itself.
    """
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(Path(labels))
    names = None if labels is None else [str(label) for label in labels]
    network = _read(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(network, ViT | Classifier):
        return _described(network, names, preprocessing)
    if not isinstance(network, keras.Model):
        raise ValueError(
            "A network must be a hub id, a checkpoint folder, a .keras file or a Keras model. "
            f"Received: {type(network).__name__}"
        )
    vit = _as_vit(network, names, preprocessing)
    return wrap(network, names, preprocessing) if vit is None else vit


def _read(source: str | os.PathLike[str]) -> keras.Model | Classifier:
    if os.fspath(source).lower().endswith(".keras"):
        return load_keras_file(Path(source).expanduser())
    checkpoint = Checkpoint(source)
    if not is_mobilenet(checkpoint):
        return ViT.from_preset(source)
    with checkpoint.parsing():
        classifier = read_mobilenet(checkpoint)
    for note in checkpoint.warnings:
        warnings.warn(note, stacklevel=3)
    return classifier


def _as_vit(model: keras.Model, labels: list[str] | None, recipe: Recipe | None) -> ViT | None:
    """None for a model that must run whole, or whose recipe `wrap` has to ask for."""
    reader = next((r for r in (hub, cv, stock) if r.recognises(model)), None)
    if reader is None:
        return None
    try:
        reading = reader.read(model)
        given, bgr = recipe_fields(recipe, reading.arguments["image_shape"][-1])
        if bgr or not (reading.preprocessing or {"mean", "std"} <= given.keys()):
            return None
        return ViT.from_keras(model, labels=labels, preprocessing=given)
    except ValueError:  # It has attention, and is no plain ViT.
        return None


def _described(
    network: ViT | Classifier, labels: list[str] | None, recipe: Recipe | None
) -> ViT | Classifier:
    """`network`, or one of the same layers with these labels and this recipe."""
    if labels is None and recipe is None:
        return network
    own = network.preprocessing
    given, bgr = recipe_fields(recipe, len(own.mean))
    preprocessing = Preprocessing(**own.get_config() | given)
    if bgr or preprocessing.size != own.size:
        raise ValueError(
            f"{network.name} takes RGB images of {own.size}. Received: preprocessing={recipe!r}"
        )
    labels = network.labels if labels is None else labels
    if isinstance(network, Classifier):
        return replace(network, labels=labels, preprocessing=preprocessing)
    changes: dict[str, Any] = {"labels": labels, "preprocessing": preprocessing.get_config()}
    return ViT(**arguments_of(network) | changes, _parts=parts_of(network))

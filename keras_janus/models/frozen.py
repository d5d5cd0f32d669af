"""A small network as a source of features, for a discriminant that the bundle's model teaches."""

from dataclasses import replace

import keras
from keras import KerasTensor, layers

from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.classifier import Classifier
from keras_janus.models.variants import altered
from keras_janus.models.vit import ViT

_MOST_STAGES = 8


def as_features(model: ViT | Classifier) -> ViT | Classifier:
    """`model` without its classifier. The model that was given does not change.

    A convolutional network gives the mean of each stage's output beside its last vector, each at
    length 1. The early stages hold the colour and texture that ImageNet's classes do not need.
    """
    whole = _stretching(model.preprocessing)
    if isinstance(model, ViT):
        embedder = altered(model, num_classes=None, labels=None, output_kind="embedding")
        embedder.preprocessing = whole
        return embedder
    last = model.model.outputs[0] if model.head is None else model.head.input
    parts = [
        layers.GlobalAveragePooling2D(name=f"stage_mean_{number}")(x)
        for number, x in enumerate(_stage_outputs(model.model))
    ]
    parts = [
        layers.UnitNormalization(name=f"stage_unit_{number}")(x)
        for number, x in enumerate([*parts, last])
    ]
    joined = layers.Concatenate(name="stage_features")(parts)
    features = keras.Model(model.model.inputs[0], joined, name=model.name)
    return replace(model, model=features, preprocessing=whole, labels=None, output_kind="embedding")


def _stretching(preprocessing: Preprocessing) -> Preprocessing:
    """Stretches a wide picture: cropped to its centre, an item at its side would go unseen.

    The thin border that the network's publisher cuts off stays cut off, which is more accurate.
    """
    side, size = preprocessing.resize, preprocessing.size
    if not isinstance(side, int):
        return preprocessing
    rows, columns = (round(length * side / min(size)) for length in size)
    return replace(preprocessing, resize=(rows, columns))


def _stage_outputs(model: keras.Model) -> list[KerasTensor]:
    """The last residual sum of each shape, or else the last map of each size; and the last map."""
    maps = [(x, x.output) for x in model.layers[1:] if isinstance(x.output, KerasTensor)]
    maps = [(layer, x) for layer, x in maps if len(x.shape) == 4 and x.shape[1] > 1]
    sums = {tuple(x.shape[1:]): x for layer, x in maps if isinstance(layer, layers.Add)}
    sizes = {x.shape[1]: x for layer, x in maps if not isinstance(layer, layers.ZeroPadding2D)}
    stages = [*(sums or sizes).values(), *(x for _, x in maps[-1:])]
    return list({id(x): x for x in stages}.values())[-_MOST_STAGES:]

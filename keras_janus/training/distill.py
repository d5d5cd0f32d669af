"""`distill`."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_janus.core import outputs
from keras_janus.core.checks import positive_number
from keras_janus.core.defaults import least_cost
from keras_janus.datasets.image_lists import Entry, list_images
from keras_janus.export.bundles import model_hash
from keras_janus.export.precision import in_float32
from keras_janus.training.classes import held_out_first
from keras_janus.training.distillation import train_students
from keras_janus.training.features import all_features
from keras_janus.training.layout import check_cost
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.trainer import require_tensorflow
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of
from keras_janus.vit.splitting import as_vit, prune

logger = logging.getLogger("keras_janus")

MIN_IMAGES = 8
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 300


def distill(
    model: keras.Model, images: str | os.PathLike[str], cost: float = 0.3, *, minutes: float = 45
) -> ViT:
    """Returns a ViT that imitates `model` with at most `cost` of its work. It needs no labels.

    The copy takes smaller images and merges tokens. `model` does not change.
    Called again with the same arguments, a stopped run goes on.

    Args:
        model: A classifier or an embedding model. A Keras model that is not a `ViT` is first
            copied by `ViT.from_keras`.
        images: A folder or a list of images like those that the model will see. A tenth of them,
            up to 300, are held out to compare the copy with `prune(model, cost=cost)`.
        cost: The most work to do, as a share of the unpruned model's.
        minutes: How long to take.

    >>> model = ViT.from_preset("google/vit-base-patch16-224")
    >>> small = distill(model, "photos/", cost=0.3, minutes=45)
    >>> small.labels == model.labels, small.image_shape < model.image_shape
    (True, True)
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    require_tensorflow("distill")
    vit = in_float32(as_vit(model))
    cost = check_cost(vit.config, cost)
    entries = list_images(Path(images), videos=len(vit.image_shape) == 4, label_column="none")
    run, photos, held_out = start(vit, entries, [cost], minutes, started)
    (student,) = train_students(vit, photos, [cost], run, (1.5 + 3 * cost) * len(held_out))
    _compare(vit, student, cost, [entry.path for entry in held_out])
    run.discard()
    return student


def start(
    model: ViT, entries: Sequence[Entry], costs: Sequence[float], minutes: float, started: float
) -> tuple[Run, Photos, list[Entry]]:
    """The run, the shuffled images to train on, and those held out."""
    if len(entries) < MIN_IMAGES:
        raise ValueError(f"Distilling needs at least {MIN_IMAGES} images. Received: {len(entries)}")
    shuffled = held_out_first(entries)
    count = min(max(round(_HELD_OUT_SHARE * len(entries)), MIN_IMAGES // 2), _MOST_HELD_OUT)
    photos = Photos([x.path for x in shuffled[count:]], model.preprocessing, model.image_shape)
    identity = ["distill", model_hash(model), model.schedule.get_config(), costs, photos.identity()]
    return Run(identity, minutes, started), photos, shuffled[:count]


def _compare(model: ViT, student: ViT, cost: float, paths: Sequence[Path]) -> None:
    """Logs how well `student` and the untrained model of its cost follow `model`."""
    cost = max(cost, least_cost(model.geometry))
    photos, found = Photos(paths, model.preprocessing, model.image_shape), []
    for each in (model, student, prune(model, cost=cost)):
        features = all_features(each, photos.seen_by(each.preprocessing, each.image_shape))[1]
        found.append(parts_of(each).head.classifier(features) if each.num_classes else features)
    wanted, *others = map(keras.ops.convert_to_numpy, found)
    kind = model.output_kind
    trained, untrained = (outputs.divergence(x, wanted, kind).mean() for x in others)
    logger.info(
        "Agreement on %d held-out images: %.3f, against %.3f for pruning alone",
        len(wanted),
        *(outputs.agreement(x, wanted, kind).mean() for x in others),
    )
    if not trained < untrained:
        logger.warning(
            "The distilled model is no closer to the original than `prune(model, cost=%g)`. "
            "Use that, or distil for more minutes or on more images",
            cost,
        )

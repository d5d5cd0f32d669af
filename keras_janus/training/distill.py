"""`distill`."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import keras

from keras_janus.core import outputs
from keras_janus.core.checks import positive_number
from keras_janus.core.defaults import least_cost
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.datasets.data_set import DataSet, read_data_set
from keras_janus.export.bundles import model_hash
from keras_janus.export.precision import in_float32
from keras_janus.training.features import all_features
from keras_janus.training.layout import check_cost
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.students import train_students
from keras_janus.training.trainer import require_tensorflow
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of
from keras_janus.vit.splitting import as_vit, prune

logger = logging.getLogger("keras_janus")


@dataclass(frozen=True)
class Distillation:
    """A distillation that has begun: pass `photos` and `run` to `train_students`.

    Attributes:
        run: Its clock and its state. `run.discard()` deletes that, once the result is safe.
        photos: Those to train on, shuffled.
        held_out: Those to measure on.
        record: What the students and their original were trained on, and what both held out.
    """

    run: Run
    photos: Photos
    held_out: Photos
    record: PhotoRecord | None


def distill(
    model: keras.Model, images: str | os.PathLike[str], cost: float = 0.3, *, minutes: float = 45
) -> ViT:
    """Returns a ViT that imitates `model` with at most `cost` of its work. It needs no labels.

    The copy takes smaller images and merges tokens. `model` does not change.
    Called again with the same arguments, a stopped run goes on.

    Args:
        model: A classifier or an embedding model. A Keras model that is not a `ViT` is first
            copied by `ViT.from_keras`.
        images: A folder or a list of images like those that the model will see. Its validation
            split, or those that `finetune` held out, or else a tenth, up to 300, are held out to
            compare the copy with `prune(model, cost=cost)`.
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
    data = read_data_set(images, videos=len(vit.image_shape) == 4, label_column="none")
    with start(vit, data, vit.photo_record, [cost], minutes, started) as begun:
        afterwards = (1.5 + 3 * cost) * len(begun.held_out)
        (student,) = train_students(vit, begun.photos, [cost], begun.run, afterwards)
        student.photo_record = begun.record
        _compare(vit, student, cost, begun.held_out)
        begun.run.discard()
    return student


@contextmanager
def start(
    model: ViT,
    data: DataSet,
    record: PhotoRecord | None,
    costs: Sequence[float],
    minutes: float,
    started: float,
) -> Iterator[Distillation]:
    """Begins or resumes distilling `model`, whose own training `record` describes.

    The run's state is this caller's alone within the `with`, and outlasts it unless discarded.
    """
    chosen = data.select("distilling", record)
    photos, held_out = (
        Photos([entry.path for entry in entries], model.preprocessing, model.image_shape)
        for entries in (chosen.photos, chosen.held_out)
    )
    logger.info("%d images to train on, %d held out", len(photos), len(held_out))
    ids = [chosen.ids[path] for path in photos.paths]
    identity = ["distill", model_hash(model), model.schedule.get_config(), costs, ids]
    with Run(identity, minutes, started) as run:
        yield Distillation(run, photos, held_out, chosen.record)


def _compare(model: ViT, student: ViT, cost: float, photos: Photos) -> None:
    """Logs how well `student` and the untrained model of its cost follow `model`."""
    cost = max(cost, least_cost(model.geometry))
    found = []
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

"""Training cheap copies of a ViT to imitate it, with no labels."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_janus.training.adapters import Adapted
from keras_janus.training.features import cached_features
from keras_janus.training.layout import layout
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.trainer import Loss, Trainer
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of
from keras_janus.vit.shapes import Tensor
from keras_janus.vit.variants import resized

logger = logging.getLogger("keras_janus")

_PEAK_RATE = 1e-3
_TEMPERATURE = 2
_TEACHER_SHARE = 0.2  # Of the time. A student then sees each view two to four times.
_MOST_VIEWS, _MOST_VIEWS_OF_ONE = 100_000, 64
_FEW_IMAGES = 2000


def train_students(
    model: ViT, photos: Photos, costs: Sequence[float], run: Run, afterwards: float
) -> list[ViT]:
    """A trained student for each cost. They share their blocks and their head.

    It leaves as much of `run`'s time as `model` takes for `afterwards` images, or half of it.
    """
    most = min(_MOST_VIEWS, _MOST_VIEWS_OF_ONE * len(photos))
    teacher = cached_features(model, photos, most, run, _TEACHER_SHARE)
    numbers, targets = teacher["numbers"], teacher["features"]
    students = make_students(model, costs)
    adapted = Adapted(students, features=True)
    trainer = Trainer(adapted, _imitation(model, targets), _PEAK_RATE)
    trainer.restore(run.load("training"))

    until = run.seconds - min(afterwards * float(teacher["seconds"]), run.left / 2)
    turns = itertools.cycle(zip(students, adapted.models, strict=True))
    batches = trainer.micro_batches(len(numbers))
    for done in run.steps("training", "Training", until, trainer.state):
        (student, twin), batch = next(turns), next(batches)
        found, pixels = photos.read(numbers[batch])
        if len(found):
            inputs = student_inputs(model, student, pixels)
            trainer.step(twin, inputs, targets[batch[found]].astype(np.float32), done)
    logger.info("Trained on %d images, drawn from %d crops", trainer.images, len(numbers))
    warn_if_hurried(trainer, photos)
    adapted.fold()
    return students


def warn_if_hurried(trainer: Trainer, photos: Photos) -> None:
    if trainer.images < min(len(photos), _FEW_IMAGES):
        logger.warning(
            "There was time to train on only %d of the %d images. More minutes bring more",
            trainer.images,
            len(photos),
        )


def make_students(model: ViT, costs: Sequence[float]) -> list[ViT]:
    """An untrained copy of `model` for each cost.

    They share their blocks and their head with each other, and nothing with `model`.
    """
    students: list[ViT] = []
    for cost in costs:
        size, schedule = layout(model.config, cost)
        alike = [student for student in students if student.image_shape[-3:-1] == size]
        source = [*alike, *students, model][0]
        share, sharpen = source is not model, source.config.grid == model.config.grid
        students.append(resized(source, size, share=share, sharpen=sharpen, schedule=schedule))
    return students


def student_inputs(model: ViT, student: ViT, pixels: np.ndarray) -> np.ndarray:
    """As a bundle gives them: `model`'s 8-bit pixels, resized again."""
    return model.preprocessing.normalize_at(pixels, student.image_shape[-3:-1])


def _imitation(model: ViT, features: np.ndarray) -> Loss:
    """The squared error of the features, plus the cross-entropy of softened class scores."""
    sample = features[:2000].astype(np.float32)
    variance = float(max(sample.var(axis=0).mean(), 0.01 * np.mean(sample**2)))

    def loss(wanted: Tensor, given: Tensor) -> Tensor:
        error = ops.mean(ops.square(given - wanted)) / variance
        if model.output_kind == "embedding":
            return error
        theirs, ours = (parts_of(model).head.classifier(x) / _TEMPERATURE for x in (wanted, given))
        if model.output_kind == "softmax":
            scores = ops.categorical_crossentropy(ops.softmax(theirs), ours, from_logits=True)
        else:
            scores = ops.binary_crossentropy(ops.sigmoid(theirs), ours, from_logits=True)
        return error + _TEMPERATURE * ops.mean(scores)

    return loss

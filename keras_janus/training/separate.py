"""Training another pretrained network to give a ViT's answers."""

import hashlib
import json
import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_janus.cnn.classifier import Classifier
from keras_janus.core.progress import track
from keras_janus.core.saved_work import Arrays
from keras_janus.export.bundles import model_hash
from keras_janus.export.networks import Model
from keras_janus.training.augmenting import augmentation
from keras_janus.training.backbones import Backbone
from keras_janus.training.features import cached_features
from keras_janus.training.heads import Answers, Heads, fit_heads
from keras_janus.training.photos import Photos
from keras_janus.training.run import Run
from keras_janus.training.students import warn_if_hurried
from keras_janus.training.trainer import Trainer
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of

logger = logging.getLogger("keras_janus")

_PEAK_RATE = 1e-3
_TEACHER_SHARE, _MOST_PHOTOS = 0.4, 50_000
_FITTING_SHARE, _MOST_FITTED, _LEAST_FITTED = 0.1, 4000, 64
_MOST_EPOCHS = 100
_BATCH = 8


def fingerprint(student: Model) -> str:
    """A hash of its weights, its layers and its preprocessing."""
    if not isinstance(student, Classifier):
        return model_hash(student) + json.dumps(student.schedule.get_config())
    # Not the layers' configs, whose names depend on what else the process has built.
    kinds = [type(layer).__name__ for layer in student.model.layers]
    described = [kinds, student.multiply_adds, student.preprocessing.get_config()]
    digest = hashlib.sha256(json.dumps(described).encode())
    for weight in student.model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()


def answers_of(model: ViT, photos: Photos, labels: Sequence[int | None], run: Run) -> Answers:
    """The model sees each photo once, since that takes as long as training on several crops."""
    cached = cached_features(model, photos, min(len(photos), _MOST_PHOTOS), run, _TEACHER_SHARE)
    numbers, features = cached["numbers"], cached["features"]
    known = np.array([-1 if labels[number] is None else labels[number] for number in numbers])
    logger.info("%d of %d images have a label to learn from", (known >= 0).sum(), len(known))
    kernel, bias = parts_of(model).head.classifier.get_weights()
    return Answers(numbers, features, known, kernel, bias, float(cached["seconds"]))


def train_separate(
    student: Model, photos: Photos, answers: Answers, run: Run, afterwards: float
) -> None:
    """Trains what `under_new_head` gave. It leaves `afterwards` seconds, or half of the time."""
    backbone, photos = (
        Backbone.of(student),
        photos.seen_by(student.preprocessing, student.image_shape),
    )
    if not (first := run.load("first-heads")):
        begun, first = run.spent, _fitted(backbone, photos, answers, run)
        first["seconds"] = np.array(run.spent - begun)
        run.save("first-heads", first)
    heads = Heads(first)
    trainer = Trainer(backbone.trainable, heads.loss, _PEAK_RATE, heads.variables)
    trainer.restore(run.load("training"))

    until = run.seconds - min(afterwards + float(first["seconds"]), run.left / 2)
    augment, batches = augmentation(), trainer.micro_batches(len(answers.numbers))
    for share_of_time in run.steps("training", "Training", until, trainer.state):
        epochs = trainer.images / len(answers.numbers)
        if epochs >= _MOST_EPOCHS:
            run.finish("training", trainer.state())
            break
        # Even views are crops that are not mirrored: a class may be a word, or an arrow.
        batch, view = next(batches), 2 * (int(epochs) + 1)
        found, pixels = photos.read(answers.numbers[batch] + view * len(photos))
        if len(found):
            inputs = student.preprocessing.normalize(augment(pixels))
            done = max(share_of_time, epochs / _MOST_EPOCHS)
            trainer.step(backbone.features, inputs, answers.targets(batch[found]), done)
    logger.info("Trained on %d crops of %d images", trainer.images, len(answers.numbers))
    warn_if_hurried(trainer, photos)
    backbone.head.set_weights(heads.classifier())
    # Crops are closer and softer than whole photos, which are what the student will see.
    backbone.head.set_weights(Heads(_fitted(backbone, photos, answers, run)).classifier())
    backbone.settle()


def _fitted(backbone: Backbone, photos: Photos, answers: Answers, run: Run) -> Arrays:
    """Heads for the backbone as it is now, from as many photos as there is time for."""
    forward, numbers = tf.function(backbone.features, autograph=False), answers.numbers
    places: list[int] = []
    features: list[np.ndarray] = []
    until = run.spent + _FITTING_SHARE * run.seconds
    for start in track(range(0, min(len(numbers), _MOST_FITTED), _BATCH), "Fitting the head"):
        found, pixels = photos.read(numbers[start : start + _BATCH])
        places += (start + found).tolist()
        if len(found):
            features += list(forward(backbone.model.preprocessing.normalize(pixels)).numpy())
        if run.spent > until and len(places) >= _LEAST_FITTED:
            break
    return fit_heads(np.array(features), answers, np.array(places), *backbone.head.get_weights())

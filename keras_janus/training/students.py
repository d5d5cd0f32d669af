"""Training a student to give a ViT's answers: a smaller copy of it, or another network."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_janus.core.saved_work import Arrays, Run
from keras_janus.core.task import OutputKind
from keras_janus.export.networks import Model
from keras_janus.models.layers import Tensor
from keras_janus.models.variants import resized
from keras_janus.models.vit import ViT
from keras_janus.training.heads import fit_ridge, head_of
from keras_janus.training.loop import LoRA, Loss, Trainer, Unfrozen
from keras_janus.training.photos import Features, Photos, cached_features
from keras_janus.training.planning import layout

logger = logging.getLogger("keras_janus")

_PEAK_RATE = 1e-3
_TEMPERATURE = 2
_MOST_EPOCHS = 100
_ERROR_WEIGHT = 4  # A student that leans on the scores alone does worse on new photos.
_LENGTH = 3  # Of the scaled features. It sets how fast the heads learn, beside the backbone.
_FITTING_SHARE, _MOST_FITTED, _LEAST_FITTED, _FITTING_BATCH = 0.1, 4000, 64, 8


@dataclass(frozen=True)
class Answers:
    """The teacher's `features` for some views, and for each a label or -1.

    `head` has the kernel and the bias of its classifier, if it has one.
    """

    features: Features
    labels: np.ndarray
    head: Sequence[np.ndarray]

    def features_at(self, places: np.ndarray) -> np.ndarray:
        return self.features.values[places].astype(np.float32)

    def targets(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features and logits. A labelled photo's class changes places with the model's answer."""
        features, labels = self.features_at(places), self.labels[places]
        kernel, bias = self.head
        logits, rows = features @ kernel + bias, np.flatnonzero(labels >= 0)
        pairs = np.stack([labels[rows], logits[rows].argmax(axis=1)])
        logits[rows, pairs] = logits[rows, pairs[::-1]]
        return features, logits


class Method(NamedTuple):
    """How a kind of student learns.

    The teacher has `teacher_share` of the time, for at most `most_views`, and `views_a_photo`.
    `train` then leaves as many seconds of the run as its last argument says, or half of them.
    """

    teacher_share: float
    most_views: int
    views_a_photo: int
    train: Callable[..., None]

    def answers(
        self, teacher: ViT, photos: Photos, labels: Sequence[int | None], run: Run
    ) -> Answers:
        most = min(self.most_views, self.views_a_photo * len(photos))
        features = cached_features(teacher, photos, most, run, self.teacher_share)
        known = np.array([-1 if label is None else label for label in labels])
        head = head_of(teacher).get_weights() if teacher.num_classes else []
        return Answers(features, known[features.numbers % len(photos)], head)


def smaller_copies(model: ViT, costs: Sequence[float]) -> list[ViT]:
    """An untrained copy of `model` for each cost.

    They share their blocks and their head with each other, and nothing with `model`.
    """
    copies: list[ViT] = []
    for cost in costs:
        size, schedule = layout(model.config, cost)
        alike = [copy for copy in copies if copy.image_shape[-3:-1] == size]
        source = [*alike, *copies, model][0]
        share, sharpen = source is not model, source.config.grid == model.config.grid
        copies.append(resized(source, size, share=share, sharpen=sharpen, schedule=schedule))
    return copies


def _train_copies(
    copies: Sequence[ViT], photos: Photos, answers: Answers, run: Run, afterwards: float
) -> None:
    """They keep the teacher's classifier, and learn to give it the features that it read."""
    lora = LoRA(copies, features=True)
    trainer = Trainer(lora, _imitation(answers, copies[0].output_kind), _PEAK_RATE)
    until = run.seconds - min(afterwards, run.left / 2)
    trainer.train(run, until, photos, answers.features.numbers, answers.features_at)
    lora.fold()


def _imitation(answers: Answers, kind: OutputKind) -> Loss:
    """The squared error of the features, plus the cross-entropy of softened class scores."""
    sample = answers.features.values[:2000].astype(np.float32)
    variance = float(max(sample.var(axis=0).mean(), 0.01 * np.mean(sample**2)))

    def loss(wanted: Tensor, given: Tensor) -> Tensor:
        error = ops.mean(ops.square(given - wanted)) / variance
        if kind == "embedding":
            return error
        kernel, bias = answers.head
        theirs, ours = ((ops.matmul(x, kernel) + bias) / _TEMPERATURE for x in (wanted, given))
        if kind == "softmax":
            scores = ops.categorical_crossentropy(ops.softmax(theirs), ours, from_logits=True)
        else:
            scores = ops.binary_crossentropy(ops.sigmoid(theirs), ours, from_logits=True)
        return error + _TEMPERATURE * ops.mean(scores)

    return loss


def _train_separate(
    models: Sequence[Model], photos: Photos, answers: Answers, run: Run, afterwards: float
) -> None:
    """Trains what `under_new_head` gave. Its features are its own, so `Heads` translate them."""
    (student,), numbers = models, answers.features.numbers
    logger.info(
        "%d of %d images have a label to learn from", sum(answers.labels >= 0), len(numbers)
    )
    photos, head = photos.seen_by(student.preprocessing, student.image_shape), head_of(student)
    trainable = (
        LoRA([student], features=True) if isinstance(student, ViT) else Unfrozen(student.backbone)
    )

    def fitted_heads() -> Arrays:
        features, places = _student_features(trainable.models[0], photos, numbers, run)
        return fit_heads(features, answers, places, *head.get_weights())

    if not (first := run.load("first-heads")):
        begun, first = run.spent, fitted_heads()
        first["seconds"] = np.array(run.spent - begun)
        run.save("first-heads", first)
    heads = Heads(first)
    trainer = Trainer(trainable, heads.loss, _PEAK_RATE, heads.variables)
    until = run.seconds - min(afterwards + float(first["seconds"]), run.left / 2)
    trainer.train(run, until, photos, numbers, answers.targets, augmented_epochs=_MOST_EPOCHS)
    head.set_weights(heads.classifier())
    # Crops are closer and softer than whole photos, which are what the student will see.
    head.set_weights(Heads(fitted_heads()).classifier())
    trainable.fold()


def _student_features(
    backbone: keras.Model, photos: Photos, numbers: np.ndarray, run: Run
) -> tuple[np.ndarray, np.ndarray]:
    """Its features as it is now, for as many views as there is time for, and their places."""
    forward = tf.function(backbone, autograph=False)
    places: list[int] = []
    features: list[np.ndarray] = []
    until = run.spent + _FITTING_SHARE * run.seconds
    for found, pixels in photos.batches(numbers[:_MOST_FITTED], _FITTING_BATCH, "Fitting the head"):
        places += found.tolist()
        features += list(forward(photos.preprocessing.normalize(pixels)).numpy())
        if run.spent > until and len(places) >= _LEAST_FITTED:
            break
    return np.array(features), np.array(places)


def fit_heads(
    features: np.ndarray, answers: Answers, places: np.ndarray, kernel: np.ndarray, bias: np.ndarray
) -> Arrays:
    """Heads fitted to the student's `features` for the answers at `places`, and their scales.

    Its own head, `kernel` and `bias`, counts as far as it explains the model's logits.
    """
    theirs, logits = answers.targets(places)
    own = features @ kernel + bias
    varying = own - own.mean(axis=0)
    trust = max(float(np.sum(varying * logits) / (np.sum(varying**2) + 1e-12)), 0)
    centre, spread = features.mean(axis=0), _spread(features) * features.shape[1] ** 0.5 / _LENGTH
    scaled = (features - centre) / spread
    projection, offset = fit_ridge(scaled, theirs)
    rest, rest_bias = fit_ridge(scaled, logits - trust * own)
    return {
        "width": np.array(theirs.shape[1]),
        "centre": centre,
        "spread": np.array(spread),
        "kernel": np.hstack([projection, rest + trust * spread * kernel]),
        "bias": np.hstack([offset, rest_bias + trust * (centre @ kernel + bias)]),
        "scale": np.repeat([_spread(theirs), _spread(logits)], [theirs.shape[1], logits.shape[1]]),
    }


class Heads:
    """One dense layer from a student's features to the teacher's features and logits.

    It works in scaled units, so that one rate suits any two models.
    """

    def __init__(self, fitted: Arrays) -> None:
        self._width = int(fitted["width"])
        self._centre, self._spread, self._scale = (
            fitted[name].astype(np.float32) for name in ("centre", "spread", "scale")
        )
        starts = (fitted[name] / self._scale for name in ("kernel", "bias"))
        self.variables = [keras.Variable(start, dtype="float32") for start in starts]

    def loss(self, targets: Tensor, features: Tensor) -> Tensor:
        """The squared errors of both, plus the cross-entropy of softened class scores.

        That suits sigmoids too: SigLIP's scores are often all near 0, and their order counts.
        """
        (kernel, bias), scaled = self.variables, (features - self._centre) / self._spread
        outputs, wanted = ops.matmul(scaled, kernel) + bias, ops.concatenate(targets, axis=1)
        errors = ops.split(ops.square(outputs - wanted / self._scale), [self._width], axis=1)
        theirs, ours = (x[:, self._width :] / _TEMPERATURE for x in (wanted, outputs * self._scale))
        scores = ops.categorical_crossentropy(ops.softmax(theirs), ours, from_logits=True)
        return _ERROR_WEIGHT * sum(map(ops.mean, errors)) + ops.mean(scores)

    def classifier(self) -> list[np.ndarray]:
        """The kernel and the bias that give logits from the features as they come."""
        kernel, bias = ((x.numpy() * self._scale)[..., self._width :] for x in self.variables)
        return [kernel / self._spread, bias - self._centre @ kernel / self._spread]


def _spread(values: np.ndarray) -> float:
    """How much a column varies. Photos that are all alike must not make it nothing."""
    return float(np.sqrt(max(values.var(axis=0).mean(), 1e-4 * np.mean(values**2), 1e-12)))


# With a fifth of the time for the teacher, a copy sees each view two to four times.
SMALLER_COPY = Method(0.2, 100_000, 64, _train_copies)
# The teacher sees each photo once, since that takes as long as training on several crops.
SEPARATE = Method(0.4, 50_000, 1, _train_separate)

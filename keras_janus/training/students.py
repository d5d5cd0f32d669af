"""Training a student to give a ViT's answers: a smaller copy of it, or another network."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_janus.core.saved_work import Arrays, Run
from keras_janus.core.task import OutputKind
from keras_janus.export.networks import Model
from keras_janus.models.layers import Tensor
from keras_janus.models.variants import resized
from keras_janus.models.vit import ViT
from keras_janus.training.heads import fit_ridge, head_of
from keras_janus.training.loop import Loss, Trainer, later_layers, lora
from keras_janus.training.photos import Features, Forward, Photos, inference
from keras_janus.training.planning import layout

logger = logging.getLogger("keras_janus")

_PEAK_RATE = 1e-3
_TEMPERATURE = 2
_MOST_EPOCHS = 100
_ERROR_WEIGHT = 4  # A student that leans on the scores alone does worse on new photos.
_LENGTH = 3  # Of the scaled features. It sets how fast the heads learn, beside the backbone.
_FITTING_SHARE, _MOST_FITTED, _LEAST_FITTED, _FITTING_BATCH = 0.1, 4000, 64, 8


class Answers(NamedTuple):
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


def train_copies(
    copies: Sequence[ViT], photos: Photos, answers: Answers, run: Run, afterwards: float
) -> None:
    """They keep the teacher's classifier, and learn to give it the features that it read.

    It leaves `afterwards` seconds of the run, or half of what is left.
    """
    with lora(copies, features=True) as trainable:
        trainer = Trainer(trainable, _imitation(answers, copies[0].output_kind), _PEAK_RATE)
        until = run.seconds - min(afterwards, run.left / 2)
        trainer.train(run, until, photos, answers.features.numbers, answers.features_at)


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


def train_separate(
    models: Sequence[Model], photos: Photos, answers: Answers, run: Run, afterwards: float
) -> None:
    """As `train_copies`, for what `under_new_head` gave. `Heads` translate its own features."""
    (student,), numbers = models, answers.features.numbers
    logger.info(
        "%d of %d images have a label to learn from", sum(answers.labels >= 0), len(numbers)
    )
    photos, head = photos.seen_by(student.preprocessing, student.image_shape), head_of(student)
    if isinstance(student, ViT):
        training = lora([student], features=True)
    else:
        training = later_layers(student.backbone)
    with training as trainable:
        forward = inference(trainable.models[0], photos)
        if not (first := run.load("first-heads")):
            first = _fitted_heads(forward, head, photos, answers, run)
            run.save("first-heads", first)
        heads = Heads(first)
        trainer = Trainer(trainable, heads.loss, _PEAK_RATE, heads.variables)
        until = run.seconds - min(afterwards + float(first["seconds"]), run.left / 2)
        trainer.train(run, until, photos, numbers, answers.targets, augmented_epochs=_MOST_EPOCHS)
        head.set_weights(heads.classifier())
        # Crops are closer and softer than whole photos, which are what the student will see.
        head.set_weights(Heads(_fitted_heads(forward, head, photos, answers, run)).classifier())


def _fitted_heads(
    forward: Forward, head: keras.layers.Dense, photos: Photos, answers: Answers, run: Run
) -> Arrays:
    """For the student as it is now, on as many photos as there is time for, and the `seconds`."""
    numbers, begun = answers.features.numbers, run.spent

    def is_enough(found: int) -> bool:
        return found >= _LEAST_FITTED and run.spent > begun + _FITTING_SHARE * run.seconds

    count = numbers[:_MOST_FITTED].max() + 1
    own = photos.through(forward, count, "Fitting the head", _FITTING_BATCH, is_enough)
    _, rows, places = np.intersect1d(own.numbers, numbers, return_indices=True)
    fitted = fit_heads(own.values[rows], answers, places, *head.get_weights())
    return fitted | {"seconds": np.array(run.spent - begun)}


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

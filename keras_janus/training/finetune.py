"""`finetune`."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
from keras import ops

from keras_janus.core.checks import positive_number
from keras_janus.core.photo_record import ClassFeatures, unit
from keras_janus.core.saved_work import Run
from keras_janus.datasets.data_set import DataSet
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.selection import Selection
from keras_janus.export.bundles import load_model, model_hash
from keras_janus.models.copying import in_float32
from keras_janus.models.layers import Tensor
from keras_janus.models.variants import as_vit, prune, with_new_head
from keras_janus.models.vit import ViT
from keras_janus.training.heads import ValidationMetrics, fit_linear, head_of
from keras_janus.training.loop import Trainer, lora, require_tensorflow
from keras_janus.training.photos import Features, Photos, cached_features, extractor, inference
from keras_janus.training.planning import divide, read_labelled

logger = logging.getLogger("keras_janus")

DEFAULT_MODEL = "google/siglip-base-patch16-224"
_PEAK_RATE = 5e-4
_FEATURES_SHARE, _MOST_FEATURES = 0.6, 20_000
_MOST_EPOCHS = 40
# For `teach`, the finished model's features are kept for this many photos a class, time allowing.
_KEPT_A_CLASS, _LEAST_KEPT_A_CLASS, _KEEPING_SHARE = 32, 2, 0.07
_NOISE = 0.01  # Held-out accuracy may fall by this much for a lower loss.
_CHECK = 3  # Keras takes this many times as long as the int8 engine, for a held-out image.
_BETWEEN_CHECKS = 8  # Training goes on for this many times as long as a check takes.


def finetune(
    model: keras.Model | str | os.PathLike[str] | None,
    images: str | os.PathLike[str],
    *,
    validation: str | os.PathLike[str] | None = None,
    cost: float | None = None,
    minutes: float = 30,
    file_column: str | None = None,
    label_column: str | None = None,
) -> ViT:
    """Returns a classifier for the classes of `images`, trained from a pretrained ViT.

    A new head is fitted first, then the backbone is trained. The weights that do best on held-out
    images are kept. Called again with the same arguments, a stopped run goes on.

    Args:
        model: A hub id, a checkpoint folder, a `.keras` file, or a model, which does not change.
            None is google/siglip-base-patch16-224.
        images: A folder, in which an image's class is the folder that holds it, or a list. Of a
            set with splits, only the train split is trained on.
        validation: The held-out images, in the same form. By default the validation split, or a
            tenth of each class.
        cost: Train and return the model as `prune(model, cost=cost)` runs it.
        minutes: The most time to take.
        file_column: The lists' column of files, by heading or by number from 1.
        label_column: Their column of labels. In a folder, the level of the class folders.

    >>> mine = finetune("facebook/dinov2-small", "photos/", minutes=30)
    >>> mine.labels  # From the folders photos/cat/ and photos/dog/.
    ['cat', 'dog']
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    data = read_labelled(images, validation, file_column=file_column, label_column=label_column)
    with trained_classifier(model, data, cost, minutes, started, logger.info) as classifier:
        return classifier


@contextmanager
def trained_classifier(
    source: keras.Model | str | os.PathLike[str] | None,
    data: DataSet,
    cost: float | None,
    minutes: float,
    started: float,
    tell: Callable[[str], None],
) -> Iterator[ViT]:
    """Trains a classifier, once `tell` has had each line of what was understood of `data`.

    The run can be resumed until the `with` ends without an error: make the classifier safe in it.
    """
    require_tensorflow("finetune")
    model, backbone_hash = _untrained(source, data.classes, cost)
    chosen = divide(data, model.photo_record, tell)
    sides = chosen.photos, chosen.held_out
    examples = [[(chosen.ids[x.path], x.label) for x in side] for side in sides]
    identity = [backbone_hash, model.schedule.get_config(), examples]
    with Run(identity, minutes, started) as run:
        _FineTuning(model, data.classes, chosen, run).train()
        model.photo_record = chosen.record
        yield model
        run.discard()


def _untrained(
    source: keras.Model | str | os.PathLike[str] | None, labels: list[str], cost: float | None
) -> tuple[ViT, str]:
    """The model to train, and the hash of what it starts from."""
    given = isinstance(source, keras.Model)
    loaded = source if given else load_model(os.fspath(source or DEFAULT_MODEL))
    vit = in_float32(as_vit(loaded))
    if len(vit.image_shape) == 4:
        raise ValueError(
            "`finetune` trains models of single images. Train a video model with Keras's `fit`. "
            f"Received: image_shape={vit.image_shape}"
        )
    dropped = [label for label in vit.labels or () if label not in labels]
    # A pretrained checkpoint's classes are expected to go, unless the photos are of some of them.
    own = given or vit.photo_record or str(source).lower().endswith(".keras")
    if dropped and (own or len(dropped) < len(vit.labels or ())):
        logger.warning(
            "The new model has only the classes of these photos, and drops %d of the %d that it "
            "had: %s. To keep a class, give photos of it too",
            len(dropped),
            len(vit.labels or ()),
            ", ".join(map(repr, dropped[:10])) + ", ..." * (len(dropped) > 10),
        )
    return with_new_head(prune(vit, cost=cost), labels, share=not given), model_hash(vit)


class _FineTuning:
    """Trains `model` in place: its head on fixed features, and then its backbone, time allowing."""

    def __init__(self, model: ViT, labels: list[str], chosen: Selection, run: Run) -> None:
        self._model, self._labels, self._distinct, self._run = model, labels, chosen.distinct, run
        numbers = {label: number for number, label in enumerate(labels)}

        def examples(entries: list[Entry]) -> tuple[Photos, np.ndarray]:
            photos = Photos([x.path for x in entries], model.preprocessing, model.image_shape)
            return photos, np.array([numbers[str(x.label)] for x in entries])

        self._photos, self._targets = examples(chosen.photos)
        self._held_out, self._held_targets = examples(chosen.held_out)

    def train(self) -> None:
        run, classes, held_count = self._run, len(self._labels), len(self._held_out)
        held = self._held_out_features()
        most = min(len(self._photos), _MOST_FEATURES)
        trained = cached_features(self._model, self._photos, most, run, _FEATURES_SHARE, classes)
        first = self._fit_head(trained, held)

        most_kept = _KEPT_A_CLASS * classes
        affordable = int(_KEEPING_SHARE * run.seconds / trained.seconds)
        kept = min(max(affordable, _LEAST_KEPT_A_CLASS * classes), most_kept, len(self._photos))
        check_seconds = _CHECK * held_count * trained.seconds
        if run.left <= 3 * check_seconds and not run.load("training"):
            logger.warning(
                "The head is trained, but there was too little time for the backbone. More minutes "
                "may help"
            )
        elif self._train_backbone(first, check_seconds, (kept + held_count) * trained.seconds):
            with extractor(self._model) as extract:
                trained = self._photos.through(extract, kept, "Keeping what `teach` needs")
                held = self._held_out.through(extract, held_count, "Running held-out images")
        self._keep_for_teaching(trained.numbers[:most_kept], trained.values[:most_kept], held)

    def _held_out_features(self) -> Features:
        if saved := self._run.load("held-out"):
            return Features(saved["numbers"], saved["values"])
        with extractor(self._model) as extract:
            held = self._held_out.through(extract, len(self._held_out), "Running held-out images")
        self._run.save("held-out", {"numbers": held.numbers, "values": held.values})
        return held

    def _fit_head(self, trained: Features, held: Features) -> ValidationMetrics:
        labels = self._labels
        targets, held_targets = self._targets[trained.numbers], self._held_targets[held.numbers]
        if unseen := sorted(set(range(len(labels))) - set(targets.tolist())):
            names = ", ".join(repr(labels[index]) for index in unseen[:5])
            logger.warning("No image of %d classes could be read: %s", len(unseen), names)
        kernel, bias = fit_linear(trained.values, targets, held.values, held_targets, len(labels))
        head_of(self._model).set_weights([kernel, bias])
        metrics = self._metrics(held.values @ kernel + bias, held.numbers)
        logger.info("With only the head trained, on %d images: %s", len(targets), metrics)
        return metrics

    def _metrics(self, logits: np.ndarray, numbers: np.ndarray) -> ValidationMetrics:
        """For the held-out photos of these `numbers`. Copies count once in the interval."""
        metrics = ValidationMetrics.of(logits, self._held_targets[numbers])
        return metrics._replace(images=min(self._distinct, len(numbers)))

    def _train_backbone(
        self, first: ValidationMetrics, check_seconds: float, afterwards: float
    ) -> bool:
        """Keeps the weights that do best on the held-out photos. False if those are the first."""
        run, forward = self._run, inference(self._model, self._photos)
        until, checked = 0.98 * run.seconds - check_seconds - afterwards, run.spent
        pause = max(_BETWEEN_CHECKS * check_seconds, (until - run.spent) / 10)

        def keep_if_best(metrics: ValidationMetrics) -> None:
            best = run.load("best")
            if not best or metrics.loss < ValidationMetrics(*best["metrics"]).loss:
                run.save("best", trainer.state(optimizer=False) | {"metrics": np.array(metrics)})

        def check() -> None:
            nonlocal checked
            logits = self._held_out.through(forward, len(self._held_out), "Checking", batch_size=4)
            found = self._metrics(logits.values, logits.numbers)
            logger.info("After %d images with the backbone: %s", trainer.images, found)
            # Mere sureness lowers the loss too, so accuracy must hold as well.
            if found.accuracy >= first.accuracy - _NOISE:
                keep_if_best(found)
            checked = run.spent

        def check_if_due() -> None:
            if trainer.images and checked + pause < run.spent < until - pause / 2:
                check()

        with lora([self._model]) as trainable:
            trainer = Trainer(trainable, _cross_entropy, _PEAK_RATE)
            # With more minutes the head has been fitted again, and may beat the best so far.
            keep_if_best(first)
            numbers, targets = np.arange(len(self._photos)), self._targets.take
            trainer.train(run, until, self._photos, numbers, targets, _MOST_EPOCHS, check_if_due)
            if trainer.images:
                check()
            trainer.restore(best := run.load("best"))
        logger.info("Kept the best weights: %s", ValidationMetrics(*best["metrics"]))
        return not np.allclose(best["metrics"], first)

    def _keep_for_teaching(self, numbers: np.ndarray, rows: np.ndarray, held: Features) -> None:
        """`teach` weighs lessons against the features of the model's own classes."""
        self._model._class_features = ClassFeatures(
            unit(np.concatenate([rows, held.values])),
            np.concatenate([self._targets[numbers], self._held_targets[held.numbers]]),
            np.repeat([False, True], [len(numbers), len(held.numbers)]),
            model_hash(self._model),
        )


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.mean(ops.sparse_categorical_crossentropy(targets, logits, from_logits=True))
